from sympy import Max, sqrt

from optgen import Peer, State, mean, optimizer


@optimizer(
    paper="Wortsman et al., Stable and low-precision training for large-scale vision-language models, arXiv:2304.13013",
    follows="optimi.StableAdamW",
    peer=Peer(
        in_group={"step": "step"},
        names={"betas": ("beta1", "beta2"), "compensation": "kahan_comp"},
        unused=("eps_sq", "mean_square", "group"),
        only={"decouple_lr": False},
    ),
)
def StableAdamW(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr, betas=(0.9, 0.99), weight_decay=0.01, eps=1e-6,
):
    """AdamW that shortens its step where the second moment lags behind the gradient.

    Args:
        weight_decay: each step shrinks the weights by its step size times this
        eps: added to the denominator; also the floor of sqrt(v) in the step size
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert weight_decay >= 0
    assert eps >= 0

    m = m + (1 - beta1) / (1 - beta1**t) * (g - m)
    v = v + (1 - beta2) / (1 - beta2**t) * (g**2 - v)
    step_size = lr / Max(1, sqrt(mean(g**2 / Max(v, eps**2))))
    if weight_decay != 0:
        p = (1 - step_size * weight_decay) * p
    update = m / (sqrt(v) + eps)
    p = p - step_size * update
