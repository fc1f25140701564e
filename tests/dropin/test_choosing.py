"""Which implementation runs, what happens without a compiler, and `routes()`."""

import pytest
import torch

from optgen.optim._runtime.core import choosing
from optgen.optim._runtime.fused import implementation as fused
from tests.dropin.cases import assert_unchanged, fresh, snapshot
from tests.support import make, params_of, take_steps


def ran(optimizer):
    take_steps(optimizer, range(1))
    return {route.implementation for route in optimizer.routes().values()}


@pytest.mark.parametrize(
    "keywords, expected",
    [
        ({}, "native"),
        ({"foreach": False}, "single"),
        ({"foreach": True}, "foreach"),
        ({"fused": True}, "native"),
        ({"fused": False}, "native"),
        ({"fused": True, "foreach": False}, "native"),
    ],
    ids=str,
)
def test_torchs_spellings(keywords, expected):
    assert ran(fresh("Adam", None, **keywords)) == {expected}


@pytest.mark.parametrize(
    "implementation, keywords, error, message",
    [
        ("fast", {}, ValueError, "must be one of"),
        ("single", {"foreach": True}, ValueError, "contradicts"),
        ("foreach", {"fused": True}, ValueError, "contradicts"),
        (
            None,
            {"foreach": True, "fused": True},
            RuntimeError,
            "cannot be `True` together",
        ),
    ],
)
def test_contradictions_are_refused(implementation, keywords, error, message):
    with pytest.raises(error, match=message):
        fresh("Adam", implementation, **keywords)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(fused.Fused, "obstacle", lambda *_: "no-such-compiler")
    monkeypatch.setattr(choosing, "_reported_obstacles", set())


@pytest.mark.parametrize("implementation", ["native", "fused"])
def test_a_named_implementation_with_no_compiler_changes_nothing(
    implementation, no_compiler
):
    optimizer = fresh("AdamW", implementation)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="no-such-compiler"):
        take_steps(optimizer, range(1))
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("keywords", [{}, {"fused": True}], ids=str)
def test_the_default_and_torchs_fused_fall_back(keywords, no_compiler):
    with pytest.warns(UserWarning, match="no-such-compiler"):
        assert ran(fresh("AdamW", None, **keywords)) == {"foreach"}


def test_routes_tell_why_a_parameter_went_a_slower_way():
    plain, strided, idle = torch.ones(4), torch.ones(8)[::2], torch.ones(4)
    optimizer = make("AdamW", [idle, plain, strided], implementation="native")
    plain.grad, strided.grad = torch.ones(4), torch.ones(4)
    optimizer.step()
    routes = optimizer.routes()
    assert len(routes) == 2
    assert routes[plain] == ("native", "") and "strides" in routes[strided].reason


def test_routes_follow_parameters_that_have_moved():
    optimizer = make("AdamW", [torch.ones(4), torch.ones(8)[::2]])
    plain, strided = params_of(optimizer)
    take_steps(optimizer, range(2))
    optimizer.param_groups[0]["params"].reverse()
    take_steps(optimizer, range(1))
    assert not optimizer.routes()[plain].reason and optimizer.routes()[strided].reason
