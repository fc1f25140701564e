"""Transposes, casts and decompositions, on one matrix or a stack of them. A vector counts as one row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.scalars import Value
from .narrow_products import is_slow_to_multiply
from .products import in_float32


def transpose(x: Tensor) -> Tensor:
    return (x if x.ndim > 1 else torch.atleast_2d(x)).mT


def cast(x: Tensor, dtype: str) -> Tensor:
    if dtype == "float32" and is_slow_to_multiply(x):
        return in_float32(x)
    return x.to(getattr(torch, dtype))


def leading(x: Tensor, count: Value) -> Tensor:
    return torch.atleast_1d(x)[..., : int(count)]


def argsort(x: Tensor) -> Tensor:
    positions = torch.argsort(x, dim=-1, stable=True)
    return positions.to(torch.promote_types(x.dtype, torch.float32))


def take(x: Tensor, order: Tensor) -> Tensor:
    x, order = torch.atleast_2d(x), torch.atleast_2d(order)
    return torch.take_along_dim(x, order.long(), dim=-1)


def _decompose(function: Callable[[Tensor], Any], x: Tensor) -> list[Tensor]:
    """Factors that are NaN where `x` is not finite: to raise would leave half a step."""
    x = torch.atleast_2d(x)
    finite = x.isfinite().all(dim=(-2, -1), keepdim=True)
    safe = torch.where(finite, x, 0).to(torch.promote_types(x.dtype, torch.float32))
    try:
        factors = function(safe)
    except torch.linalg.LinAlgError:
        factors = function(safe.double())
    rows = (f if f.ndim == x.ndim else f.unsqueeze(-2) for f in factors)
    return [torch.where(finite, factor.to(x.dtype), torch.nan) for factor in rows]


def eigh(x: Tensor) -> list[Tensor]:
    """Each vector's largest element is positive, as solvers differ in the sign they pick."""
    values, vectors = _decompose(torch.linalg.eigh, x)
    largest = vectors.take_along_dim(vectors.abs().argmax(-2, keepdim=True), dim=-2)
    return [values, vectors * largest.sign()]


def qr(x: Tensor) -> list[Tensor]:
    return _decompose(torch.linalg.qr, x)


def svd(x: Tensor) -> list[Tensor]:
    u, s, vh = _decompose(lambda m: torch.linalg.svd(m, full_matrices=False), x)
    return [u, s, vh.mT]
