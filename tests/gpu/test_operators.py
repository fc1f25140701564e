"""Single and foreach ask only for what Apple's GPUs have, by torch's own table."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchgen

from benchmarks.launches import Meter
from optgen.optim._runtime.core.scalars import widest_dtype
from tests.gpu.support import (
    CONVERTING_SETTINGS,
    Extremes,
    busy_settings,
    replace_in_runtime,
    sampled,
)
from tests.support import algorithm, fed_step, make, optimizer_class, shapes_for

TABLE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
DECOMPOSITIONS = re.compile(r"_?linalg_(eigh|qr|svd|check_errors)")
SHAPES = [(64, 80)] * 3 + [(9, 4), (3, 2, 2), (7,), (5,), (5,), ()]


@functools.cache
def entries():
    """By an operator's name, the lines under it."""
    text = re.sub(r"#.*", "", TABLE.read_text(encoding="utf-8"))
    return {part.partition("(")[0]: part for part in text.split("\n- func: ")[1:]}


def mps_has(name):
    entry = entries()[name]
    _, dispatches, kernels = entry.partition("  dispatch:")
    if re.search(r"^    (.*, )?(MPS|Composite\w+)[,:]", kernels, re.MULTILINE):
        return True
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return mps_has(delegate[1])
    return not dispatches


def test_the_table_tells_what_is_missing():
    assert all(map(mps_has, ["add.Tensor", "_foreach_mul_.List", "reshape", "amax"]))
    assert not any(map(mps_has, ["cudnn_convolution", "mkldnn_linear"]))


class Asked(Meter):
    """Notes the operators that touch the device, and those that do so in float64."""

    def __init__(self):
        super().__init__()
        self.operators, self.in_float64 = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        leaves = torch.utils._pytree.tree_leaves((args, result))
        dtypes = {x.dtype for x in leaves if torch.is_tensor(x) and x.is_meta}
        name = func.name().removeprefix("aten::")
        self.operators.update([name] if dtypes else [])
        self.in_float64.update([name] if torch.float64 in dtypes else [])
        return result


def assert_fits_mps(monkeypatch, build, shapes, dtype):
    """Meta tensors stand for those of a device with no float64."""
    replace_in_runtime(
        monkeypatch,
        widest_dtype=lambda x: torch.float64 if x.type == "cpu" else torch.float32,
    )
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    for p in params:
        p.grad = torch.empty_like(p)
    with Asked() as asked:
        optimizer = build(params)
        fed_step(optimizer)
        fed_step(optimizer)
        if hasattr(optimizer, "eval"):
            optimizer.eval()
    others = [name for name in asked.operators if not DECOMPOSITIONS.match(name)]
    assert others and [name for name in others if not mps_has(name)] == []
    assert not asked.in_float64


@pytest.mark.parametrize("name", sampled("Adafactor", "Prodigy", "AdamWScheduleFree"))
@pytest.mark.parametrize("implementation", ["foreach", "single"])
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("setting", ["float32", *CONVERTING_SETTINGS])
@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.one_in(7)
def test_every_class_fits(monkeypatch, name, implementation, capturable, setting):
    if optimizer_class(name).rule.sparse == "only":
        pytest.skip("meta tensors have no sparse gradients")
    if capturable and algorithm(name).decomposes:
        pytest.skip("it refuses `capturable`")
    dtype, keywords = CONVERTING_SETTINGS.get(setting, (torch.float32, {}))
    keywords = busy_settings(name) | keywords | {"capturable": capturable}
    build = functools.partial(make, name, implementation=implementation, **keywords)
    assert_fits_mps(monkeypatch, build, shapes_for(name, SHAPES), dtype)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_users_reductions_fit(monkeypatch, capturable):
    build = functools.partial(Extremes.build(), capturable=capturable)
    assert_fits_mps(monkeypatch, build, [(4, 6)] * 3, torch.float32)


@pytest.mark.parametrize("has_fp64", [False, True])
def test_an_xpu_is_asked_whether_it_has_float64(monkeypatch, has_fp64):
    properties = SimpleNamespace(has_fp64=has_fp64)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    assert (widest_dtype(torch.device("xpu", 1)) is torch.float64) == has_fp64
    assert widest_dtype(torch.device("mps")) is torch.float32
