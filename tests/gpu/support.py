import sys

import pytest
import torch

from optgen import amax, amin, mean, optimizer, sum
from tests.configurations import configurations
from tests.support import SPECS, algorithm, optimizer_class, params_of

BETAS_DECIDE_A_STATE = ("Prodigy",)
"""These must read their betas on the host, to know which states exist."""
MEMORY_SETTINGS = {
    "kahan": (torch.bfloat16, {"rounding": "kahan"}),
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "master": (torch.bfloat16, {"rounding": "master"}),
    "float16-int8": (torch.float16, {"rounding": "kahan", "state_dtype": torch.int8}),
}
"""The parameters' dtype, and the keywords."""
SETTINGS = {"float32": (torch.float32, {})} | MEMORY_SETTINGS
CONVERTING_SETTINGS = {
    "bfloat16": (torch.bfloat16, {}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "kahan": (torch.float16, {"rounding": "kahan"}),
    "master": (torch.bfloat16, {"rounding": "master"}),
    "int8": (torch.float32, {"state_dtype": torch.int8}),
}
"""Those under which eager code copies its operands."""


@optimizer
def Extremes(p, g, t, *, lr=0.1):
    """Reductions that the catalogue has few of."""
    p = p - lr * (amax(g - 9) * amin(p) + amax(g, dim=0) + mean(g, dim=1))


@optimizer
def Waits(p, g, t, *, lr=0.1, holds="nothing"):
    """Has a value of the parameter's size alive at a total, in each of several ways."""
    kept = g
    if holds == "a result":
        kept = g * p
    elif holds == "an old value":
        kept = p
        p = 0.99 * p
    p = p - lr * kept / sum(g**2, over="optimizer")


def sampled(*names):
    """Every spec under `make test-all`, and these under `make test`."""
    return [
        pytest.param(n, marks=[] if n in names else pytest.mark.wide) for n in SPECS
    ]


def replace_in_runtime(monkeypatch, **values):
    """In every module of the runtime that has one of these names."""
    for title, module in list(sys.modules.items()):
        if title.startswith("optgen.optim._runtime."):
            for name in values.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, values[name])


def busy_settings(name):
    """Settings that turn many of the spec's switches."""
    return configurations(algorithm(name), optimizer_class(name), 1)[-1]


def tensors_of(stepped):
    """Copies of the parameters and their states, on the CPU."""
    return [
        {
            key: torch.as_tensor(x).detach().cpu().clone()
            for key, x in [("p", p), *stepped.state[p].items()]
        }
        for p in params_of(stepped)
    ]


def assert_same(ours, theirs, **tolerances):
    torch.testing.assert_close(
        tensors_of(ours), tensors_of(theirs), equal_nan=True, **tolerances
    )
