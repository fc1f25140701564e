"""The values from the runtime's branches for other devices, taken with CPU tensors."""

import pytest
import torch

from optgen.optim._runtime.fused import implementation as fused
from optgen.optim._runtime.stages import torch_kernels
from tests.agreement import disagreement
from tests.gpu.support import busy_settings, sampled
from tests.support import SPECS, algorithm, optimizer_class

SHAPES = [(4, 6)] * 4 + [(7,), (3, 2, 2), (5,), (), (9, 4), (2, 3)]


@pytest.fixture(autouse=True)
def _not_on_the_cpu(monkeypatch):
    never = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr(torch.Tensor, "is_cpu", never, raising=False)
    for module in (torch_kernels, fused):
        monkeypatch.setattr(module, "on_cpu", lambda device: False)


@pytest.mark.parametrize(
    "name", sampled("CautiousAdamW", "NAdam", "Adafactor", "Lars", "Prodigy")
)
def test_they_agree_with_the_reference(name):
    variants = {
        (implementation, capturable): {
            "implementation": implementation,
            "capturable": capturable,
        }
        for implementation in ("foreach", "fused")
        for capturable in {False, not algorithm(name).decomposes}
    }
    cls, settings = optimizer_class(name), busy_settings(name)
    found = disagreement(SPECS[name], cls, settings, variants, shapes=SHAPES, steps=3)
    assert {key: each for key, each in found.items() if not each.agrees} == {}
