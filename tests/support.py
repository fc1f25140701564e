"""What tests over the whole catalogue share. A new spec file joins them by itself."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from optgen.checking.admission import accepted_shapes
from optgen.checking.feeding import made_up_inputs
from optgen.compiler import IMPLEMENTATIONS, analyse, module_source
from optgen.output.loaded import run_source
from optgen.targets import catalogue
from tests.configurations import required_settings

__all__ = ["IMPLEMENTATIONS"]

ROOT = Path(__file__).parent.parent
WIDE = bool(os.environ.get("OPTGEN_WIDE"))
"""Set by `make test-all`: sweep everything, where `make test` takes a sample."""
SPECS = {spec.name: spec for file in catalogue() for spec in file.specs}
THINNED = """AdamP SGDP NAdamW SGDW AdafactorBigVision Signum RAdamScheduleFree SophiaH
Adahessian MoMo SGLD APOLLO Kron MuonAdamW NorMuon AdaMuon Scion KLSOAP
BlockedShampoo""".split()
"""Outside tests/catalogue, `make test` takes only a share of these classes' cases."""
needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="there is no CUDA GPU"
)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@functools.cache
def algorithm(name):
    return analyse(SPECS[name])


def optimizer_class(name):
    return SPECS[name].build()


def fresh_class(spec):
    """The class again, with none of its kernels built yet."""
    return run_source(module_source([spec], "fresh"), spec.name)


@functools.cache
def required(name):
    settings = required_settings(algorithm(name), optimizer_class(name))
    return {key: x for key, x in settings.items() if key != "seed"}


def shapes_for(name, shapes):
    """Those of `shapes` that the spec takes."""
    return accepted_shapes(optimizer_class(name), required(name), shapes)


def make(name, params, **keywords):
    """The optimizer, with its required arguments filled in, ready to step."""
    optimizer = optimizer_class(name)(params, **required(name) | keywords)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def random_tensors(shapes, seed=0, dtype=torch.float32, device="cpu"):
    random = torch.Generator().manual_seed(seed)
    drawn = (
        torch.randn(shape, generator=random, dtype=torch.float64) for shape in shapes
    )
    return [x.to(device, dtype) for x in drawn]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_gradients(optimizer, seed):
    """The same random gradients for the same seed, sparse where the optimizer needs that."""
    params = params_of(optimizer)
    sparse = getattr(getattr(optimizer, "rule", None), "sparse", None) == "only"
    sparse |= isinstance(optimizer, torch.optim.SparseAdam)
    grads = random_tensors([p.shape for p in params], 1000 + seed, torch.float64)
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad.to(p).to_sparse(min(p.ndim, 1)) if sparse else grad.to(p)


def inputs_for(optimizer):
    """Values for whatever its `step` takes besides the gradients."""
    name = type(optimizer).__name__
    if (
        not hasattr(optimizer, "rule")
        and name in SPECS
        and algorithm(name).program.inputs
    ):
        # Plain code has no rule to say what it takes.
        rule = optimizer_class(name).rule
        optimizer = SimpleNamespace(rule=rule, param_groups=optimizer.param_groups)
    return made_up_inputs(optimizer)


def fed_step(optimizer):
    return optimizer.step(**inputs_for(optimizer))


def take_steps(optimizer, steps):
    """`steps` is a range, so that a resumed run can go on with the same gradients."""
    for seed in steps:
        set_gradients(optimizer, seed)
        fed_step(optimizer)
