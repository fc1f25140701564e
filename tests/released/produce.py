"""Runs under a released optgen, and saves what its users may have made or relied on.

It is also imported under today's optgen, to take the same steps and the same inventory.
"""

import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

import torch

import optgen
import optgen.optim
import optgen.specs
from optgen.cli import main

LOW_MEMORY = {"rounding": "kahan", "state_dtype": torch.int8}
BUILT = ("AdamW", "Prodigy", "SOAP", "SGDScheduleFree")
"""Between them they use every part of the runtime that generated code imports."""


def start(cls, dtype=torch.float32, shape=(4, 4), **options):
    random = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=random).to(dtype) for _ in range(2)]
    optimizer = cls(params, lr=0.01, implementation="single", **options)
    getattr(optimizer, "train", bool)()
    return optimizer


def advance(optimizer, steps):
    """Returns the parameters after those steps."""
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        random = torch.Generator().manual_seed(1 + step)
        for p in params:
            grad = torch.randn(p.shape, generator=random).to(p.dtype)
            p.grad = grad.to_sparse() if optimizer.rule.sparse == "only" else grad
        optimizer.step()
    return params


def runs(names):
    """Each run's name, its class's name, and the arguments of `start`."""
    yield from ((name, name, {}) for name in names)
    yield "low memory", "AdamW", {
        "dtype": torch.bfloat16,
        "shape": (64, 64),
        **LOW_MEMORY,
    }


def inventory():
    """Each public name, with its arguments if it has any."""
    modules = [optgen, optgen.optim, optgen.specs]
    for package in modules[1:]:
        names = (each.name for each in pkgutil.iter_modules(package.__path__))
        public = (name for name in names if not name.startswith("_"))
        modules += [
            importlib.import_module(f"{package.__name__}.{name}") for name in public
        ]
    found = {}
    for module in modules:
        own = (
            n
            for n, x in vars(module).items()
            if getattr(x, "__module__", "") == module.__name__
        )
        for name in getattr(module, "__all__", own):
            value = getattr(module, name)
            members = {"": value}
            if isinstance(value, type) and not issubclass(value, Exception):
                members |= {
                    f".{n}": x
                    for n, x in inspect.getmembers(value, inspect.isfunction)
                    if n[0] != "_"
                }
            for suffix, member in members.items():
                has_arguments = inspect.isfunction(member) or hasattr(member, "rule")
                arguments = (
                    inspect.signature(member).parameters.values()
                    if has_arguments
                    else ()
                )
                found[f"{module.__name__}.{name}{suffix}"] = [
                    (each.name, each.kind.name, repr(each.default))
                    for each in arguments
                ]
    return found


def produce(out):
    for run, name, arguments in runs(optgen.optim.OPTIMIZERS):
        classes = {run: optgen.optim.OPTIMIZERS[name]}
        if run in BUILT:
            classes[f"built {run}"] = getattr(optgen.specs, name).build()
        for label, cls in classes.items():
            optimizer = start(cls, **arguments)
            params = advance(optimizer, range(2))
            torch.save((params, optimizer.state_dict()), out / f"{label}.checkpoint")
            torch.save(optimizer, out / f"{label}.pickle")
            torch.save(advance(optimizer, range(2, 4)), out / f"{label}.later")
    torch.save(inventory(), out / "inventory")
    assert main(["generate", "lion", "--out", str(out / "vendored")]) == 0


if __name__ == "__main__":
    assert optgen.__file__.startswith(sys.argv[1])
    produce(Path(sys.argv[2]))
