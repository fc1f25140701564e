from sympy import sqrt

from optgen import State, optimizer


@optimizer(
    paper="Defazio and Jelassi, Adaptivity without Compromise, arXiv:2101.11075",
    follows="timm.optim.MADGRAD",
    step="int",
    unpatchable=dict.fromkeys(
        ("update", "hyperball", "lookahead"),
        "it has no `update`, as it computes the weights afresh from their first values",
    ),
)
def MADGRAD(
    p, g, t,
    v=State("grad_sum_sq"), s=State("s"), x0=State("x0", init=lambda p: p, exact=True),
    *, lr=1e-2, momentum=0.9, weight_decay=0, eps=1e-6, decoupled_decay=False,
):
    """Dual averaging with momentum, dividing by a cube root.

    Args:
        momentum: the share of the old weights that a step keeps
        eps: added to the denominator, and to lr
        decoupled_decay: apply the decay to the weights, not through the gradient
    """
    assert lr >= 0
    assert 0 <= momentum < 1
    assert weight_decay >= 0
    assert eps >= 0

    if weight_decay != 0:
        if decoupled_decay:
            p = (1 - lr * weight_decay) * p
        else:
            g = g + weight_decay * p
    start = x0 if momentum != 0 else p + s / (v ** (1 / 3) + eps)
    weight = (lr + eps) * sqrt(t)
    v = v + weight * g**2
    s = s + weight * g
    z = start - s / (v ** (1 / 3) + eps)
    p = p + (1 - momentum) * (z - p)
