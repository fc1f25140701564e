"""Autocast is off inside a step on every kind of device, and on again after it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from optgen.compiler import plain_source
from optgen.output.loaded import run_source
from tests.support import SPECS, optimizer_class, random_tensors, take_steps


@pytest.mark.parametrize("kind", ["cpu", "cuda", "mps", "xpu"])
@pytest.mark.parametrize("plain", [False, True])
def test_no_product_of_a_step_sees_autocast(plain, kind):
    cls, seen = optimizer_class("Muon"), []
    if plain:
        cls = run_source(plain_source([SPECS["Muon"]], ["single"]), "Muon")

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__ or "matmul" in func.__name__:
                seen.append(torch.is_autocast_enabled(kind))
            return func(*args, **(kwargs or {}))

    stepped = cls(random_tensors([(4, 6)]), implementation="single")
    torch.set_autocast_enabled(kind, True)  # `torch.autocast` wants the hardware.
    try:
        with Watcher():
            take_steps(stepped, range(1))
        assert torch.is_autocast_enabled(kind)
    finally:
        torch.set_autocast_enabled(kind, False)
    assert set(seen) == {False}
