from sympy import Max, sqrt

from optgen import State, mean, ndim, optimizer


def normalized(x, row, column):
    """`x` over the root of a rank-one estimate, whose factors' product could underflow."""
    return x * (sqrt(mean(row, dim=-2)) / sqrt(row)) * (1 / sqrt(column))


@optimizer(
    paper="Luo et al., CAME: Confidence-guided Adaptive Memory Efficient Optimization, arXiv:2307.02047",
    follows="came_pytorch.CAME",
    step="int",
)
def CAME(
    p, g, t,
    m=State("exp_avg", dtype="float32"),
    v=State("exp_avg_sq", dtype="float32"),
    v_row=State("exp_avg_sq_row", shape="row", dtype="float32", keepdim=False),
    v_column=State("exp_avg_sq_col", shape="column", dtype="float32", keepdim=False),
    s_row=State("exp_avg_res_row", shape="row", dtype="float32", keepdim=False),
    s_column=State("exp_avg_res_col", shape="column", dtype="float32", keepdim=False),
    *, lr, eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999),
    weight_decay=0.0,
):
    """Adafactor with momentum, slowed where the momentum and the new step disagree.

    Args:
        eps: added to the squared gradient, and to the instability
        clip_threshold: the largest root mean square of the normalised gradient
        betas: the decay rates of the momentum, second moment and instability
        weight_decay: each step shrinks the weights by lr times this
    """
    eps1, eps2 = eps
    beta1, beta2, beta3 = betas
    assert lr >= 0
    assert eps1 >= 0 and eps2 >= 0
    assert clip_threshold > 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1
    assert weight_decay >= 0

    if ndim(p) > 1:
        v_row = beta2 * v_row + (1 - beta2) * (mean(g**2, dim=-1) + eps1)
        v_column = beta2 * v_column + (1 - beta2) * (mean(g**2, dim=-2) + eps1)
        u = normalized(g, v_row, v_column)
    else:
        v = beta2 * v + (1 - beta2) * (g**2 + eps1)
        u = g / sqrt(v)
    u = u * (1 / Max(1, sqrt(mean(u**2)) / clip_threshold))
    m = beta1 * m + (1 - beta1) * u
    if ndim(p) > 1:
        instability = (u - m) ** 2
        s_row = beta3 * s_row + (1 - beta3) * (mean(instability, dim=-1) + eps2)
        s_column = beta3 * s_column + (1 - beta3) * (mean(instability, dim=-2) + eps2)
        update = normalized(m, s_row, s_column)
    else:
        update = m
    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    p = p - lr * update
