"""Other libraries' numbers and containers as Python's own."""

import numbers
import os
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

NAMED = (torch.dtype, torch.device, os.PathLike, Enum)
"""Values for which plain data has only a name."""


def plain(value: Any) -> Any:
    """`value` as JSON and `weights_only=True` take it. A tensor stays one, and so does an
    object that no data could stand for."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, NAMED):
        name = str(value)
        return name.removeprefix("torch.") if isinstance(value, torch.dtype) else name
    if value is None or isinstance(value, bool | bytes | Tensor):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence | set | frozenset):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if hasattr(value, "tolist") and not isinstance(value, complex | type):
        return plain(value.tolist())
    return value
