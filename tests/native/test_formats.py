"""The C loops for 16-bit and 8-bit tensors give the bits that torch's operations give."""

import math
import shutil

import pytest
import torch

from optgen import State, optimizer
from tests.support import random_tensors

SETTINGS = [
    *(
        (dtype, {"rounding": rounding})
        for dtype in (torch.bfloat16, torch.float16)
        for rounding in ("nearest", "stochastic", "kahan", "master")
    ),
    (torch.float32, {"state_dtype": torch.int8}),
]
BUILDS = {
    "gcc": ("gcc", ""),
    "gcc without AVX": ("gcc", "-mno-avx"),
    "clang": ("clang", ""),
}


@optimizer
def Exact(p, g, t, m=State("m"), v=State("v")):
    """Each operation rounds once, so no implementation has a choice."""
    p = p + m
    m = g
    v = v + g * g


def gradient(size, step):
    (x,) = random_tensors([(size,)], step)
    x *= 2.0 ** (torch.arange(size) // 300 % 16 * 3 - 36)
    x[::7], x[3::50] = 0, -0.0
    x[:256] *= 2.0**-90
    x[-3:] = torch.tensor([math.nan, math.inf, 65520])
    return x


@pytest.mark.parametrize("dtype, keywords", SETTINGS, ids=str)
@pytest.mark.parametrize(
    "build",
    [pytest.param(x, marks=[] if x == "gcc" else pytest.mark.wide) for x in BUILDS],
)
def test_native_stores_what_single_stores(build, dtype, keywords, monkeypatch):
    compiler, flags = BUILDS[build]
    if (
        not shutil.which(compiler)
        or flags
        and "AVX" not in torch.backends.cpu.get_cpu_capability()
    ):
        pytest.skip(f"{build} is not to be had here")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("OPTGEN_CFLAGS", flags)
    results = []
    for implementation in ("native", "single"):
        params = [x * 1e-3 for x in random_tensors([(40_001,), (5,)], dtype=dtype)]
        each = Exact.build()(params, implementation=implementation, **keywords)
        for step in range(4):
            for p in params:
                p.grad = gradient(len(p), step).to(dtype)
            each.step()
        results.append([each.state[p] | {"p": p} for p in params])
        for entry in results[-1]:  # A NaN's lower bits are anyone's.
            entry.get("master_bits", torch.zeros(len(entry["p"])))[
                entry["p"].isnan()
            ] = 0
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
