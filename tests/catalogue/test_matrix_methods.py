"""Shampoo, SOAP and GaLore against a peer, and the conventions that are our own."""

import pytest
import torch

from tests.agreement import disagreement
from tests.catalogue.cases import DECAY, MATRIX_METHODS
from tests.catalogue.peers import (
    advance,
    assert_close,
    assert_same_path,
    decompose_in_float64,
    paired_states,
    peer_class,
    start,
)
from tests.support import IMPLEMENTATIONS, SPECS, optimizer_class, params_of

MATRICES = ((6, 5), (7,), (2, 9), (4, 4), (4, 4))
# The eigenvectors of a singular factor are arbitrary, so SOAP's long sides are capped.
FULL_RANK = ((5, 5), (7,), (3, 9), (8, 4), (5, 5))
CAPPED = {"max_precondition_dim": 6, "precondition_frequency": 3}
LOW_RANK = {"rank": 3, "update_proj_gap": 4, "scale": 0.25}
SMALL_MATRICES = {
    "Shampoo": {"preconditioning_compute_steps": 3, "momentum": 0.5},
    "SOAP": {"precondition_frequency": 2, "precondition_1d": True},
    "GaLore": LOW_RANK,
}


def runs(name, settings, shapes, **theirs):
    """Each of our implementations after a run, beside the peer after the same one."""
    second = {"lr": 0.02, "weight_decay": 0.0}
    peer = advance(start(peer_class(name), settings | theirs, second, shapes))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        yield advance(start(optimizer_class(name), chosen, second, shapes)), peer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        DECAY,
        DECAY | {"weight_decouple": True},
        DECAY | {"weight_decouple": True, "fixed_decay": True},
    ],
)
def test_shampoo_matches_the_peer(settings):
    # At the default of 1e-6 the factors' condition number alone costs seven digits.
    for ours, theirs in runs("Shampoo", settings | {"matrix_eps": 1e-3}, MATRICES):
        assert_same_path(ours, theirs)
        for mine, other in paired_states(ours, theirs):
            assert mine.keys() - {"step"} == other.keys() - {"momentum_buffer"}
            for key in mine.keys() - {"step"}:
                assert_close(mine[key], other[key], key)


def inverse_root(matrix, root):
    values, vectors = torch.linalg.eigh(matrix + 0.1 * torch.eye(len(matrix)))
    return vectors @ torch.diag(values ** (-1 / root)) @ vectors.T


@pytest.mark.parametrize("cap", [5, 3, 2])
def test_shampoo_with_momentum_stale_roots_and_a_cap_follows_its_equations(cap):
    torch.set_default_dtype(torch.float64)
    p, grads = torch.zeros(3, 5), torch.randn(7, 3, 5)
    optimizer = optimizer_class("Shampoo")(
        [p], 1.0, 0.5, preconditioning_compute_steps=3, matrix_eps=0.1, max_precondition_dim=cap
    )  # fmt: skip
    average = grads[0]
    for t, refreshed in enumerate([1, 1, 3, 3, 3, 6, 6], start=1):
        average, seen = (average + grads[t - 1]) / 2, grads[:refreshed]
        left, right = (seen @ seen.mT).sum(0), (seen.mT @ seen).sum(0)
        expected = {
            5: inverse_root(left, 4) @ average @ inverse_root(right, 4),
            3: inverse_root(left, 2) @ average,
            2: average / (0.1 + grads[:t].square().sum(0)).sqrt(),
        }[cap]
        p.zero_().grad = grads[t - 1]
        optimizer.step()
        assert_close(-p, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shampoo_beta": 0.5, "correct_bias": False},
        {"normalize_gradient": True, "weight_decay": 0},
    ],
)
def test_soap_matches_the_peer(settings, monkeypatch):
    decompose_in_float64(monkeypatch, peer_class("SOAP").__module__)
    for ours, theirs in runs("SOAP", CAPPED | settings, FULL_RANK):
        assert_same_path(ours, theirs)
        for mine, other in paired_states(ours, theirs):
            assert_close(mine["exp_avg"], other["exp_avg"])
            assert_close(mine["exp_avg_sq"], other["exp_avg_sq"])
            for side, factor in enumerate(other["GG"]):
                for key in (f"GG_{side}", f"Q_{side}"):
                    assert (key in mine) == (len(factor) > 0)
                if len(factor):
                    assert_close(mine[f"GG_{side}"], factor)
                    assert_close(mine[f"Q_{side}"].abs(), other["Q"][side].abs())


