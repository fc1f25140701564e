"""`make test-cross`: the C kernels for ARM Linux and for Windows store what this
machine's do. A missing compiler or emulator fails; nothing here is skipped."""

import subprocess

import pytest
import torch
from sympy import atan2, cos, erf, exp, floor, log, tanh

from optgen import State, amax, optimizer
from tests.devices.foreign import PLATFORMS, Machine
from tests.devices.support import snapshot
from tests.native.test_formats import SETTINGS, Exact, gradient
from tests.support import (
    SPECS,
    fed_step,
    make,
    random_tensors,
    shapes_for,
    take_steps,
)

SHAPES = [(1,), (7,), (33,), (0,), (5, 9), (1025,), (67, 65), (3, 4, 5), (257, 259)]
"""Tails of vectors, pairs, tiles and blocks; the last is three chunks, for three threads."""
FORMATS = [
    (torch.float64, {}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
    (torch.bfloat16, {"state_dtype": torch.int8, "rounding": "kahan"}),
    *SETTINGS,
]


@pytest.fixture(scope="module", params=PLATFORMS)
def machine(request, tmp_path_factory):
    machine = Machine(PLATFORMS[request.param], tmp_path_factory.mktemp(request.param))
    yield machine
    assert not machine.stop()


def assert_same_there(machine, run, **tolerances):
    """Bit for bit unless told otherwise, NaNs' payloads aside."""
    here, launches = snapshot(run()), machine.launches
    with machine.in_use():
        there = snapshot(run())
    assert machine.launches > launches
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(there, here, equal_nan=True, **tolerances or exact)


def stepped(name, dtype=torch.float32, **keywords):
    params = random_tensors(shapes_for(name, SHAPES), dtype=dtype)
    optimizer = make(name, params, implementation="native", **keywords)
    take_steps(optimizer, range(3))
    return optimizer


@pytest.mark.parametrize("name", SPECS)
def test_the_catalogue(machine, name):
    assert_same_there(machine, lambda: stepped(name))


@pytest.mark.parametrize("dtype, keywords", FORMATS, ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_every_storage(machine, name, dtype, keywords):
    threads = machine.threads_started
    assert_same_there(machine, lambda: stepped(name, dtype, **keywords))
    assert machine.threads_started > threads


@pytest.mark.parametrize("dtype, keywords", SETTINGS, ids=str)
def test_zeros_subnormals_infinities_and_nans(machine, dtype, keywords):
    def run():
        (p,) = random_tensors([(4803,)], dtype=dtype)
        optimizer = Exact.build()([p], implementation="native", **keywords)
        for step in range(3):
            p.grad = gradient(len(p), step).to(dtype)
            fed_step(optimizer)
        return optimizer

    assert_same_there(machine, run)


@optimizer
def Functions(p, g, t, m=State("m"), *, lr=0.1):
    """What each platform's own math library computes, and maxima."""
    m = exp(-g * g) + log(2 + tanh(g)) + erf(g) + cos(g) + atan2(g, 2) + g % 0.75
    p = p - lr * (m + floor(g) + (1 + g * g) ** lr) / (amax(g, dim=0) + amax(g) + 20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_math_library(machine, dtype):
    def run():
        params = random_tensors([(5, 9), (67, 65)], dtype=dtype)
        optimizer = Functions.build()(params, implementation="native")
        take_steps(optimizer, range(2))
        return optimizer

    # Each of the terms, which are below 2, may be off by a last place or two.
    allowed = 16 * torch.finfo(dtype).eps
    assert_same_there(machine, run, rtol=0, atol=allowed)


@pytest.mark.parametrize("machine", ["mingw"], indirect=True)
def test_a_windows_library_needs_only_the_system_and_no_aligned_stack(machine):
    """Python does not look on PATH for a library's own libraries."""
    with machine.in_use():
        stepped("AdamW", torch.float16, rounding="kahan")
    for path in machine.folder.glob("*.so"):
        command = ["x86_64-w64-mingw32-objdump", "-p", "-d", path]
        lines = subprocess.check_output(command, text=True).splitlines()
        needed = {line.split()[-1].lower() for line in lines if "DLL Name" in line}
        assert needed <= {"kernel32.dll", "msvcrt.dll"}
        wide = (line for line in lines if "%ymm" in line or "%zmm" in line)
        assert not [x for x in wide if ("vmovap" in x or "vmovdqa" in x) and "(%r" in x]
