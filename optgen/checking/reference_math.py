"""What each operation means, for the reference interpreter."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FACTS: dict[str, Callable[[Tensor, torch.dtype], Any]] = {
    "shape": lambda p, _: tuple(p.shape),
    "ndim": lambda p, _: p.ndim,
    "numel": lambda p, _: p.numel(),
    "machine_eps": lambda _, dtype: torch.finfo(dtype).eps,
    "is_sparse": lambda *_: False,
    "option": lambda *_: False,
    "is_tensor": lambda *_: False,
}


def number(value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    return torch.as_tensor(math.nan if value is None else value, dtype=torch.float64)


def truth(value: Any) -> Tensor:
    return value != 0 if isinstance(value, Tensor) else torch.tensor(bool(value))


def fitted(value: Any, shape: torch.Size) -> Tensor:
    """`value` in float64, broadcast to `shape`."""
    tensor = number(value).double()
    while tensor.ndim > len(shape):
        (tensor,) = tensor
    return tensor.expand(shape)


def reduce(op: str, value: Any, dim: Any, ndim: int) -> Tensor:
    x = number(value)
    if op == "norm":
        return reduce("sum", x.double() ** 2, dim, ndim).sqrt()
    if dim is None or not x.ndim:
        whole: Tensor = getattr(x.double(), op)()
        return whole
    if dim == "unit":
        dim = tuple(range(1, ndim)) or (0,)
    for axis in dim if isinstance(dim, tuple) else (dim,):
        from_end = axis - ndim if axis >= 0 else axis
        if (
            -x.ndim <= from_end < 0
        ):  # A dimension that is lacking counts as one of size 1.
            x = getattr(x, op)(dim=from_end, keepdim=True)
    return x


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(1, -1) if x.ndim < 2 else x


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return _matrix(a).to(dtype) @ _matrix(b).to(dtype)


def _factors(name: str, x: Tensor) -> tuple[Tensor, ...]:
    x = _matrix(x).double()
    poison = 0 * x.sum()
    x = x.nan_to_num(0, 0, 0)
    if name == "svd":
        u, s, vh = torch.linalg.svd(x, full_matrices=False)
        return u + poison, s.unsqueeze(-2) + poison, vh.mT + poison
    first, second = getattr(torch.linalg, name)(x)
    if name == "eigh":
        flipped = second.amax(-2, keepdim=True) < -second.amin(-2, keepdim=True)
        second = torch.where(flipped, -second, second)
    return (first.unsqueeze(-2) if name == "eigh" else first) + poison, second + poison


MATRIX: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "transpose": lambda x: _matrix(x).mT,
    "reshape": lambda x, sizes: x.reshape([int(size) for size in sizes]),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "eye": lambda size: torch.eye(int(size), dtype=torch.float64),
    "leading": lambda x, count: torch.atleast_1d(x)[..., : int(count)],
    "argsort": lambda x: x.argsort(dim=-1, stable=True).double(),
    "take": lambda x, order: _matrix(x).take_along_dim(_matrix(order).long(), dim=-1),
    "eigh": lambda x: _factors("eigh", x),
    "qr": lambda x: _factors("qr", x),
    "svd": lambda x: _factors("svd", x),
}


def apply(op: str, args: list[Any]) -> Any:
    """Any operation but a reduction. Elementwise ones have the names of torch's."""
    if op == "tuple":
        return tuple(args)
    if op == "item":
        whole, index = args[0], int(args[1])
        return (
            None
            if whole is None
            else whole[index] if -len(whole) <= index < len(whole) else 1
        )
    if op in MATRIX:
        return MATRIX[op](*(number(a) if isinstance(a, Tensor) else a for a in args))
    if op in ("eq", "ne") and any(arg is None or isinstance(arg, str) for arg in args):
        return (type(args[0]) is type(args[1]) and args[0] == args[1]) == (op == "eq")
    if op.startswith("logical_"):
        return getattr(torch, op)(*map(truth, args))
    if op == "where":
        return torch.where(truth(args[0]), number(args[1]), number(args[2]))
    return getattr(torch, op)(*map(number, args))
