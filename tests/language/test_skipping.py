"""`skip()`, and shared numbers for each group."""

import math

import pytest
import torch

from optgen import optim
from optgen.compiler import IMPLEMENTATIONS, PLAIN_IMPLEMENTATIONS, build_plain_class
from tests.language.support import OWN, assert_identical, contents, started, take_steps
from tests.support import params_of, random_tensors, set_gradients

WAYS = [{"implementation": name} for name in IMPLEMENTATIONS]
WAYS += [way | {"capturable": True} for way in WAYS]
NARROW = {"dtype": torch.bfloat16, "shapes": [(80, 64), (5,)], "state_dtype": "int8"}


def spoiled_step(optimizer, value=math.nan):
    set_gradients(optimizer, 50)
    params_of(optimizer)[-1].grad[0] = value
    optimizer.step()


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize(
    "memory",
    [{"shapes": [(3, 4), (0,), (5,)]}, NARROW | {"rounding": "kahan"}],
    ids=["plain", "narrow"],
)
def test_a_run_with_skipped_steps_is_the_run_without_them(way, memory):
    clean, spoiled = (started("SkipsAll", **way, **memory) for _ in range(2))
    spoiled_step(spoiled)
    assert not spoiled.state
    for step in range(3):
        take_steps(clean, [step])
        spoiled_step(take_steps(spoiled, [step]), [math.nan, math.inf, -math.inf][step])
    assert_identical(contents(spoiled), contents(clean))


@pytest.mark.parametrize("implementation", PLAIN_IMPLEMENTATIONS)
def test_so_it_is_in_plain_code(implementation):
    cls = build_plain_class(OWN["SkipsAll"])
    clean, spoiled = (
        cls(random_tensors([(3,), (4,)]), implementation=implementation)
        for _ in range(2)
    )
    spoiled_step(spoiled)
    assert not spoiled.state
    for step in range(2):
        take_steps(clean, [step])
        spoiled_step(take_steps(spoiled, [step]))
    assert_identical(contents(spoiled), contents(clean))


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_one_parameter_skips_with_the_equations_above_undone(way):
    skipping, missing = (
        take_steps(started("SkipsSpikes", limit=9, **way), range(2)) for _ in range(2)
    )
    spoiled_step(skipping)
    set_gradients(missing, 50)
    params_of(missing)[-1].grad = None
    missing.step()
    assert_identical(contents(skipping), contents(missing))
    assert [entry["step"] for entry in skipping.state.values()] == [3, 2]


def test_a_skip_for_all_is_refused_where_it_would_reach_only_some():
    with pytest.raises(ValueError, match="sum over the whole model"):
        optim.Combined(started("SkipsAll"), optim.SGD(random_tensors([(2,)])))
    optim.Combined(started("SkipsSpikes"), optim.SGD(random_tensors([(2,)])))
    with pytest.raises(ValueError, match="may skip"):
        started("SkipsSpikes").step_in_backward()


@pytest.mark.parametrize("way", [*WAYS, None], ids=str)
def test_each_group_has_its_own_number_from_its_own_start(way):
    cls = OWN["GroupNorm"].build() if way else build_plain_class(OWN["GroupNorm"])
    a, b, c = (torch.zeros(2, dtype=torch.float64) for _ in range(3))
    optimizer = cls([{"params": [a]}, {"params": [b], "lr": 2.0}], lr=1.0, **way or {})
    a.grad, b.grad = torch.ones_like(a), torch.full_like(b, 2)
    optimizer.step()
    optimizer.add_param_group({"params": [c], "lr": 5.0})
    b.grad = None
    optimizer.step()
    numbers = [(float(x["r"]), float(x["calls"])) for x in optimizer.param_groups]
    assert numbers == [(5, 2), (18, 2), (5, 2)]