@pytest.mark.parametrize("settings", [DECAY, LOW_RANK, DECAY | LOW_RANK | {"rank": 1}])
def test_galore_matches_the_peer(settings, monkeypatch):
    peer_class("GaLore")
    decompose_in_float64(monkeypatch, "pytorch_optimizer.optimizer.utils.galore")
    shapes = ((6, 5), (7,), (4, 9), (4, 4), (4, 4))
    for ours, theirs in runs("GaLore", settings, shapes, projection_type="std"):
        assert_same_path(ours, theirs)


def test_galore_keeps_only_low_rank_states():
    wide, thin, capped = torch.ones(20, 30), torch.ones(30, 2), torch.ones(25, 25)
    optimizer = optimizer_class("GaLore")(
        [wide, thin, capped], rank=4, max_precondition_dim=20
    )
    for p in params_of(optimizer):
        p.grad = torch.randn_like(p)
    optimizer.step()
    sizes = [
        sorted(tuple(x.shape) for x in optimizer.state[p].values() if x.ndim)
        for p in params_of(optimizer)
    ]
    assert sizes == [
        [(20, 4), (30, 4), (30, 4)],
        [(2, 2), (30, 2), (30, 2)],
        [(25, 25), (25, 25)],
    ]


@pytest.mark.parametrize("name", MATRIX_METHODS)
def test_further_dimensions_join_the_columns(name):
    cls, settings = optimizer_class(name), SMALL_MATRICES[name]
    kernels = ((6, 2, 3), (4, 2, 1, 2), (3, 3, 1))
    matrices = ((6, 6), (4, 4), (3, 3))
    assert_same_path(
        advance(start(cls, settings, shapes=kernels)),
        advance(start(cls, settings, shapes=matrices)),
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MATRIX_METHODS)
def test_refreshes_under_a_cap_agree_with_the_reference(name, dtype):
    settings = SMALL_MATRICES[name] | {"max_precondition_dim": 5}
    variants = {each: {"implementation": each} for each in IMPLEMENTATIONS}
    shapes = ((5, 5), (5, 5), (3, 8), (8, 2, 2), (7, 7), (4,), ())
    found = disagreement(
        SPECS[name], optimizer_class(name), settings, variants, dtype, shapes=shapes, steps=5
    )  # fmt: skip
    assert all(finding.agrees for finding in found.values()), found


@pytest.mark.parametrize("name", MATRIX_METHODS)
def test_a_side_above_the_cap_costs_no_square_state(name):
    shapes = ((40, 3), (3, 40), (40, 40), (40,), (0, 3), (3, 0))
    settings = SMALL_MATRICES[name] | {"max_precondition_dim": 5}
    optimizer = advance(start(optimizer_class(name), settings, shapes=shapes), range(3))
    for p in params_of(optimizer):
        assert all(x.numel() <= max(p.numel(), 9) for x in optimizer.state[p].values())


@pytest.mark.parametrize("name", MATRIX_METHODS)
def test_a_cap_raised_in_mid_run_does_not_wait_for_a_refresh(name):
    rarely = {
        "Shampoo": {"preconditioning_compute_steps": 99},
        "SOAP": {"precondition_frequency": 99},
        "GaLore": {"rank": 2},
    }[name]
    settings = rarely | {"max_precondition_dim": 0, "weight_decay": 0}
    optimizer = advance(start(optimizer_class(name), settings), range(2))
    optimizer.param_groups[0]["max_precondition_dim"] = 10
    p = params_of(advance(optimizer, range(2, 3)))[0]
    before = p.detach().clone()
    advance(optimizer, range(3, 4))
    assert (p != before).all()
