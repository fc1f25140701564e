from sympy import Max, Min, sqrt

from optgen import Peer, State, optimizer


@optimizer(
    paper="Taniguchi et al., ADOPT: Modified Adam Can Converge with Any beta2, arXiv:2411.02853",
    follows="timm.optim.Adopt",
    peer=Peer(only={"caution": False, "corrected_weight_decay": False}),
    keywords="* foreach maximize capturable differentiable",
)
def Adopt(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.333, weight_decay=0.0,
    decoupled=False,
):
    """Momentum of the gradient, normalised by the gradients before it.

    Args:
        eps: the least denominator
        clip_exp: clips the normalised gradient at t - 1 to this power, unless None
        decoupled: apply the decay to the weights, not through the gradient
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0

    if weight_decay != 0 and not decoupled:
        g = g + weight_decay * p
    if t == 1:
        v = g**2
    else:
        if weight_decay != 0 and decoupled:
            p = (1 - lr * weight_decay) * p
        normalized = g / Max(sqrt(v), eps)
        if clip_exp is not None:
            limit = (t - 1) ** clip_exp
            normalized = Min(Max(normalized, -limit), limit)
        m = beta1 * m + (1 - beta1) * normalized
        v = beta2 * v + (1 - beta2) * g**2
    update = m
    p = p - lr * update
