from sympy import Max, sqrt

from optgen import (
    Peer,
    State,
    amax,
    eigh,
    eye,
    first,
    machine_eps,
    ndim,
    numel,
    optimizer,
    reshape,
    shape,
)

FLOAT32_EPS = 2.0**-23


def columns(p):
    return numel(p) // shape(p)[0]


def left_square(p):
    return shape(p)[0], shape(p)[0]


def right_square(p):
    return columns(p), columns(p)


def inverse_root(statistic, two_sided, floor, resolution):
    """The power -1/4 for one of two sides, or -1/2 for a side on its own."""
    values, vectors = eigh(statistic)
    # An eigenvalue that rounding has made too small would blow up the step.
    noise = 8 * resolution * amax(values, dim=-1)
    root = sqrt(Max(values, floor) + noise)
    return (vectors / (sqrt(root) if two_sided else root)) @ vectors.T


@optimizer(
    paper="Gupta et al., Shampoo: Preconditioned Stochastic Tensor Optimization, arXiv:1802.09568",
    follows="pytorch_optimizer.Shampoo",
    peer=Peer(in_group={"step": "step"}, only={"momentum": 0, "preconditioning_compute_steps": 1}),
    keywords="maximize * max_precondition_dim",
    complex=False,
)
def Shampoo(
    p, g, t,
    b=State("momentum_buffer"),
    L=State(
        "pre_cond_0", shape=left_square, dtype="float32", exact=True,
        init=lambda p, matrix_eps: matrix_eps * eye(shape(p)[0]),
    ),
    L_root=State("inv_pre_cond_0", shape=left_square, dtype="float32", exact=True),
    R=State(
        "pre_cond_1", shape=right_square, dtype="float32", exact=True,
        init=lambda p, matrix_eps: matrix_eps * eye(columns(p)),
    ),
    R_root=State("inv_pre_cond_1", shape=right_square, dtype="float32", exact=True),
    diagonal=State("diagonal", init=lambda matrix_eps: matrix_eps, dtype="float32"),
    *, lr=1e-3, momentum=0.0, weight_decay=0.0, weight_decouple=False, fixed_decay=False,
    preconditioning_compute_steps=1, matrix_eps=1e-6, max_precondition_dim=10000,
):
    """Full-matrix AdaGrad, with one factor for the rows and one for the columns.

    Args:
        weight_decouple: apply the decay to the weights, not through the gradient
        fixed_decay: do not scale a decoupled decay by lr
        preconditioning_compute_steps: the steps between two inverse roots
        matrix_eps: the factors' first diagonal, and the floor of their eigenvalues
        max_precondition_dim: a side longer than this gets no factor
    """
    assert lr >= 0
    assert 0 <= momentum < 1
    assert weight_decay >= 0
    assert preconditioning_compute_steps >= 1 and preconditioning_compute_steps % 1 == 0
    assert matrix_eps > 0
    assert max_precondition_dim >= 0

    rows = shape(p)[0]
    left = rows <= max_precondition_dim
    right = ndim(p) > 1 and numel(p) // rows <= max_precondition_dim
    refresh = t % preconditioning_compute_steps == 0
    # About the finer of the two, as 16-bit tensors are computed in float32.
    resolution = 1 / (1 / machine_eps(p) + 1 / FLOAT32_EPS)
    if weight_decay != 0:
        if weight_decouple:
            p = (1 - (1 if fixed_decay else lr) * weight_decay) * p
        else:
            g = g + weight_decay * p
    if momentum != 0:
        b = g if first(b) else momentum * b + (1 - momentum) * g
        direction = b
    else:
        direction = g
    if left or right:
        G = reshape(g, (rows, -1))
        D = reshape(direction, (rows, -1))
        if left:
            L = L + G @ G.T
            if refresh or first(L_root):
                L_root = inverse_root(L, right, matrix_eps, resolution)
            D = L_root @ D
        if right:
            R = R + G.T @ G
            if refresh or first(R_root):
                R_root = inverse_root(R, left, matrix_eps, resolution)
            D = D @ R_root
        update = reshape(D, shape(p))
    else:
        diagonal = diagonal + g**2
        update = direction / sqrt(diagonal)
    p = p - lr * update
