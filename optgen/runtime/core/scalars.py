"""Arithmetic on Python floats and on tensors alike.

Floats follow IEEE 754 here, as tensors do: an infinity or a NaN, never an exception.
The commonest functions test for Python's types first, as `isinstance(x, Tensor)` is slow.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Value = Any
"""A Python number or bool, or a tensor."""
FLOAT32_MAX = torch.finfo(torch.float32).max


def mapped_scalars(scalars: Any, change: Callable[[Value], Value]) -> Any:
    """A copy of a generated class of hoisted scalars, with `change` made to each."""
    result = copy.copy(scalars)
    vars(result).update({name: change(x) for name, x in vars(scalars).items()})
    return result


def within_float32(value: Value) -> Value:
    """torch raises on a Python number that overflows float32; a kernel takes infinity."""
    return (
        value * math.inf if type(value) is float and abs(value) > FLOAT32_MAX else value
    )


def widest_dtype(device: torch.device) -> torch.dtype:
    kind = device.type
    narrow = kind == "mps" or kind == "xpu" and not _xpu_has_float64(device)
    return torch.float32 if narrow else torch.float64


def _xpu_has_float64(device: torch.device) -> bool:
    return torch.xpu.is_available() and torch.xpu.get_device_properties(device).has_fp64


def number(value: Value) -> Value:
    """A hyperparameter for arithmetic. None gives NaN, in an arm that is not taken."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        value = value.reshape(()) if value.numel() == 1 else value
        return value.to(widest_dtype(value.device))
    return math.nan if value is None else float(value)


def item(values: Any, index: Value) -> Any:
    if type(index) is not int and isinstance(index, Tensor) and values:
        return _picked(values, index.trunc())
    try:
        return None if values is None else values[int(index)]
    except (IndexError, ValueError, OverflowError):  # The last two: NaN and infinity.
        return None


def _picked(values: Any, index: Tensor) -> Any:
    """An item by an index that stays on its device, as the step count may."""
    if isinstance(values[0], tuple | list):
        return tuple(_picked(column, index) for column in zip(*values, strict=True))
    found = math.nan
    for place, value in enumerate(values):
        is_here = (index == place) | (index == place - len(values))
        found = where(is_here, number(value), found)
    return found


def size(shape: tuple[int, ...], index: Value) -> float:
    """A dimension that the parameter lacks counts as 1."""
    return float(shape[int(index)]) if -len(shape) <= index < len(shape) else 1.0


def reduced_shape(shape: tuple[int, ...], dim: Value) -> tuple[int, ...]:
    places = (int(dim), int(dim) + len(shape))
    return tuple(1 if i in places else n for i, n in enumerate(shape)) or (1,)


def truth(value: Any) -> Value:
    if type(value) is bool:
        return value
    return value != 0 if isinstance(value, Tensor) else bool(value)


def possible(condition: Value) -> bool:
    """Whether work may be needed. A tensor is not read to find out."""
    return isinstance(condition, Tensor) or bool(condition)


def both(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor):
        return a & b if isinstance(b, Tensor) else b and a
    return a and b


def either(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor):
        return a | b if isinstance(b, Tensor) else b or a
    return a or b


def negate(a: Value) -> Value:
    return ~a if isinstance(a, Tensor) else not a


def where(test: Value, a: Value, b: Value, dtype: torch.dtype | None = None) -> Value:
    """`a if test else b`. Where neither is a tensor, the result has `dtype`."""
    if type(test) is bool or not isinstance(test, Tensor):
        return a if test else b
    if test.ndim == 0 and test.is_cpu and torch.is_grad_enabled():
        # Autograd would let a NaN through from the arm that is not taken.
        return a if test else b
    if isinstance(a, Tensor) and b is None or a is None and isinstance(b, Tensor):
        return b if a is None else a  # The glue leaves out an arm that cannot be taken.
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        if isinstance(a, bool) and isinstance(b, bool):
            return a if a == b else test if a else ~test
        if isinstance(a, tuple | list) or isinstance(b, tuple | list):
            pairs = zip(a or b, b or a, strict=True)
            return tuple(where(test, number(x), number(y)) for x, y in pairs)
        a, b = number(a), number(b)
        a = torch.full(
            (), a, dtype=dtype or widest_dtype(test.device), device=test.device
        )
    return torch.where(test, a, b)


def like(value: Value, dtype: torch.dtype) -> Value:
    """A float64 scalar in the dtype of the tensor that it meets."""
    return value.to(dtype) if isinstance(value, Tensor) else value


def _tensors(a: Value, b: Value) -> tuple[Tensor, Tensor]:
    if not isinstance(a, Tensor):
        a = _beside(b, a) if isinstance(b, Tensor) else _exact(a)
    return a, b if isinstance(b, Tensor) else _beside(a, b)


def _beside(tensor: Tensor, value: float) -> Tensor:
    wide = tensor.dtype is torch.float64
    return tensor.new_full((), value if wide else within_float32(value))


def _exact(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def _by_torch(name: str, a: Value, b: Value) -> Value:
    result = getattr(torch, name)(*_tensors(a, b))
    return result if isinstance(a, Tensor) or isinstance(b, Tensor) else result.item()


def divide(a: Value, b: Value) -> Value:
    try:
        return a / b
    except ZeroDivisionError:
        return a * math.copysign(math.inf, b)


def square(a: Value) -> Value:
    return a * a


def sqrt(a: Value) -> Value:
    if isinstance(a, Tensor):
        return a.sqrt()
    return math.sqrt(a) if a >= 0 else math.nan


def power(a: Value, b: Value) -> Value:
    floats = type(a) is type(b) is float
    if not floats and (isinstance(a, Tensor) or isinstance(b, Tensor)):
        return a**b
    try:
        return math.pow(a, b)
    except (ValueError, OverflowError):
        return _by_torch("pow", a, b)


def maximum(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.maximum(*_tensors(a, b))
    return a if a > b or math.isnan(a) else b


def minimum(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.minimum(*_tensors(a, b))
    return a if a < b or math.isnan(a) else b


def atan2(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.atan2(*_tensors(a, b))
    return math.atan2(a, b)


def remainder(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.remainder(*_tensors(a, b))
    return a % b if b else math.nan


def floor_divide(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.div(*_tensors(a, b), rounding_mode="floor")
    return a // b if b else divide(a, b)


def evaluate(name: str, a: Value) -> Value:
    """torch's function `name`, of a tensor or a float."""
    if isinstance(a, Tensor):
        return getattr(torch, name)(a)
    if name == "sign":
        return float((a > 0) - (a < 0))
    try:
        return float(getattr(math, name)(a))
    except (ValueError, OverflowError):
        return getattr(torch, name)(_exact(a)).item()
