"""Input that is ordinary in practice, and on which a careless formula gives NaN."""

import functools
from inspect import signature

import pytest
import torch

from optgen.checking.hazards import hazards
from tests.catalogue.cases import MODERN, SWITCHES
from tests.catalogue.peers import advance, assert_same_path, load, peer_class, start
from tests.configurations import configurations
from tests.support import (
    SPECS,
    WIDE,
    algorithm,
    fed_step,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    take_steps,
)

SHAPES = ((6, 5), (7,), (), (3, 4, 2))
BUSIEST = {name: switches[-1] for name, switches in SWITCHES.items()} | {
    "Shampoo": {"momentum": 0.5, "preconditioning_compute_steps": 2},
    "SOAP": {"precondition_frequency": 2},
    "GaLore": {"rank": 2, "update_proj_gap": 2},
    "CautiousAdamW": {"amsgrad": True},
    "MoMo": {"use_fstar": True, "bias_correction": True, "weight_decay": 0.1},
    "APOLLO": {"rank": 2, "update_proj_gap": 2},
    "Kron": {"preconditioner_update_probability": 0.5, "memory_save_mode": "one_diag"},
    "SGLD": {"weight_decay": 0.1},
    "MuonAdamW": {"nesterov": True, "adamw_lr": 1e-3, "weight_decay": 0.1},
    "NorMuon": {"update_scale": "match_rms", "weight_decay": 0.1},
    "AdaMuon": {"weight_decouple": False, "weight_decay": 0.1},
    "Scion": {"constraint": True},
    "KLSOAP": {"precondition_1d": True},
    "BlockedShampoo": {
        "block_size": 4,
        "graft_type": 3,
        "start_preconditioning_step": 2,
        "preconditioning_compute_steps": 2,
    },
}


def fresh(name, dtype=torch.float32, **settings):
    params = random_tensors(SHAPES, dtype=dtype)
    return make(name, params, implementation="single", **settings)


def peer_fails_on_a_zero_gradient(name, settings):
    if name == "CautiousAdamW":
        peer = functools.partial(load("timm.optim.AdamWLegacy"), caution=True)
    else:
        peer = peer_class(name)
    p = torch.ones(6, 6, requires_grad=True)
    optimizer = peer(
        [p], **{k: v for k, v in settings.items() if k in signature(peer).parameters}
    )
    getattr(optimizer, "train", bool)()
    for _ in range(8):
        p.grad = torch.zeros_like(p)
        optimizer.step()
    return not p.isfinite().all()


@pytest.mark.parametrize("name", SPECS)
def test_ordinary_input_gives_nan_only_where_it_does_in_the_peer(name):
    cls = optimizer_class(name)
    every = configurations(algorithm(name), cls, 2)
    sample = every if WIDE else [every[0] | BUSIEST.get(name, {})]
    for settings in sample:
        for hazard in hazards(cls, [settings]):
            assert "a zero gradient" in hazard, hazard
            assert peer_fails_on_a_zero_gradient(name, settings), hazard


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("name", MODERN)
def test_an_idle_step_creates_every_state_and_moves_nothing(name, busy):
    """Distributed checkpoints take such a step to learn which states there are."""
    settings = BUSIEST[name] if busy else {}
    # A fixed decay does not go through lr.
    settings = (
        settings | {"fixed_decay": False} if "fixed_decay" in settings else settings
    )
    idle, stepped = fresh(name, **settings), fresh(name, **settings)
    take_steps(stepped, range(3))
    idle.param_groups[0]["lr"] = 0.0
    for p in params_of(idle):
        p.grad = torch.zeros_like(p)
    fed_step(idle)
    for p, q, origin in zip(
        params_of(idle), params_of(stepped), random_tensors(SHAPES), strict=True
    ):
        assert torch.equal(p, origin)
        assert idle.state[p].keys() == stepped.state[q].keys()
        assert all(torch.as_tensor(x).isfinite().all() for x in idle.state[p].values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODERN)
def test_16_bit_parameters_stay_finite_and_gradients_are_kept(name, dtype):
    optimizer = fresh(
        name, dtype, **{"rank": 2} if name in ("GaLore", "APOLLO") else {}
    )
    for step, size in enumerate([0, 1e-4, 0, 1, 1e-6, 30, 0, 1e-3]):
        grads = [size * x for x in random_tensors(SHAPES, step, dtype)]
        for p, grad in zip(params_of(optimizer), grads, strict=True):
            p.grad = grad.clone()
        fed_step(optimizer)
        for p, grad in zip(params_of(optimizer), grads, strict=True):
            assert p.isfinite().all(), (step, p.shape)
            assert torch.equal(p.grad, grad)


def test_a_group_frozen_by_lr_zero_neither_decays_nor_counts_in_prodigy():
    cls, settings = optimizer_class("Prodigy"), {"weight_decay": 0.1, "d0": 1e-3}
    frozen = advance(start(cls, settings, {"lr": 0.0}))

    def drop_second_group(params):
        params[-1].grad = params[-2].grad = None

    assert_same_path(
        frozen, advance(start(cls, settings), before_step=drop_second_group)
    )


def test_prodigy_without_momentum_is_the_limit_of_a_small_momentum():
    none, tiny = (
        advance(start(optimizer_class("Prodigy"), {"betas": (beta1, 0.9), "d0": 1e-3}))
        for beta1 in (0.0, 1e-14)
    )
    assert_same_path(none, tiny)
    assert "exp_avg" not in none.state[params_of(none)[0]]
