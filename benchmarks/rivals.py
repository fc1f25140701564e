"""The peers' classes, and the table in which ratios are held to their targets."""

import functools
import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Stepper = Callable[[list[Tensor]], Callable[[], object]]
"""Makes, for some parameters, the call that is timed."""


def timm_module(name: str) -> ModuleType:
    """One of timm's optimizer modules, without the torchvision that `import timm` needs."""
    found = None if "timm" in sys.modules else importlib.util.find_spec("timm")
    if found is not None and found.origin is not None:
        root = Path(found.origin).parent
        for package, folder in (("timm", root), ("timm.optim", root / "optim")):
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(folder)]
    return importlib.import_module(f"timm.optim.{name}")


def loops(cls: Callable[..., Any]) -> list[Callable[..., Any]]:
    """A peer's single and foreach, or the one loop that it has."""
    if "foreach" not in inspect.signature(cls).parameters:
        return [cls]
    return [functools.partial(cls, foreach=foreach) for foreach in (False, True)]


def stepper(
    cls: Callable[..., Any], inputs: Sequence[str] = (), **settings: Any
) -> Stepper:
    """`inputs` are keywords of `step`, which get the same values for every class."""

    def start(params: list[Tensor]) -> Callable[[], object]:
        optimizer = cls(params, **settings)
        getattr(optimizer, "train", bool)()
        values = {
            key: torch.tensor(1.0) if key == "loss" else [*map(torch.ones_like, params)]
            for key in inputs
        }
        return functools.partial(optimizer.step, **values)

    return start


def adahessian(params: list[Tensor]) -> Any:
    """timm's, with a `step` that takes the Hessian's diagonal and estimates none."""
    optimizer = timm_module("adahessian").Adahessian(params)
    optimizer.zero_hessian = optimizer.set_hessian = lambda: None
    own_step = optimizer.step

    def step(hessian: list[Tensor]) -> None:
        for p, diagonal in zip(params, hessian, strict=True):
            vars(p)["hess"] = diagonal
        own_step()

    optimizer.step = step
    return optimizer


class NoisySGD:
    """SGLD as it is written by hand: torch's SGD, and then noise."""

    def __init__(self, params: list[Tensor], foreach: bool, lr: float = 1e-3) -> None:
        self._params, self._scale = params, math.sqrt(2 * lr)
        self._sgd = torch.optim.SGD(params, lr, foreach=foreach)

    @torch.no_grad()
    def step(self) -> None:
        self._sgd.step()
        for p in self._params:
            p.add_(torch.randn_like(p), alpha=self._scale)


def report(
    ours: str,
    peer: str,
    model: str,
    ours_seconds: float,
    peer_seconds: float,
    target: float | None,
) -> None:
    ratio = ours_seconds / peer_seconds
    verdict = (
        ""
        if target is None
        else f"target {target:.2f}" + " MISSED" * (round(ratio, 2) > target)
    )
    times = f"{ours_seconds * 1e3:9.3f} /{peer_seconds * 1e3:9.3f} ms"
    print(
        f"{ours:26} {peer:22} {model:9} {times} = {ratio:5.2f}  {verdict}", flush=True
    )
