from sympy import Max, Min, ceiling, sign, sqrt

from optgen import (
    State,
    amax,
    blocks,
    eigh,
    eye,
    machine_eps,
    ndim,
    norm,
    numel,
    optimizer,
    reshape,
    shape,
    unblocks,
)
from optgen.specs.shampoo import FLOAT32_EPS, columns

# The values of `graft_type`, and of `pre_conditioner_type`.
NO_GRAFT, SGD_GRAFT, ADAGRAD_GRAFT, RMSPROP_GRAFT, SIGN_GRAFT = range(5)
BOTH_SIDES, LEFT_SIDE, RIGHT_SIDE = range(3)
# The factors of a block that sees no gradient decay to 0.
LEAST_EIGENVALUE = 1e-20


def grid(p, block_size):
    """The number of blocks, their height and their width."""
    count = ceiling(shape(p)[0] / block_size) * ceiling(columns(p) / block_size)
    return count, Min(shape(p)[0], block_size), Min(columns(p), block_size)


def left_stack(p, block_size):
    count, height, _ = grid(p, block_size)
    return count, height, height


def right_stack(p, block_size):
    count, _, width = grid(p, block_size)
    return count, width, width


def inverse_root(statistic, order, ridge):
    """The power -1/order, after adding `ridge` times the largest eigenvalue."""
    values, vectors = eigh(statistic)
    values = Max(values, LEAST_EIGENVALUE) + ridge * amax(values, dim=-1)
    return (vectors * values ** (-1 / order)) @ vectors.T


