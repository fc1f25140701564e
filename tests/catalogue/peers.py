"""Loads the peers, and steps one of them and one of ours through the same run."""

import functools
import importlib
import importlib.util
import inspect
import sys
import types

import torch

from tests.support import SPECS, params_of, random_tensors

SHAPES = ((6, 5), (7,), (3, 4, 2), (2, 9), (4,))
STEPS = 12
TOLERANCE = 1e-9
_TIMM_MODULES = {"AdamWLegacy": "adamw", "AdafactorBigVision": "adafactor_bv"}


def _skip_init_files(top, *inner):
    root = importlib.util.find_spec(top).submodule_search_locations[0]
    for package, folder in {
        top: root,
        **{f"{top}.{x}": f"{root}/{x}" for x in inner},
    }.items():
        if package not in sys.modules:
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [folder]
            sys.modules[package] = importlib.util.module_from_spec(spec)


def timm_module(name):
    """Skips timm's `__init__` files, which need torchvision."""
    _skip_init_files("timm", "optim", "utils")
    # Its Kron changes these for the whole process.
    with (
        torch._dynamo.config.patch(recompile_limit=8),
        torch.backends.opt_einsum.flags(strategy="auto"),
    ):
        return importlib.import_module(f"timm.{name}")


def load(dotted):
    home, _, name = dotted.rpartition(".")
    if home == "timm.optim":
        module = timm_module(f"optim.{_TIMM_MODULES.get(name, name.lower())}")
    elif home == "apollo_torch":  # Its `__init__` needs bitsandbytes.
        _skip_init_files(home)
        module, name = importlib.import_module(f"{home}.apollo"), "AdamW"
    else:
        module = importlib.import_module(home)
    return getattr(module, name)


def _fed(adahessian):
    class Fed(adahessian):
        def set_hessian(self):
            for p, h in zip(params_of(self), self.given, strict=True):
                p.hess = h.clone()
                self.state[p]["hessian step"] += 1

        def step(self, hessian):
            self.given = hessian
            super().step()

    return Fed


def _with_rho(sophia):
    @functools.wraps(sophia, updated=())
    def make(params, **settings):
        renamed = {"p" if key == "rho" else key: x for key, x in settings.items()}
        return sophia(params, **renamed)

    return make


def peer_class(name):
    cls = load(SPECS[name].conventions.follows)
    if name == "Adahessian":
        return _fed(cls)
    if name == "SophiaH":
        return _with_rho(cls)
    if name == "AdafactorBigVision":
        return functools.partial(cls, momentum_dtype=torch.float64)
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


def _inputs(optimizer, step):
    """The bowl's loss, or a made-up Hessian of either sign, where `step` takes one."""
    params, takes = params_of(optimizer), inspect.signature(optimizer.step).parameters
    if "loss" in takes:
        return {"loss": sum(p.grad.square().sum() for p in params) / 2}
    # Sophia goes without on some steps.
    if "hessian" not in takes or (
        type(optimizer).__name__ == "SophiaH" and step % 5 % 2
    ):
        return {}
    drawn = random_tensors([p.shape for p in params], 200 + step, torch.float64)
    return {"hessian": [50 * (x + 1) for x in drawn]}


def advance(optimizer, steps=range(STEPS), scheduled=True, before_step=None):
    """Descends a noisy bowl, so that the gradients depend on the steps so far."""
    params = params_of(optimizer)
    for step in steps:
        noise = random_tensors([p.shape for p in params], 100 + step, torch.float64)
        for p, jolt in zip(params, noise, strict=True):
            p.grad = p.detach() + jolt
        if before_step:
            before_step(params)
        optimizer.step(**_inputs(optimizer, step))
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
