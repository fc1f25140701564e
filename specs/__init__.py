"""The catalogue: every spec and patch in this folder, by its name."""

import ast
import functools
import importlib
from pathlib import Path
from typing import Any

_HELPERS = {"newton_schulz": "orthogonalization"}


@functools.cache
def _homes() -> dict[str, str]:
    """Found in the text, as specs import each other through this package."""
    homes = {}
    for path in sorted(Path(__file__).parent.glob("[!._]*.py")):
        try:
            body = ast.parse(path.read_bytes()).body
        except (SyntaxError, ValueError):
            continue  # `optgen generate` reports it; it need not hide the others.
        for node in body:
            match node:
                case ast.FunctionDef(name=name, decorator_list=[_, *_]):
                    homes[name] = path.stem
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="patched"))):
                    homes[name] = path.stem
    return homes


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_homes())
    if not (home := _HELPERS.get(name) or _homes().get(name)):
        raise AttributeError(f"the catalogue has no {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return list(_homes())
