"""Other libraries' values as Python's own, and back."""

import argparse
import copy
import dataclasses
import numbers
import os
import warnings
from collections.abc import KeysView, Mapping, Sequence, ValuesView
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def plain(value: Any) -> Any:
    """`value` as JSON and `weights_only=True` take it. A tensor stays one, and so does an
    object that no data could stand for."""
    if isinstance(value, Enum):
        return plain(value.value)
    if value is None or isinstance(value, bool | bytes | complex | Tensor):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Number) and hasattr(value, "as_integer_ratio"):
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence | set | frozenset | KeysView | ValuesView):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if name := _name(value):
        return name
    if (fields := _fields(value)) is not None:
        return plain(fields)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    warnings.warn(
        f"a parameter group holds a {type(value).__name__}, which is saved as it is, so "
        "torch.load needs weights_only=False; a dataclass or a dict is saved as plain data",
        stacklevel=2,
    )
    return value


def restored(saved: Any, live: Any) -> Any:
    """`saved`, in the types of `live` wherever `plain` put a name or a dict for them."""
    if isinstance(live, Enum):
        return next((x for x in type(live) if _same(plain(x), saved)), saved)
    if isinstance(saved, str):
        return live if _name(live) == saved else saved
    if type(saved) is dict and (fields := _fields(live)) is not None:
        record = copy.copy(live)
        for key, item in restored(saved, fields).items():
            object.__setattr__(record, key, item)  # It may be frozen.
        return record
    if type(saved) is dict and isinstance(live, Mapping):
        return {key: restored(item, live.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, list | tuple):
        items = [*map(restored, saved, live), *saved[len(live) :]]
        named = hasattr(live, "_fields") and len(saved) == len(live)
        return type(live)(*items) if named else type(saved)(items)
    return saved


def _same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and bool(first == second)


def _name(value: Any) -> str | None:
    """That of a value for which plain data has nothing else."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.device | os.PathLike):
        return str(value)
    if callable(value) and hasattr(value, "__qualname__"):  # A function or a class.
        return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
    return None


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of an object that is nothing but its fields."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    return vars(value) if is_namespace else None
