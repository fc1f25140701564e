from sympy import Abs, Max, Min, ceiling, exp

from optgen import (
    State,
    amax,
    argsort,
    diag,
    dims,
    eye,
    fold,
    leading,
    mean,
    ndim,
    norm,
    optimizer,
    rand,
    randn,
    shape,
    solve,
    sum,
    take,
    triu,
    unfold,
)
from optgen.specs.adafactor import rms
from optgen.specs.adafactor_big_vision import longest

TINY = 2.0**-126


def is_triangular(p, dim, max_size, min_ndim, mode):
    """Whether this dimension's factor is a triangular matrix, and not a diagonal."""
    size, others = shape(p)[dim], shape(p)[longest(p, besides=dim)]
    saved = (
        mode == "all_diag"
        or (mode == "one_diag" and dim == longest(p))
        or (mode == "smart_one_diag" and size > others)
    )
    return 1 < size <= max_size and ndim(p) >= min_ndim and not saved


def factor_shape(p, dim, max_size_triangular, min_ndim_triangular, memory_save_mode):
    full = is_triangular(p, dim, max_size_triangular, min_ndim_triangular, memory_save_mode)
    return shape(p)[dim], shape(p)[dim] if full else 1


def first_factor(
    p, dim, precond_init_scale, max_size_triangular, min_ndim_triangular, memory_save_mode
):
    full = is_triangular(p, dim, max_size_triangular, min_ndim_triangular, memory_save_mode)
    return precond_init_scale ** (1 / Max(ndim(p), 1)) * (eye(shape(p)[dim]) if full else 1)


def spectral_bound(S):
    """From below, for a Gram matrix: power iteration from its longest column."""
    top = amax(diag(S)) + TINY
    S = S / top
    x = S @ take(S, leading(argsort(-norm(S, dim=-1).T), 1))
    return top * norm(S @ x) / (norm(x) + TINY)


def refitted(Q, A, B, full, step_size):
    """One step of Q down the criterion |A|^2 + |B|^2, within its group."""
    if full:
        AA, BB = A @ A.T, B @ B.T
        return Q - step_size * (triu(AA - BB) / (spectral_bound(AA + BB) + TINY)) @ triu(Q)
    aa, bb = sum(A**2, dim=-1), sum(B**2, dim=-1)
    return Q - step_size * (aa - bb) / (amax(aa + bb) + TINY) * Q


@optimizer(
    paper="Li, Preconditioned Stochastic Gradient Descent, arXiv:1512.04202",
    follows="timm.optim.Kron",
    keywords="* decoupled_decay stochastic_weight_decay maximize",
    step="int",
    complex=False,
)
def Kron(
    p, g, t,
    m=State("momentum_buffer"),
    Q=State("Q", per_dim=True, shape=factor_shape, init=first_factor, dtype="float32", exact=True),
    *, lr=1e-3, momentum=0.9, weight_decay=0.0, preconditioner_update_probability=None,
    max_size_triangular=2048, min_ndim_triangular=2, memory_save_mode=None,
    momentum_into_precond_update=True, precond_lr=0.1, precond_init_scale=1.0,
    decoupled_decay=False, stochastic_weight_decay=False,
):
    """PSGD: whitens the momentum by Q.T @ Q, where Q has a fitted factor for each dimension.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        preconditioner_update_probability: the share of steps that fit Q; None falls from 1 to 0.03
        max_size_triangular: a longer dimension gets a diagonal factor
        min_ndim_triangular: a parameter of fewer dimensions gets diagonal factors
        memory_save_mode: diagonal factors for "all_diag" dimensions, for the longest with
            "one_diag", or with "smart_one_diag" for one that is longer than all others
        momentum_into_precond_update: fit Q to the momentum, not to the gradient
        precond_lr: the step size of that fit
        precond_init_scale: Q starts as this times the identity
        decoupled_decay: apply the decay to the weights, not through the update
        stochastic_weight_decay: multiply each decay by a uniform number between 0 and 2
    """
    share = preconditioner_update_probability
    assert lr >= 0
    assert 0 <= momentum < 1
    assert weight_decay >= 0
    assert share is None or 0 < share <= 1
    assert memory_save_mode in (None, "one_diag", "smart_one_diag", "all_diag")
    assert 0 <= precond_lr < 1
    assert precond_init_scale > 0

    m = momentum * m + (1 - momentum) * g
    update = m / (1 - momentum**t)
    annealed = Max(0.03, Min(1, exp((501 - t) / 1000)))
    if t % ceiling(1 / (annealed if share is None else share)) == 0:
        # Factors of one size have the same product, and do not drift out of range.
        level = 1
        for dim in dims(p):
            level = level * amax(Abs(Q[dim])) ** (1 / Max(ndim(p), 1))
        A = update if momentum_into_precond_update else g
        B = randn(shape(p))
        for dim in dims(p):
            Q[dim] = Q[dim] * (level / amax(Abs(Q[dim])))
            X, Y = unfold(A, dim), unfold(B, dim)
            if is_triangular(p, dim, max_size_triangular, min_ndim_triangular, memory_save_mode):
                X, Y = triu(Q[dim]) @ X, solve(Q[dim].T, Y, triangular="lower")
            else:
                X, Y = Q[dim] * X, Y / Q[dim]
            A, B = fold(X, dim, shape(p)), fold(Y, dim, shape(p))
        for dim in dims(p):
            full = is_triangular(p, dim, max_size_triangular, min_ndim_triangular, memory_save_mode)
            Q[dim] = refitted(Q[dim], unfold(A, dim), unfold(B, dim), full, precond_lr)
    for dim in dims(p):
        full = is_triangular(p, dim, max_size_triangular, min_ndim_triangular, memory_save_mode)
        X = unfold(update, dim)
        # `triu` changes nothing, but tells the compiler of the zeros.
        X = triu(Q[dim]).T @ (triu(Q[dim]) @ X) if full else Q[dim] * (Q[dim] * X)
        update = fold(X, dim, shape(p))
    update = update * Min(1, 1.1 / (rms(update) + 1e-8))
    if weight_decay != 0:
        decay = 2 * mean(rand(())) * weight_decay if stochastic_weight_decay else weight_decay
        if decoupled_decay:
            p = (1 - lr * decay) * p
        else:
            update = update + decay * p
    p = p - lr * update
