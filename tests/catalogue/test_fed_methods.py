"""The classes whose `step` takes a loss or a Hessian, and the estimate of the latter."""

import pytest
import torch

from optgen.optim import hessian_diagonal
from tests.catalogue.cases import DECAY
from tests.catalogue.peers import (
    advance,
    assert_close,
    assert_same_path,
    load,
    paired_states,
    peer_class,
    start,
)
from tests.support import IMPLEMENTATIONS, SPECS, WIDE, make, optimizer_class, params_of


def one_group(cls):
    return lambda groups, **settings: cls(
        [p for group in groups for p in group["params"]], **settings
    )


@pytest.mark.filterwarnings("ignore:More than one param group")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.3, "beta": 0.5, "lb": 20.0},
        DECAY | {"bias_correction": True, "lb": 5.0},
        DECAY | {"use_fstar": True, "lb": -5.0, "lr": 2.0, "beta": 0.3},
        {"use_fstar": True, "bias_correction": True, "lr": 0.1},
    ],
    ids=str,
)
def test_momo_matches_the_peer(settings):
    # The peer hands its estimate of the bound from each group to the next.
    grouped = one_group if "use_fstar" in settings else lambda cls: cls
    second = {"lr": 0.02, "weight_decay": 0.0}
    theirs = advance(start(grouped(peer_class("MoMo")), settings, second))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        ours = advance(start(grouped(optimizer_class("MoMo")), chosen, second))
        assert_same_path(ours, theirs, implementation)
        assert_close(ours.param_groups[0]["loss_avg"], theirs.loss_avg)
        assert_close(ours.param_groups[0]["fstar"], theirs.lb)
        for mine, other in paired_states(ours, theirs):
            assert mine.keys() - {"step"} == other.keys()
            for key in other:
                assert_close(mine[key], other[key], key)


def test_adahessian_averages_kernels_as_the_peer_does():
    settings, shapes = {"avg_conv_kernel": True}, (
        (3, 2, 2, 3),
        (4, 3, 2),
        (2, 1, 3, 3),
    )
    theirs = advance(start(peer_class("Adahessian"), settings, shapes=shapes))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        ours = advance(start(optimizer_class("Adahessian"), chosen, shapes=shapes))
        assert_same_path(ours, theirs, implementation)


@pytest.mark.parametrize(
    "name, key", [("SophiaH", "hessian"), ("Adahessian", "hessian"), ("MoMo", "loss")]
)
def test_a_first_step_without_its_input_is_refused(name, key):
    p = torch.ones(3)
    p.grad = torch.ones(3)
    optimizer = make(name, [p])
    with pytest.raises((ValueError, TypeError, RuntimeError), match=key):
        optimizer.step()
    assert not optimizer.state.get(p) and torch.equal(p, torch.ones(3))


def coupled_loss(a, b):
    return (a @ b).tanh().square().sum() + (a**4).sum() + b.exp().sum()


def pair():
    random = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=random, dtype=torch.float64).requires_grad_()
        for shape in ((2, 3), (3,))
    ]


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", ["SophiaH", "Adahessian"])
def test_with_the_same_draws_a_run_on_our_estimate_is_that_of_the_peer(name):
    torch.set_default_dtype(torch.float64)
    sophia = name == "SophiaH"
    peer = load(SPECS[name].conventions.follows)
    theirs = peer(
        pair(), **{"p": 9.0, "num_samples": 2} if sophia else {"n_samples": 2}
    )
    ours = make(name, pair(), **{"rho": 9.0} if sophia else {})
    seed, distribution = (0, "gaussian") if sophia else (theirs.seed, "rademacher")
    random = torch.Generator().manual_seed(seed)
    for step in range(12):
        theirs.zero_grad()
        coupled_loss(*params_of(theirs)).backward(create_graph=True)
        theirs.step()

        ours.zero_grad()
        loss, hessian = coupled_loss(*params_of(ours)), None
        if not sophia or step % 10 == 0:
            hessian = hessian_diagonal(
                loss, params_of(ours), num_samples=2, distribution=distribution, generator=random
            )  # fmt: skip
        loss.backward()
        ours.step(hessian=hessian)
    for p, q, origin in zip(params_of(ours), params_of(theirs), pair(), strict=True):
        assert_close(p - origin, q - origin)


@pytest.mark.parametrize("distribution", ["rademacher", "gaussian"])
def test_the_estimate_tends_to_the_diagonal(distribution):
    x, count = torch.zeros(3, requires_grad=True), 4000 if WIDE else 400
    matrix = torch.tensor([[4.0, 1, -1], [1, -3, 0.5], [-1, 0.5, 2]])
    found = hessian_diagonal(
        x @ matrix @ x / 2, [x], num_samples=count, distribution=distribution
    )
    own = matrix.diag().square()
    variance = matrix.square().sum(1) + (own if distribution == "gaussian" else -own)
    assert ((found[x] - matrix.diag()).abs() < 4 * (variance / count).sqrt()).all()


def test_the_estimate_takes_parameters_that_are_frozen_unused_or_linear():
    curved, linear, unused, factor = (
        torch.ones(2, requires_grad=True) for _ in range(4)
    )
    frozen, params = torch.ones(2), [curved, linear, unused, factor]
    loss = (
        curved**3 * frozen + linear + factor * torch.ones(2, requires_grad=True)
    ).sum()
    found = hessian_diagonal(loss, iter([*params, frozen]))
    assert [x.tolist() for x in found.values()] == [[6, 6], [0, 0], [0, 0], [0, 0]]
    assert not found[curved].requires_grad and all(p.grad is None for p in params)
    assert not hessian_diagonal(linear.sum(), [linear])[linear].any()


def test_the_estimate_refuses_sparse_gradients():
    table = torch.nn.Embedding(4, 2, sparse=True)
    with pytest.raises(TypeError, match="sparse"):
        hessian_diagonal(table(torch.tensor([1])).square().sum(), table.parameters())


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"distribution": "uniform"}, "distribution"),
        ({"num_samples": 0}, "num_samples"),
        ({"loss": torch.ones(())}, "no graph"),
        ({"loss": 1.0}, "no graph"),
        ({"params": torch.ones(2)}, "not one tensor"),
        ({"params": [{"params": []}]}, "not groups"),
        ({"params": iter([])}, "used up"),
        (
            {"params": [torch.ones(2, dtype=torch.cfloat, requires_grad=True)]},
            "complex",
        ),
    ],
)
def test_the_estimate_refuses_bad_arguments(changes, message):
    params = pair()
    with pytest.raises((TypeError, ValueError), match=message):
        hessian_diagonal(**{"loss": coupled_loss(*params), "params": params} | changes)
