from sympy import Abs, Max, sqrt

from optgen import Peer, State, amax, ndim, numel, optimizer, shape, sum
from optgen.specs.adam import check_adam_arguments


def cosine(dot, left_square, right_square, eps):
    return Abs(dot) / (Max(sqrt(left_square), eps) * Max(sqrt(right_square), eps))


def projected(update, p, g, delta, eps):
    """The update without its part along scale-invariant weights, and whether they are so.

    Such weights are orthogonal to their gradient: in each unit, or else as a whole.
    """
    if ndim(p) < 2:
        return update, False
    pp, gg = sum(p**2, dim="unit"), sum(g**2, dim="unit")
    pg, pu = sum(p * g, dim="unit"), sum(p * update, dim="unit")
    by_unit = amax(cosine(pg, pp, gg, eps)) < delta / sqrt(numel(p) / shape(p)[0])
    as_whole = cosine(sum(pg), sum(pp), sum(gg), eps) < delta / sqrt(numel(p))
    if by_unit:
        radial = pu / (sqrt(pp) + eps) ** 2
    else:
        radial = sum(pu) / (sqrt(sum(pp)) + eps) ** 2 if as_whole else 0
    return update - radial * p, by_unit or as_whole


@optimizer(
    paper="Heo et al., AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant Weights, arXiv:2006.08217",
    follows="timm.optim.AdamP",
    peer=Peer(only={"caution": False}),
    step="int",
    complex=False,
)
def AdamP(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, delta=0.1, wd_ratio=0.1,
    nesterov=False,
):
    """AdamW that does not step along weights whose scale has no effect on the loss.

    Args:
        eps: added to the denominator, and the least norm in the projection
        weight_decay: each step shrinks the weights by lr times this
        delta: n weights are scale-invariant below a cosine of delta / sqrt(n) with the gradient
        wd_ratio: multiplies the decay of scale-invariant weights
        nesterov: mix the gradient into the momentum once more for the step
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    assert delta >= 0
    assert wd_ratio >= 0

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    ahead = beta1 * m + (1 - beta1) * g if nesterov else m
    adam = ahead / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    update, invariant = projected(adam, p, g, delta, eps)
    if weight_decay != 0:
        p = (1 - lr * weight_decay * (wd_ratio if invariant else 1)) * p
    p = p - lr * update
