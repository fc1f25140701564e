"""The peers' classes, and the table in which ratios are held to their targets."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def timm_module(name: str) -> ModuleType:
    """One of timm's optimizer modules, without the torchvision that `import timm` needs."""
    found = None if "timm" in sys.modules else importlib.util.find_spec("timm")
    if found is not None and found.origin is not None:
        root = Path(found.origin).parent
        for package, folder in (("timm", root), ("timm.optim", root / "optim")):
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(folder)]
    return importlib.import_module(f"timm.optim.{name}")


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
