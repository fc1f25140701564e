"""What each operation means, for the reference interpreter.

The tables are written out here, by the names that a spec uses, and owe nothing to the
compiler's. Hoisted values are Python objects, and all others are tensors.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optgen.checking.reference_matrices import MATRIX

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
FACTS: dict[str, Callable[[Tensor, torch.dtype], Any]] = {
    "shape": lambda p, _: Sizes(p.shape),
    "ndim": lambda p, _: p.ndim,
    "numel": lambda p, _: p.numel(),
    "machine_eps": lambda _, dtype: torch.finfo(dtype).eps,
    "option": lambda *_: False,
    "is_tensor": lambda *_: False,
}
_OPERATORS = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)
}
"""These never raise on floats, so they need no tensor."""
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "div": torch.div,
    "pow": torch.pow,
    "remainder": torch.remainder,
    "floor_divide": torch.floor_divide,
    "Abs": torch.abs,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "atan": torch.atan,
    "atan2": torch.atan2,
    "ceiling": torch.ceil,
    "cos": torch.cos,
    "erf": torch.erf,
    "exp": torch.exp,
    "floor": torch.floor,
    "log": torch.log,
    "sign": torch.sign,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "isfinite": torch.isfinite,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": lambda test: test ^ True,
}


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def number(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else value.double()
    return torch.scalar_tensor(_float(value), dtype=torch.float64)


def _has_tensor(values: list[Any]) -> bool:
    return isinstance(values[0], Tensor) or isinstance(values[-1], Tensor)


def _float(value: Any) -> Any:
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        return number(value)
    return math.nan if value is None else float(value)


def truth(value: Any) -> Any:
    """A bool where there is one answer, and else a tensor of them."""
    return value != 0 if isinstance(value, Tensor) and value.ndim else bool(value)


def fitted(value: Any, shape: torch.Size) -> Tensor:
    """`value` in float64, broadcast to `shape`."""
    tensor = number(value).double()
    if tensor.shape == shape:
        return tensor
    padding = (1,) * (tensor.ndim - len(shape))
    return tensor.expand((*padding, *shape)).reshape(shape)


def reduce(op: str, value: Any, dim: Any, ndim: int) -> Tensor:
    x = number(value)
    if op == "norm":
        root = reduce("sum", x.double() ** 2, dim, ndim).sqrt()
        return root if dim is None else root.to(x.dtype)
    if dim is None or not x.ndim:
        whole: Tensor = getattr(x.double(), op)()
        return whole
    if dim == "unit":
        dim = tuple(range(1, ndim)) or (0,)
    for axis in dim if isinstance(dim, tuple) else (dim,):
        from_end = axis - ndim if axis >= 0 else axis
        # A dimension that is lacking counts as one of size 1.
        if -x.ndim <= from_end < 0:
            x = getattr(x, op)(dim=from_end, keepdim=True)
    return x


class Sizes(tuple[int, ...]):
    """A parameter's shape, in which a dimension that is lacking counts as 1."""


def _item(whole: Any, index: int) -> Any:
    if whole is not None and -len(whole) <= index < len(whole):
        return whole[index]
    return 1 if isinstance(whole, Sizes) else None


def _nesting(value: Any) -> int:
    if not isinstance(value, tuple | list):
        return 0
    try:
        return torch.tensor(value).ndim if value else -1
    except (TypeError, ValueError, RuntimeError):
        return -1


def apply(op: str, args: list[Any]) -> Any:
    """Any operation but a reduction."""
    if op in _OPERATORS:
        is_same_test = op in ("eq", "ne") and not _has_tensor(args)
        return _OPERATORS[op](*(args if is_same_test else map(_float, args)))
    if op in _FUNCTIONS:
        result = _FUNCTIONS[op](*map(number, args))
        return result if _has_tensor(args) else result.item()
    if op in _LOGIC:
        return _LOGIC[op](*map(truth, args))
    if op == "is":
        left = args[0]
        is_test = isinstance(left, Tensor) and left.dtype is torch.bool
        return left == args[1] if is_test else left is args[1]
    if op == "where":
        return torch.where(truth(args[0]), number(args[1]), number(args[2]))
    if op == "tuple":
        return tuple(args)
    if op == "reduced_shape":
        sizes, dim = list(args[0]), int(args[1])
        if -len(sizes) <= dim < len(sizes):
            sizes[dim] = 1
        return tuple(sizes) or (1,)
    if op == "len":
        return len(args[0] or ())
    if op == "nesting":
        return _nesting(args[0])
    if op == "item":
        return _item(args[0], int(args[1]))
    return MATRIX[op](*(number(a) if isinstance(a, Tensor) else a for a in args))
