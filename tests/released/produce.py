"""Runs under a released optgen, and saves what its users may have made or relied on.

It is also imported under today's optgen, to take the same steps and the same inventory.
"""

import contextlib
import importlib
import inspect
import io
import pkgutil
import re
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import optgen
import optgen.optim
import optgen.specs
from optgen.cli import main

LOW_MEMORY = {"rounding": "kahan", "state_dtype": torch.int8}
BUILT = ("AdamW", "Prodigy", "SOAP", "SGDScheduleFree")
"""Between them they use every part of the runtime that generated code imports."""
BFLOAT16 = {"dtype": torch.bfloat16, "shape": (64, 64)}
IMPLEMENTATIONS = ("single", "foreach", "fused", "native")
SETTINGS = {
    **{name: {"implementation": name} for name in IMPLEMENTATIONS},
    "low memory": {**BFLOAT16, **LOW_MEMORY},
}
WIDE_SETTINGS = {
    "default": {"implementation": None},
    "foreach=True": {"implementation": None, "foreach": True},
    "foreach=False": {"implementation": None, "foreach": False},
    "fused=True": {"implementation": None, "fused": True},
    **{
        f"{name} {label}": {"implementation": name, **options}
        for name in IMPLEMENTATIONS
        for label, options in {
            "float32": {},
            "kahan": {**BFLOAT16, **LOW_MEMORY},
            "stochastic": {**BFLOAT16, "rounding": "stochastic"},
            "narrow states": {"state_dtype": torch.bfloat16},
        }.items()
    },
}
FOLDERS = {"vendored_package": [], "vendored_files": ["--single-file"]}
"""The flags with which each folder is generated."""
VENDORED = ("lion", "muon")
COMMANDS = ("generate", "verify", "explain", "list", "bench")


def start(cls, dtype=torch.float32, shape=(4, 4), **options):
    random = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=random).to(dtype) for _ in range(2)]
    optimizer = cls(params, lr=0.01, **{"implementation": "single"} | options)
    getattr(optimizer, "train", bool)()
    return optimizer


def advance(optimizer, steps):
    """Returns the parameters after those steps."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    sparse = type(optimizer).__name__ == "SparseAdam"
    for step in steps:
        random = torch.Generator().manual_seed(1 + step)
        for p in params:
            grad = torch.randn(p.shape, generator=random).to(p.dtype)
            p.grad = grad.to_sparse() if sparse else grad
        optimizer.step()
    return params


def runs(names):
    """Each run's name, its class's name, and the arguments of `start`."""
    yield from ((name, name, {}) for name in names)
    yield "low memory", "AdamW", SETTINGS["low memory"]


def distributed_runs():
    yield from runs(["Lamb"])
    # Its only state was int8, and is float32 today.
    yield "widened", "Muon", SETTINGS["low memory"]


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
                has_arguments = inspect.isfunction(member) or (
                    isinstance(member, type)
                    and issubclass(member, torch.optim.Optimizer)
                )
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


def flags(command):
    """Those that the command's help names."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        with contextlib.suppress(SystemExit):
            main([command, "--help"])
    return set(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.MULTILINE))


def generate(folder, name):
    """Writes or upgrades the package `name` of `FOLDERS`."""
    assert main(["generate", *VENDORED, "--out", str(folder), *FOLDERS[name]]) == 0


def store(optimizer, folder, label):
    """Saves it after two steps, and its parameters after two more."""
    folder.mkdir(exist_ok=True)
    params = advance(optimizer, range(2))
    torch.save((params, optimizer.state_dict()), folder / f"{label}.checkpoint")
    torch.save(optimizer, folder / f"{label}.pickle")
    torch.save(advance(optimizer, range(2, 4)), folder / f"{label}.later")


def as_model(optimizer):
    """A module of its parameters, which stand in the optimizer from then on."""
    group = optimizer.param_groups[0]
    model = torch.nn.ParameterList(group["params"])
    group["params"] = list(model)
    return model


def store_distributed(folder, label, name, arguments):
    """The run of `store`, as `torch.distributed.checkpoint` saves it."""
    optimizer = start(optgen.optim.OPTIMIZERS[name], **arguments)
    model = as_model(optimizer)
    advance(optimizer, range(2))
    weights, states = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": states}
    dcp.save(saved, checkpoint_id=folder / label, no_dist=True)
    torch.save(optimizer.state_dict(), folder / label / "whole.pt")


def vendor(out, name):
    """Generates and imports a package, and stores its Lion."""
    generate(out / name, name)
    sys.path.insert(0, str(out))
    package = importlib.import_module(name)
    store(start(package.Lion), out, name)
    return package


def produce(out):
    optim, specs = optgen.optim, optgen.specs
    for label, name, arguments in runs(optim.OPTIMIZERS):
        store(start(optim.OPTIMIZERS[name], **arguments), out / "catalogue", label)
    for run in distributed_runs():
        store_distributed(out / "distributed", *run)
    for name in BUILT:
        store(start(getattr(specs, name).build()), out / "built", name)
    for label, arguments in SETTINGS.items():
        store(start(specs.AdamW.build(), **arguments), out / "built", label)
    for label, classes in {
        "catalogue": (optim.SOAP, optim.AdamW),
        "built": (specs.SOAP.build(), specs.AdamW.build()),
    }.items():
        store(optim.Combined(*map(start, classes)), out / "combined", label)
    store(start(documented().build()), out, "documented")

    package = vendor(out, "vendored_package")
    both = package.Combined(start(package.Muon), start(package.Lion))
    store(both, out, "vendored_combined")
    torch.save(inventory(), out / "inventory")
    torch.save({name: flags(name) for name in COMMANDS}, out / "flags")


def documented():
    @optgen.optimizer
    def Documented(p, g, t, *, lr=0.1):
        """Text that looks like code:
from optgen.runtime.rule import Rule
        """  # fmt: skip
        p = p - lr * g

    return Documented


def produce_wide(out):
    for name in BUILT:
        for label, arguments in WIDE_SETTINGS.items():
            optimizer = start(getattr(optgen.specs, name).build(), **arguments)
            store(optimizer, out, f"{name} {label}")
    vendor(out, "vendored_files")


if __name__ == "__main__":
    assert optgen.__file__.startswith(sys.argv[1])
    # As in the tests, fused runs its graphs uncompiled.
    with torch.compiler.set_stance("force_eager"):
        globals()[sys.argv[3]](Path(sys.argv[2]))
