"""Matrix operations, on one matrix or a stack of them. A vector counts as one row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.scalars import Value, like


def _common(*tensors: Tensor) -> list[Tensor]:
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [torch.atleast_2d(tensor).to(dtype) for tensor in tensors]


def _one_by_one(a: Tensor, b: Tensor) -> bool:
    """On the CPU, a batched product copies transposed operands, which only pays for small ones."""
    large = a.shape[-2] * a.shape[-1] * b.shape[-1] >= 256**3
    return large and a.is_cpu and a.ndim > 2 and a.shape[:-2] == b.shape[:-2]


def _matrices(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.flatten(0, -3).unbind()


def _restacked(matrices: list[Tensor], operand: Tensor) -> Tensor:
    stack = torch.stack(matrices) if len(matrices) > 1 else matrices[0]
    return stack.view(*operand.shape[:-2], *matrices[0].shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    a, b = _common(a, b)
    if _one_by_one(a, b):
        return _restacked(
            [x @ y for x, y in zip(_matrices(a), _matrices(b), strict=True)], a
        )
    return a @ b


def addmm(base: Tensor, a: Tensor, b: Tensor, keep: Value, scale: Value) -> Tensor:
    """`keep * base + scale * (a @ b)`, rounded once where torch can."""
    base, a, b = _common(base, a, b)
    plain = not isinstance(keep, Tensor) and not isinstance(scale, Tensor)
    # With a factor of 0, torch would drop a NaN in place of passing it on.
    if plain and keep and scale and base.shape == (*a.shape[:-1], b.shape[-1]):
        if a.ndim == b.ndim == 2:
            return torch.addmm(base, a, b, beta=keep, alpha=scale)
        if _one_by_one(a, b):
            triples = zip(*map(_matrices, (base, a, b)), strict=True)
            return _restacked(
                [torch.addmm(*each, beta=keep, alpha=scale) for each in triples], a
            )
        if a.shape[:-2] == b.shape[:-2]:
            x, y, z = (tensor.flatten(0, -3) for tensor in (base, a, b))
            return torch.baddbmm(x, y, z, beta=keep, alpha=scale).view(base.shape)
    return like(keep, base.dtype) * base + like(scale, base.dtype) * (a @ b)


def transpose(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).mT


def cast(x: Tensor, dtype: str) -> Tensor:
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
