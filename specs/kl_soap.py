from sympy import Abs, Max, Min, sqrt

from optgen import (
    State,
    amax,
    argsort,
    eye,
    machine_eps,
    optimizer,
    put,
    qr,
    reshape,
    shape,
    sum,
    take,
)
from optgen.specs.shampoo import FLOAT32_EPS, columns, left_square, right_square
from optgen.specs.soap import eigenbasis

TINY = 2.0**-126


def averaged(x, new, beta, count):
    """A running average that needs no bias correction."""
    return x + (1 - beta) / (1 - beta**count) * (new - x)


def whitened_square(GQ, factor, basis, size, eps):
    """G @ inverse(factor) @ G.T / size, where the factor is taken to be diagonal in its basis."""
    values = sum(basis * (factor @ basis), dim=-2)
    return (GQ / (size * Max(values, eps))) @ GQ.T


def refined(factor, basis, size, eps, resolution):
    """The basis after one round of power iteration, with each column in its old place."""
    product = factor @ basis
    values = sum(basis * product, dim=-2)
    # The shift holds still the columns whose eigenvalues are lost in rounding.
    shift = Max(eps, Min(64 * size * resolution, 0.125)) * Max(amax(Abs(values), dim=-1), TINY)
    order = argsort(-values)
    shifted = take(product + shift * basis, order)
    orthogonal, _ = qr(shifted)
    return put(basis, order, orthogonal)


@optimizer(
    paper="Lin et al., Understanding and Improving Shampoo and SOAP via Kullback-Leibler "
    "Minimization, arXiv:2509.03378",
    follows="heavyball.KLSOAP",
    keywords="* precondition_frequency max_precond_dim precondition_1d init_factor maximize",
    complex=False,
)
def KLSOAP(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq", exact=True),  # In int8 the run would stray.
    L=State(
        "GG_0", shape=left_square, dtype="float32", exact=True,
        init=lambda p, init_factor: init_factor * eye(shape(p)[0]),
    ),
    Q_L=State("Q_0", shape=left_square, dtype="float32", exact=True, init=lambda p: eye(shape(p)[0])),
    R=State(
        "GG_1", shape=right_square, dtype="float32", exact=True,
        init=lambda p, init_factor: init_factor * eye(columns(p)),
    ),
    Q_R=State("Q_1", shape=right_square, dtype="float32", exact=True, init=lambda p: eye(columns(p))),
    *, lr=3e-3, betas=(0.9, 0.95), shampoo_beta=0.95, eps=1e-8, weight_decay=0.01,
    precondition_frequency=2, max_precond_dim=2048, precondition_1d=False, init_factor=0.0,
):
    """SOAP whose factors each see the gradient whitened by the other. The first step only starts them.

    Args:
        shampoo_beta: the decay rate of the factors
        eps: the least denominator, and the least eigenvalue that is inverted
        weight_decay: each step shrinks the weights by lr times this
        precondition_frequency: the steps between two refinements of the basis
        max_precond_dim: a side longer than this is not rotated
        precondition_1d: rotate vectors too
        init_factor: the factors start as this times the identity; 0 starts them from the gradient
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert 0 <= shampoo_beta < 1
    assert eps > 0
    assert weight_decay >= 0
    assert precondition_frequency >= 1 and precondition_frequency % 1 == 0
    assert max_precond_dim >= 0
    assert init_factor >= 0

    height, width = shape(p)[0], columns(p)
    left = 1 < height <= max_precond_dim and (width > 1 or precondition_1d)
    right = 1 < width <= max_precond_dim
    G = reshape(g, (height, -1))
    if t == 1:
        update, rate = m, 0
        if left and init_factor == 0:
            L = G @ G.T
            Q_L = eigenbasis(L)
        if right and init_factor == 0:
            R = G.T @ G
            Q_R = eigenbasis(R)
    else:
        # Adam, with both moments in the rotated space.
        QG = Q_L.T @ G if left else G
        rotated = reshape(QG @ Q_R if right else QG, shape(p)) if left or right else g
        m = averaged(m, rotated, beta1, t - 1)
        v = averaged(v, rotated**2, beta2, t - 1)
        update = m / Max(sqrt(v), eps)
        if left or right:
            N = reshape(update, (height, -1))
            N = Q_L @ N if left else N
            update = reshape(N @ Q_R.T if right else N, shape(p))
        rate = lr

        if left and right:
            for_left = whitened_square(G @ Q_R, R, Q_R, width, eps)
            for_right = whitened_square(QG.T, L, Q_L, height, eps)
            L = averaged(L, for_left, shampoo_beta, t)
            R = averaged(R, for_right, shampoo_beta, t)
        elif left:
            L = averaged(L, G @ G.T, shampoo_beta, t)
        elif right:
            R = averaged(R, G.T @ G, shampoo_beta, t)

        if (left or right) and t % precondition_frequency == 0:
            # The momentum moves to the new basis.
            resolution = Min(machine_eps(p), FLOAT32_EPS)
            M = reshape(m, (height, -1))
            if left:
                M = Q_L @ M
                Q_L = refined(L, Q_L, height, eps, resolution)
                M = Q_L.T @ M
            if right:
                M = M @ Q_R.T
                Q_R = refined(R, Q_R, width, eps, resolution)
                M = M @ Q_R
            m = reshape(M, shape(p))
    p = (1 - rate * weight_decay) * p - rate * update
