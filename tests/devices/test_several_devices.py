"""Parameters on several devices."""

from unittest import mock

import pytest
import torch

from optgen.optim._runtime.core import uploads
from optgen.optim._runtime.core.batch import GroupRequest
from optgen.optim._runtime.extras import dry_run, watching
from tests.devices.fakes import assert_steps_at_home, fake_devices
from tests.devices.recorded_graph import tensors_in
from tests.devices.support import capturable_specs, sample, snapshot
from tests.gpu.support import BETAS_DECIDE_A_STATE
from tests.support import (
    inputs_for,
    make,
    params_of,
    random_tensors,
    shapes_for,
    take_steps,
)

SHAPES = [(4, 6), (4, 6), (4, 6), (5,)]
MIXES = ["cuda:0 cuda:1", "cpu cuda:0", "cuda:0 cpu", "cpu mps", "mps cpu"]


@pytest.fixture
def fake():
    with fake_devices():
        yield


def spread(name, shapes, devices, dtype=torch.float32, **keywords):
    """One group, whose parameters take turns on the devices."""
    params = [
        torch.ones(shape, device=device, dtype=dtype)
        for shape in shapes
        for device in devices.split()
    ]
    for p in params:
        p.grad = torch.ones_like(p)
    return make(name, params, **{"implementation": "foreach"} | keywords)


@pytest.fixture
def shapes(name):
    """Found before tensors turn fake."""
    return shapes_for(name, SHAPES)


@pytest.mark.parametrize("devices", sample(MIXES, "cuda:0 cuda:1", "mps cpu"))
@pytest.mark.parametrize("implementation", sample(["foreach", "single"], "foreach"))
@pytest.mark.parametrize("name", sample(capturable_specs(), "Prodigy"))
def test_one_group_on_two_devices(name, shapes, fake, implementation, devices):
    stepped = spread(name, shapes, devices, implementation=implementation)
    assert_steps_at_home(stepped)
    # These would read the values, and there are none.
    with (
        mock.patch.object(watching, "nonfinite_in", return_value=0),
        mock.patch.object(watching, "holds_anywhere", lambda x: x is not False),
        mock.patch.object(dry_run, "nonfinite_in", return_value=0),
    ):
        found = stepped.inspect(last := params_of(stepped)[-1], **inputs_for(stepped))
    assert {x.device for x in tensors_in(found.equations) if x.ndim} == {last.device}


@pytest.mark.parametrize("home", sample(["cuda:0", "cuda:1", "cpu"], "cuda:0"))
@pytest.mark.parametrize("name", sample(capturable_specs(), "Prodigy"))
def test_each_device_gets_the_tensors_among_the_settings(name, shapes, fake, home):
    stepped = spread(name, shapes, "cuda:0 cuda:1", capturable=True)
    group = stepped.param_groups[0]
    group["lr"] = torch.full((1,), 0.01, device=home)
    if "betas" in group and name not in BETAS_DECIDE_A_STATE:
        group["betas"] = tuple(torch.full((), x, device=home) for x in group["betas"])
    stepped.grad_scale = torch.ones(1, device=home)
    assert_steps_at_home(stepped)
    stepped.found_inf = torch.zeros(1, device=home)
    assert_steps_at_home(stepped)
    if hasattr(stepped, "eval"):
        stepped.eval()


@pytest.mark.parametrize("devices", ["cuda:0 cuda:1", "cuda:1 cpu"])
def test_so_it_does_without_capturable(fake, devices):
    stepped = spread("AdamW", SHAPES, devices)
    stepped.param_groups[0]["lr"] = torch.full((), 0.01, device="cuda:0")
    assert_steps_at_home(stepped)


def test_groups_on_two_devices_share_their_numbers(fake):
    stepped = spread("Prodigy", SHAPES, "cuda:0", capturable=True)
    stepped.add_param_group({"params": params_of(spread("SGD", SHAPES, "cuda:1"))})
    assert_steps_at_home(stepped)
    first, second = stepped.param_groups
    kept = first["d"]
    for p in first["params"]:
        p.grad = None
    stepped.step()
    assert first["d"] is second["d"] is kept


@pytest.mark.parametrize("device", sample(["mps", "xpu", "cuda"], "mps"))
def test_uploads_for_rounding_are_safe(fake, device):
    assert_steps_at_home(
        spread("Lion", SHAPES, device, torch.bfloat16, rounding="stochastic")
    )


def test_float64_is_narrowed_before_it_goes_to_mps(fake):
    number = torch.ones((), dtype=torch.float64)
    assert uploads.moved(number, torch.device("mps:0")).dtype is torch.float32
    assert uploads.moved(number, torch.device("cuda:0")).dtype is torch.float64


def test_a_cpu_tensor_among_the_settings_cannot_be_captured(fake, monkeypatch):
    stepped = spread("AdamW", SHAPES, "cuda:0", capturable=True)
    stepped.param_groups[0]["lr"] = torch.full((), 0.01)
    stepped.step()
    monkeypatch.setattr(uploads, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="put it on cuda:0"):
        stepped.step()


@pytest.mark.parametrize("name", sample(["Prodigy", "Lamb", "AdamW"], "Prodigy"))
def test_a_group_that_is_split_gives_the_values_of_a_whole_one(name, monkeypatch):
    def in_two(request):
        if len({position % 2 for position in request.positions}) < 2:
            return [request]
        return [request.subset(range(i, len(SHAPES), 2)) for i in range(2)]

    results = []
    for _ in range(2):
        stepped = make(name, random_tensors(SHAPES, dtype=torch.float64), foreach=True)
        take_steps(stepped, range(4))
        results.append(snapshot(stepped))
        monkeypatch.setattr(GroupRequest, "by_device", in_two)
    assert sorted(stepped.engine.plans) == [0, 1]
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-15)


def test_a_shared_number_does_not_write_into_the_tensor_that_it_starts_from():
    d0 = torch.tensor(1e-6, dtype=torch.float64)
    stepped = make("Prodigy", random_tensors(SHAPES), d0=d0, capturable=True)
    take_steps(stepped, [0] * 4)
    assert d0 == 1e-6 < stepped.param_groups[0]["d"]
