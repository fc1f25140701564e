"""APOLLO and Kron against peers that get our draws; SGLD against its distribution."""

import math
import sys
import types

import pytest
import torch

from optgen import State, mean, optimizer, rand, randn, shape
from optgen.specs.galore import sides
from tests.catalogue.cases import DECAY
from tests.catalogue.peers import (
    STEPS,
    advance,
    assert_close,
    assert_same_path,
    decompose_in_float64,
    paired_states,
    peer_class,
    start,
)
from tests.support import IMPLEMENTATIONS, make, optimizer_class, params_of

MATRICES = ((6, 5), (4, 9), (4, 4), (3, 7), (6, 5))
TENSORS = ((6, 5), (7,), (), (3, 4, 4), (2, 1, 3, 2, 2), (4, 4), (2, 9))
SECOND_GROUP = {"lr": 0.02, "weight_decay": 0.0}
LOW_RANK = {"rank": 3, "update_proj_gap": 4, "scale": 2.0, "scale_type": "channel"}


# A draw follows from the seed, the parameter's position, the call's place in its spec
# and the key. So these two specs get the numbers that APOLLO and Kron get.
# fmt: off
@optimizer
def ApolloDraws(p, g, t, P=State("P", shape=lambda p, rank: (sides(p)[0], rank)), *, lr=0.0, rank=1):
    P = randn((sides(p)[0], rank), key=t - 1)
    p = p - lr * g


@optimizer
def KronDraws(p, g, t, V=State("V"), u=State("u", shape="scalar"), *, lr=0.0):
    V = randn(shape(p))
    u = mean(rand(()))
    p = p - lr * g
# fmt: on


def draws(spec, shapes, **settings):
    """The states after each step, by parameter."""
    source = start(spec.build(), settings | {"implementation": "single"}, None, shapes)
    for step in range(STEPS):
        advance(source, [step])
        yield [
            {key: x.clone() for key, x in source.state[p].items()}
            for p in params_of(source)
        ]


def each_of_ours(name, settings, shapes):
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        yield advance(start(optimizer_class(name), chosen, SECOND_GROUP, shapes))


def apollo_peer(groups, **settings):
    """It takes the projection's settings only in its groups."""
    own = {key: settings.pop(key) for key in LOW_RANK if key in settings}
    own |= {"proj": "random", "proj_type": "std"} if own else {}
    return peer_class("APOLLO")([group | own for group in groups], **settings)


@pytest.mark.parametrize(
    "settings",
    [
        DECAY | {"correct_bias": False},
        LOW_RANK,
        LOW_RANK | DECAY | {"scale_front": True, "betas": (0.5, 0.8), "eps": 0.01},
        LOW_RANK | {"rank": 1, "scale_type": "tensor", "disable_nl": True},
    ],
    ids=str,
)
def test_apollo_matches_the_peer(settings, monkeypatch):
    theirs = start(apollo_peer, settings, SECOND_GROUP, MATRICES)
    drawn = draws(ApolloDraws, MATRICES, rank=settings.get("rank", 1))
    queue = (
        entry["P"].T if rows >= columns else entry["P"]
        for entries in list(drawn)
        for entry, (rows, columns) in zip(entries, MATRICES, strict=True)
    )
    monkeypatch.setattr(
        "apollo_torch.random_projector.stable_randn", lambda *_, **__: next(queue)
    )
    advance(theirs)
    for ours in each_of_ours("APOLLO", settings, MATRICES):
        assert_same_path(ours, theirs)
        pairs = zip(paired_states(ours, theirs), MATRICES, strict=True)
        for (mine, other), (rows, columns) in pairs:
            keys = {key.removeprefix("projected_"): key for key in mine}
            assert keys.keys() == other.keys() - {"seed", "projector"}
            for key, own in keys.items():
                turned = own != key and rows < columns
                assert_close(mine[own].T if turned else mine[own], other[key], key)


@pytest.mark.parametrize("rank", [2, 4])
def test_apollo_refuses_the_projected_states_of_the_peer(rank):
    settings, shapes = LOW_RANK | {"rank": rank}, ((6, 4), (4, 4), (5, 4))
    theirs = advance(start(apollo_peer, settings, shapes=shapes), range(2))
    ours = start(optimizer_class("APOLLO"), settings, shapes=shapes)
    with pytest.raises(ValueError, match="does not fit APOLLO"):
        ours.load_state_dict(theirs.state_dict())


