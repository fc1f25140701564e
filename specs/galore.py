from sympy import Max, Min, sqrt

from optgen import (
    Peer,
    State,
    first,
    leading,
    ndim,
    numel,
    optimizer,
    reshape,
    shape,
    svd,
)


def sides(p):
    """The shorter and the longer side of the parameter, as a matrix."""
    rows = shape(p)[0]
    return Min(rows, numel(p) // rows), Max(rows, numel(p) // rows)


def projector_shape(p, rank):
    shorter, _ = sides(p)
    return shorter, Min(shorter, rank)


def projected_shape(p, rank):
    shorter, longer = sides(p)
    return longer, Min(shorter, rank)


@optimizer(
    paper="Zhao et al., GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection, arXiv:2403.03507",
    follows="pytorch_optimizer.GaLore",
    peer=Peer(in_group={"step": "step"}),
    keywords="maximize foreach * rank update_proj_gap scale max_precondition_dim",
    complex=False,
)
def GaLore(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    P=State("projector", shape=projector_shape, dtype="float32", exact=True),
    M=State("projected_exp_avg", shape=projected_shape),
    V=State("projected_exp_avg_sq", shape=projected_shape),
    *, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.0, eps=1e-6,
    rank=None, update_proj_gap=50, scale=1.0, max_precondition_dim=10000,
):
    """AdamW in the gradient's leading singular subspace, for the groups that have a `rank`.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        rank: the size of the subspace, or None for no projection
        update_proj_gap: the steps between two choices of the subspace
        scale: multiplies a projected update
        max_precondition_dim: no projection where the shorter side is above this
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert weight_decay >= 0
    assert eps >= 0
    assert rank is None or (rank >= 1 and rank % 1 == 0)
    assert update_proj_gap >= 1 and update_proj_gap % 1 == 0
    assert scale >= 0
    assert max_precondition_dim >= 0

    rows = shape(p)[0]
    columns = numel(p) // rows
    correction = sqrt(1 - beta2**t) / (1 - beta1**t)
    if rank is not None and ndim(p) > 1 and Min(rows, columns) <= max_precondition_dim:
        G = reshape(g, (rows, -1))
        tall = rows >= columns
        if first(P) or t % update_proj_gap == 0:
            left, _, right = svd(G)
            P = leading(right if tall else left, rank)
        projected = (G if tall else G.T) @ P
        M = beta1 * M + (1 - beta1) * projected
        V = beta2 * V + (1 - beta2) * projected**2
        N = M / (sqrt(V) + eps)
        update = scale * correction * reshape(N @ P.T if tall else P @ N.T, shape(p))
    else:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        update = correction * m / (sqrt(v) + eps)
    p = p - lr * update
    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
