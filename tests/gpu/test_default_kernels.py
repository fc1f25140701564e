"""The check at first use lets sound kernels through, and spares a GPU that is too new."""

from types import SimpleNamespace

import pytest
import torch

from optgen import optimizer, randn, shape
from optgen.optim._runtime.core.job import Unbuildable
from optgen.optim._runtime.native_triton import first_use, kernels
from tests.support import random_tensors, take_steps


@optimizer
def Shaken(p, g, t, *, lr=0.1):
    p = p - lr * (g + randn(shape(p)))


def shaken(cls):
    params = random_tensors([(9,)], dtype=torch.bfloat16)
    stepped = cls(params, rounding="kahan")
    take_steps(stepped, range(1))
    return stepped.routes()[params[0]].implementation


@pytest.mark.filterwarnings("error:using the slower")
def test_a_kernel_that_draws_passes(triton_on_cpu):
    assert shaken(Shaken.build()) == "native"


@pytest.mark.wide
def test_one_that_draws_other_numbers_does_not(triton_on_cpu, monkeypatch):
    cls = Shaken.build()
    (native,) = (each for each in cls.rule.implementations if each.name == "native")
    wrong = native._triton.replace("LANE << 24", "LANE << 23")
    monkeypatch.setattr(native.checked, "_triton", wrong)
    with pytest.warns(UserWarning, match="failed its check"):
        assert shaken(cls) == "foreach"


@pytest.mark.parametrize(
    "capability, error, text",
    [
        ((8, 9), OSError, "compiled"),
        ((9, 0), OSError, "compiled"),
        ((12, 1), OSError, "compiled"),
        ((10, 7), Unbuildable, "sm_107"),
        ((13, 0), Unbuildable, "sm_130"),
    ],
)
def test_nothing_is_compiled_for_an_unknown_gpu(capability, error, text, monkeypatch):
    def load(program, device):
        raise OSError("compiled")

    device = torch.device("cuda", 1)
    monkeypatch.setattr(kernels, "load_program", load)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {device: capability}.get)
    job = SimpleNamespace(batch=SimpleNamespace(device=device))
    with pytest.raises(error, match=text):
        first_use.CheckedKernels("").build(job, [kernels.Build(None, (), "a kernel")])
