from sympy import sqrt

from optgen import (
    Peer,
    State,
    argsort,
    eigh,
    first,
    mean,
    ndim,
    numel,
    optimizer,
    qr,
    reshape,
    shape,
    sum,
    take,
)


def eigenbasis(statistic):
    """The eigenvectors, from the largest eigenvalue down."""
    _, vectors = eigh(-statistic)
    return vectors


def refined(statistic, basis):
    """The basis after one round of power iteration, and the new order of its columns."""
    product = statistic @ basis
    order = argsort(-sum(basis * product, dim=-2))
    orthogonal, _ = qr(take(product, order))
    return orthogonal, order


@optimizer(
    paper="Vyas et al., SOAP: Improving and Stabilizing Shampoo using Adam, arXiv:2409.11321",
    follows="pytorch_optimizer.SOAP",
    peer=Peer(in_group={"step": "step"}, only={"merge_dims": False}),
    keywords="* precondition_1d correct_bias normalize_gradient eps maximize",
    complex=False,
)
def SOAP(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    L=State("GG_0", dtype="float32", exact=True, shape=lambda p: (shape(p)[0], shape(p)[0])),
    Q_L=State("Q_0", dtype="float32", exact=True, shape=lambda p: (shape(p)[0], shape(p)[0])),
    R=State(
        "GG_1", dtype="float32", exact=True,
        shape=lambda p: (numel(p) // shape(p)[0], numel(p) // shape(p)[0]),
    ),
    Q_R=State(
        "Q_1", dtype="float32", exact=True,
        shape=lambda p: (numel(p) // shape(p)[0], numel(p) // shape(p)[0]),
    ),
    *, lr=3e-3, betas=(0.95, 0.95), shampoo_beta=None, weight_decay=0.01,
    precondition_frequency=10, max_precondition_dim=10000, precondition_1d=False,
    correct_bias=True, normalize_gradient=False, eps=1e-8,
):
    """Adam in the eigenbasis of Shampoo's factors. The first step only finds that basis.

    Args:
        shampoo_beta: the decay rate of the factors; None is beta2
        weight_decay: each step shrinks the weights by lr times this
        precondition_frequency: the steps between two refinements of the basis
        max_precondition_dim: a side longer than this is not rotated
        precondition_1d: rotate vectors too
        correct_bias: correct both moments for their start at zero
        normalize_gradient: divide the update by its root mean square
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert shampoo_beta is None or 0 <= shampoo_beta < 1
    assert weight_decay >= 0
    assert precondition_frequency >= 1 and precondition_frequency % 1 == 0
    assert max_precondition_dim >= 0
    assert eps >= 0

    rows = shape(p)[0]
    left = (ndim(p) > 1 or precondition_1d) and rows <= max_precondition_dim
    right = ndim(p) > 1 and numel(p) // rows <= max_precondition_dim
    G = reshape(g, (rows, -1))
    steps = t - 1
    if steps == 0:
        update = m
        step_size = 0
    else:
        m = beta1 * m + (1 - beta1) * g
        if left or right:
            G_rotated, M_rotated = G, reshape(m, (rows, -1))
            if left:
                G_rotated, M_rotated = Q_L.T @ G_rotated, Q_L.T @ M_rotated
            if right:
                G_rotated, M_rotated = G_rotated @ Q_R, M_rotated @ Q_R
            v = beta2 * v + (1 - beta2) * reshape(G_rotated, shape(p)) ** 2
            N = M_rotated / (sqrt(reshape(v, (rows, -1))) + eps)
            if left:
                N = Q_L @ N
            if right:
                N = N @ Q_R.T
            update = reshape(N, shape(p))
        else:
            v = beta2 * v + (1 - beta2) * g**2
            update = m / (sqrt(v) + eps)
        if normalize_gradient:
            update = update / (sqrt(mean(update**2)) + eps)
        if correct_bias:
            update = sqrt(1 - beta2**steps) / (1 - beta1**steps) * update
        step_size = lr
    p = p - step_size * update
    if weight_decay != 0:
        p = (1 - step_size * weight_decay) * p

    memory = beta2 if shampoo_beta is None else shampoo_beta
    if left:
        L = memory * L + (1 - memory) * (G @ G.T)
        if first(Q_L):
            Q_L = eigenbasis(L)
        elif steps % precondition_frequency == 0:
            Q_L, order = refined(L, Q_L)
            v = reshape(take(reshape(v, (rows, -1)).T, order).T, shape(p))
    if right:
        R = memory * R + (1 - memory) * (G.T @ G)
        if first(Q_R):
            Q_R = eigenbasis(R)
        elif steps % precondition_frequency == 0:
            Q_R, order = refined(R, Q_R)
            v = reshape(take(reshape(v, (rows, -1)), order), shape(p))
