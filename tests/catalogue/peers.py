"""Loads the peers, and steps one of them and one of ours through the same run."""

import functools
import importlib
import importlib.util
import sys
import types

import torch

from tests.support import SPECS, params_of, random_tensors

SHAPES = ((6, 5), (7,), (3, 4, 2), (2, 9), (4,))
STEPS = 12
TOLERANCE = 1e-9
_TIMM_MODULES = {"AdamWLegacy": "adamw"}


def timm_module(name):
    """Skips timm's `__init__` files, which need torchvision."""
    root = importlib.util.find_spec("timm").submodule_search_locations[0]
    for package in ("timm", "timm.optim", "timm.utils"):
        if package not in sys.modules:
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [root + package[4:].replace(".", "/")]
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"timm.{name}")


def load(dotted):
    home, _, name = dotted.rpartition(".")
    if home == "timm.optim":
        module = timm_module(f"optim.{_TIMM_MODULES.get(name, name.lower())}")
    else:
        module = importlib.import_module(home)
    return getattr(module, name)


def peer_class(name):
    cls = load(SPECS[name].conventions.follows)
    # Where Triton is installed, optimi would choose it even for CPU tensors.
    return functools.partial(cls, triton=False) if name == "StableAdamW" else cls


def decompose_in_float64(monkeypatch, module):
    """Stops a peer's module from narrowing its matrices to float32."""
    widened = types.SimpleNamespace(
        **vars(torch) | {"float": torch.float64, "float32": torch.float64}
    )
    monkeypatch.setattr(sys.modules[module], "torch", widened)


def start(cls, settings, second_group=None, shapes=SHAPES):
    """An optimizer over two groups of float64 parameters, ready to step."""
    torch.set_default_dtype(torch.float64)
    params = [x.requires_grad_() for x in random_tensors(shapes, dtype=torch.float64)]
    groups = [{"params": params[:-2]}, {"params": params[-2:], **(second_group or {})}]
    optimizer = cls(groups, **settings)
    getattr(optimizer, "train", bool)()
    return optimizer


def advance(optimizer, steps=range(STEPS), scheduled=True, before_step=None):
    """Descends a noisy bowl, so that the gradients depend on the steps so far."""
    params = params_of(optimizer)
    for step in steps:
        noise = random_tensors([p.shape for p in params], 100 + step, torch.float64)
        for p, jolt in zip(params, noise, strict=True):
            p.grad = p.detach() + jolt
        if before_step:
            before_step(params)
        optimizer.step()
        for group in optimizer.param_groups if scheduled else ():
            group["lr"] *= 1.3 if step < 3 else 0.9
    return optimizer


def assert_close(ours, theirs, what=""):
    """To `TOLERANCE`, relative to the largest of their values."""
    ours, theirs = (
        torch.as_tensor(x, dtype=torch.float64).detach().flatten()
        for x in (ours, theirs)
    )
    assert ours.shape == theirs.shape, what
    assert (ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max(), what


def assert_same_path(ours, theirs, what=""):
    """Compares how far each parameter has moved, which is stricter than where it is."""
    params = params_of(theirs)
    origins = random_tensors([p.shape for p in params], dtype=torch.float64)
    assert any(not torch.equal(p, x) for p, x in zip(params, origins, strict=True))
    for index, (p, q, origin) in enumerate(
        zip(params_of(ours), params, origins, strict=True)
    ):
        assert_close(
            p.reshape(q.shape) - origin, q - origin, f"{what} parameter {index}"
        )


def paired_states(ours, theirs):
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        yield ours.state[p], theirs.state[q]