@optimizer(
    paper="Anil et al., Scalable Second Order Optimization for Deep Learning, arXiv:2002.09018",
    follows="pytorch_optimizer.ScalableShampoo",
    keywords="* graft_type pre_conditioner_type nesterov diagonal_eps matrix_eps use_svd maximize",
    complex=False,
)
def BlockedShampoo(
    p, g, t,
    m=State("momentum"), graft_m=State("graft_momentum"), v=State("graft_statistics"),
    L=State(
        "statistics_0", shape=left_stack, dtype="float32", exact=True,
        init=lambda p, block_size, matrix_eps: matrix_eps * eye(Min(shape(p)[0], block_size)),
    ),
    L_root=State(
        "pre_conditioners_0", shape=left_stack, dtype="float32", exact=True,
        init=lambda p, block_size: eye(Min(shape(p)[0], block_size)),
    ),
    R=State(
        "statistics_1", shape=right_stack, dtype="float32", exact=True,
        init=lambda p, block_size, matrix_eps: matrix_eps * eye(Min(columns(p), block_size)),
    ),
    R_root=State(
        "pre_conditioners_1", shape=right_stack, dtype="float32", exact=True,
        init=lambda p, block_size: eye(Min(columns(p), block_size)),
    ),
    *, lr=1e-3, betas=(0.9, 0.999), moving_average_for_momentum=False, weight_decay=0.0,
    decoupled_weight_decay=False, decoupled_learning_rate=True, inverse_exponent_override=0,
    start_preconditioning_step=25, preconditioning_compute_steps=1000, statistics_compute_steps=1,
    block_size=512, skip_preconditioning_rank_lt=1, no_preconditioning_for_layers_with_dim_gt=8192,
    graft_type=1, pre_conditioner_type=0, nesterov=True, diagonal_eps=1e-10, matrix_eps=1e-6,
    use_svd=False,
):
    """Shampoo's direction in each block of a matrix, at the length of a simpler method's step.

    Args:
        betas: the decay rates of the momentum and of the statistics; a second of 1 sums them
        moving_average_for_momentum: the momentum is an average, not a sum
        decoupled_weight_decay: apply the decay to the weights, not through the momentum
        decoupled_learning_rate: apply lr after the momentum, not before it
        inverse_exponent_override: n for the power -1/n; 0 is 4, or 2 for a side on its own
        start_preconditioning_step: earlier steps are the simpler method's
        preconditioning_compute_steps: the steps between two inverse roots, and before the first
        statistics_compute_steps: the steps between two updates of the factors
        block_size: the most rows and columns of a block
        skip_preconditioning_rank_lt: a parameter of fewer dimensions gets no factors
        no_preconditioning_for_layers_with_dim_gt: nor does one with more outputs or inputs
        graft_type: the simpler method: 1 for SGD, 2 for AdaGrad, 3 for RMSprop and 4 for the
            sign; 0 is SGD too, but leaves Shampoo's step its own length
        pre_conditioner_type: 0 for factors on both sides, 1 for the left and 2 for the right
        nesterov: blend the step with the momentum once more
        diagonal_eps: added to the denominator of AdaGrad or RMSprop
        matrix_eps: the factors' first diagonal, and their ridge as a share of the top eigenvalue
        use_svd: leave that ridge out
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 <= 1
    assert weight_decay >= 0
    assert inverse_exponent_override >= 0
    assert start_preconditioning_step >= 1
    assert preconditioning_compute_steps >= 1 and preconditioning_compute_steps % 1 == 0
    assert statistics_compute_steps >= 1 and statistics_compute_steps % 1 == 0
    assert block_size >= 1 and block_size % 1 == 0
    assert graft_type in (0, 1, 2, 3, 4)
    assert pre_conditioner_type in (0, 1, 2)
    assert diagonal_eps >= 0 and matrix_eps >= 0

    share = 1 if beta2 == 1 else 1 - beta2
    if graft_type in (ADAGRAD_GRAFT, RMSPROP_GRAFT):
        v = v + g**2 if graft_type == ADAGRAD_GRAFT else beta2 * v + share * g**2
        graft = g / (sqrt(v) + diagonal_eps)
    else:
        graft = sign(g) if graft_type == SIGN_GRAFT else g

    too_long = Max(shape(p)[0], shape(p)[1]) > no_preconditioning_for_layers_with_dim_gt
    if ndim(p) >= Max(2, skip_preconditioning_rank_lt) and numel(p) > 0 and not too_long:
        _, height, width = grid(p, block_size)
        sides = 2 if pre_conditioner_type == BOTH_SIDES else 1
        order = 2 * sides if inverse_exponent_override == 0 else inverse_exponent_override
        # An eigenvalue that rounding has made too small would blow up the step.
        ridge = Max(0 if use_svd else matrix_eps, 8 * Min(machine_eps(p), FLOAT32_EPS))
        G = blocks(reshape(g, (shape(p)[0], -1)), (height, width))
        D = G
        if pre_conditioner_type != RIGHT_SIDE:
            if t % statistics_compute_steps == 0:
                L = beta2 * L + share * (G @ G.T)
            if t % preconditioning_compute_steps == 0:
                L_root = inverse_root(L, order, ridge)
            D = L_root @ D
        if pre_conditioner_type != LEFT_SIDE:
            if t % statistics_compute_steps == 0:
                R = beta2 * R + share * (G.T @ G)
            if t % preconditioning_compute_steps == 0:
                R_root = inverse_root(R, order, ridge)
            D = D @ R_root
        shampoo = reshape(unblocks(D, (shape(p)[0], columns(p))), shape(p))
        if graft_type != NO_GRAFT:
            shampoo = norm(graft) / (norm(shampoo) + 1e-16) * shampoo
    else:
        shampoo = graft

    early_lr = 1 if decoupled_learning_rate else lr
    graft, shampoo = early_lr * graft, early_lr * shampoo
    if decoupled_weight_decay:
        p = (1 - lr * weight_decay) * p
    else:
        graft, shampoo = graft + weight_decay * p, shampoo + weight_decay * p
    weight = 1 - beta1 if moving_average_for_momentum else 1
    m = beta1 * m + weight * shampoo
    graft_m = beta1 * graft_m + weight * graft
    started = t >= start_preconditioning_step
    update = m if started else graft_m
    if nesterov:
        update = beta1 * update + weight * (shampoo if started else graft)
    p = p - (lr if decoupled_learning_rate else 1) * update
