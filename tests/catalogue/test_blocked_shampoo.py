"""BlockedShampoo against its peer."""

import pytest
import torch

from tests.catalogue.peers import (
    advance,
    assert_close,
    assert_same_path,
    paired_states,
    peer_class,
    start,
)
from tests.support import IMPLEMENTATIONS, make, optimizer_class, random_tensors

SHAPES = ((6, 5), (7,), (3, 12), (8, 4), (8, 4))
# At the default of 1e-6 the factors' condition number alone costs seven digits.
BUSY = {
    "block_size": 4,
    "start_preconditioning_step": 4,
    "preconditioning_compute_steps": 3,
    "matrix_eps": 1e-3,
    "use_svd": True,
}
UNMERGED = {"shape_interpretation": False}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"graft_type": 0, "betas": (0.5, 0.8), "nesterov": False, "block_size": 16},
        {"graft_type": 2, "pre_conditioner_type": 1, "weight_decay": 0.1},
        {"graft_type": 3, "pre_conditioner_type": 2, "moving_average_for_momentum": True},
        {"graft_type": 4, "decoupled_weight_decay": True, "weight_decay": 0.1},
        {"decoupled_learning_rate": False, "weight_decay": 0.1, "inverse_exponent_override": 3},
        {"statistics_compute_steps": 2, "no_preconditioning_for_layers_with_dim_gt": 8},
        {"skip_preconditioning_rank_lt": 3, "maximize": True},
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.one_in(2)
def test_blocked_shampoo_matches_the_peer(settings):
    settings, second = BUSY | settings, {"lr": 0.02}
    peer = peer_class("BlockedShampoo")
    theirs = advance(start(peer, settings | UNMERGED, second, SHAPES))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        ours = advance(start(optimizer_class("BlockedShampoo"), chosen, second, SHAPES))
        assert_same_path(ours, theirs, implementation)
        for mine, other in paired_states(ours, theirs):
            assert_close(mine["momentum"], other["momentum"])
            assert_close(mine["graft_momentum"], other["graft"].momentum)


def test_the_ridge_is_a_share_of_the_top_eigenvalue():
    def root(factor):
        factor = factor + 0.1 * torch.eye(len(factor))
        values, vectors = torch.linalg.eigh(factor)
        return vectors * (values + 0.1 * values.max()) ** -0.25 @ vectors.T

    torch.set_default_dtype(torch.float64)
    p, (grad,) = torch.zeros(3, 5), random_tensors([(3, 5)], dtype=torch.float64)
    p.grad = grad
    make(
        "BlockedShampoo", [p], lr=1.0, betas=(0.0, 1.0), matrix_eps=0.1, graft_type=0,
        start_preconditioning_step=1, preconditioning_compute_steps=1,
    ).step()  # fmt: skip
    assert_close(-p, root(grad @ grad.T) @ grad @ root(grad.T @ grad))


def test_a_matrix_without_rows_is_stepped_past():
    empty, p = random_tensors([(0, 4), (3, 4)])
    empty.grad, p.grad, before = empty.clone(), p.clone(), p.clone()
    make("BlockedShampoo", [empty, p]).step()
    assert not torch.equal(p, before)
