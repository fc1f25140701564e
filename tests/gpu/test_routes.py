"""On a device: which code `routes()` names, and where scalar states are kept."""

import copy

import pytest
import torch

from benchmarks.launches import Meter
from tests.support import make, params_of


def on_meta(name, dtype=torch.float32, count=3, **keywords):
    params = [torch.empty(8, dtype=dtype, device="meta") for _ in range(count)]
    for p in params:
        p.grad = torch.empty_like(p)
    return make(name, params, **keywords)


@pytest.mark.parametrize(
    "name, dtype, keywords, way, reason",
    [
        ("AdamW", torch.bfloat16, {"rounding": "kahan"}, "foreach", ""),
        ("AdamW", torch.float32, {"capturable": True}, "stages", "is a tensor"),
        ("NAdam", torch.float32, {"capturable": True}, "stages", "is a tensor"),
        ("AdamW", torch.float32, {"implementation": "fused"}, "stages", "no memory"),
        ("Lamb", torch.float32, {}, "foreach", ""),
        ("Lamb", torch.float32, {"maximize": True}, "stages", "before a total"),
        ("Lamb", torch.bfloat16, {}, "stages", "before a total"),
        ("Lamb", torch.bfloat16, {"foreach": False}, "single", "before a total"),
    ],
)
def test_a_route_names_the_code_that_ran(name, dtype, keywords, way, reason):
    optimizer = on_meta(name, dtype, **keywords)
    with Meter() as meter:
        optimizer.step()
    (route,) = set(optimizer.routes().values())
    assert route.implementation == way and reason in route.reason
    # The stages' arithmetic has no `_foreach` function.
    assert ("_foreach_sqrt_" in meter.launches) == (way == "foreach")
    assert bool(route.reason) == (way != "foreach")
    assert f"route: {way}" in str(optimizer.summary())


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_a_route_follows_a_change_between_steps(name):
    p = torch.ones(4)
    p.grad = torch.ones(4)
    optimizer = make(name, [p], implementation="foreach")
    for capturable in (False, False, True, True, False):
        optimizer.param_groups[0]["capturable"] = capturable
        optimizer.step()
        way = optimizer.routes()[p].implementation
        assert way == ("stages" if capturable else "foreach")


def products(optimizer):
    return [optimizer.state[p]["mu_product"] for p in params_of(optimizer)]


def test_a_scalar_of_python_numbers_is_kept_on_the_host_with_torchs_value():
    ours, p = on_meta("NAdam"), torch.ones(8)
    p.grad = torch.ones(8)
    theirs = torch.optim.NAdam([p])
    for _ in range(3):
        ours.step()
        theirs.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    torch.testing.assert_close(products(ours), products(theirs) * 3)


def test_parameters_keep_scalars_of_their_own():
    optimizer = on_meta("NAdam")
    optimizer.step()
    products(optimizer)[1].mul_(0.5)
    optimizer.step()
    first, second, third = products(optimizer)
    assert first == 2 * second == third


@pytest.mark.parametrize("change", ["capturable", "lr"])
def test_it_goes_to_the_device_once_a_tensor_feeds_it(change):
    optimizer = on_meta("NAdam")
    optimizer.step()
    value = True if change == "capturable" else torch.empty((), device="meta")
    optimizer.param_groups[0][change] = value
    optimizer.step()
    assert all(x.is_meta for x in products(optimizer))


def test_a_scalar_of_the_gradient_is_kept_on_the_device():
    optimizer = on_meta("NovoGrad")
    optimizer.step()
    assert all(entry["exp_avg_sq"].is_meta for entry in optimizer.state.values())