def test_apollo_keeps_no_projector_and_joins_further_dimensions_to_the_columns():
    cls = optimizer_class("APOLLO")
    ours = advance(start(cls, LOW_RANK, shapes=((8, 2, 3), (2, 3, 1, 2), (7,))))
    assert_same_path(ours, advance(start(cls, LOW_RANK, shapes=((8, 6), (2, 6), (7,)))))
    sizes = [
        [
            tuple(x.shape)
            for x in ours.state[p].values()
            if torch.is_tensor(x) and x.ndim
        ]
        for p in params_of(ours)
    ]
    assert sizes == [[(8, 3)] * 2, [(6, 3)] * 2, [(7,)] * 2]


def kron_peer_on_our_draws(settings, monkeypatch):
    """It balances its factors on a draw below 0.01; we do so at every fit."""
    cls, entries = peer_class("Kron"), []
    decompose_in_float64(monkeypatch, cls.__module__)
    theirs = start(cls, settings, SECOND_GROUP, TENSORS)

    def numbers():
        for drawn in list(draws(KronDraws, TENSORS)):
            groups = [x for x in theirs.param_groups for _ in x["params"]]
            for entry, group in zip(drawn, groups, strict=True):
                entries.append(entry)
                yield 0.0
                if group["stochastic_weight_decay"] and group["weight_decay"]:
                    yield entry["u"].item()

    theirs.rng = types.SimpleNamespace(random=numbers().__next__)
    sys.modules[cls.__module__].torch.randn = lambda *_, **__: entries[-1]["V"]
    return advance(theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        DECAY | {"preconditioner_update_probability": 0.3, "memory_save_mode": "one_diag"},
        DECAY | {"decoupled_decay": True, "stochastic_weight_decay": True, "momentum": 0.5}
        | {"max_size_triangular": 5, "min_ndim_triangular": 1, "precond_lr": 0.3},
        {"memory_save_mode": "smart_one_diag", "momentum_into_precond_update": False},
        {"memory_save_mode": "all_diag", "precond_init_scale": 0.3},
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.one_in(2)
def test_kron_matches_the_peer(settings, monkeypatch):
    theirs = kron_peer_on_our_draws(settings, monkeypatch)
    for ours in each_of_ours("Kron", settings, TENSORS):
        assert_same_path(ours, theirs)
        for mine, other in paired_states(ours, theirs):
            factors = {f"Q_{dim}": x for dim, x in enumerate(other["Q"])}
            expected = factors | {k: other[k] for k in ("step", "momentum_buffer")}
            assert mine.keys() == expected.keys()
            for key, value in expected.items():
                assert_close(mine[key], value, key)


@pytest.mark.parametrize("first", [490, 520, 1300, 3000, 5000])
def test_kron_fits_as_often_as_the_schedule_of_the_peer_says(first):
    schedule = sys.modules[peer_class("Kron").__module__].precond_update_prob_schedule
    period, p = math.ceil(1 / schedule(first + 5)), torch.ones(3)
    p.grad, fits = torch.ones(3), []
    kron = make("Kron", [p], implementation="single")
    kron.step()
    kron.state[p]["step"] = first
    for step in range(2 * period):
        before = kron.state[p]["Q_0"].clone()
        kron.step()
        fits += [step] * (not torch.equal(before, kron.state[p]["Q_0"]))
    assert len(fits) == 2 and fits[1] - fits[0] == period


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.25, "weight_decay": 1.0}], ids=str
)
def test_sgld_samples_the_stationary_distribution_of_a_quadratic(
    settings, implementation
):
    """Each element is a chain on the loss `curvature * (x - 3)**2 / 2`."""
    chains, lr, curvature = 20_000, 0.1, 2.0
    p = torch.zeros(chains, dtype=torch.float64)
    sgld = make("SGLD", [p], lr=lr, implementation=implementation, **settings)
    for _ in range(40):
        p.grad = curvature * (p - 3)
        sgld.step()
    precision = curvature + settings.get("weight_decay", 0)
    # Steps of a finite size widen the posterior by this exact factor.
    variance = settings.get("temperature", 1) / precision / (1 - lr * precision / 2)
    standard = (p - 3 * curvature / precision) / math.sqrt(variance)
    bound = 4.5 / math.sqrt(chains)
    assert abs(standard.mean()) < bound
    assert abs(standard.square().mean() - 1) < bound * math.sqrt(2)
    assert abs(standard.pow(4).mean() - 3) < bound * math.sqrt(96)


def test_apollo_steps_past_a_matrix_without_rows():
    params = [torch.zeros(0, 3), torch.zeros(2, 3)]
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer_class("APOLLO")(params, rank=2, implementation="single").step()
    assert (params[1] < 0).all()
