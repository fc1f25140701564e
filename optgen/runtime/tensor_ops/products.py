"""Matrix products, on one matrix or a stack of them. A vector counts as one row."""

import functools

import torch
from torch import Tensor

from ..core.scalars import Value, like
from .narrow_products import is_slow_to_multiply

_LARGE = 256**3
"""From this many multiplications, a product is worth a call of its own on the CPU."""
_BAND = 128
_MOST_BANDS = 4
"""A triangle is computed in bands of rows. Thinner ones are slower than they save."""


def matmul(a: Tensor, b: Tensor, symmetric: bool = False) -> Tensor:
    """`symmetric` promises that the result is."""
    a, b = _in_one_dtype(a, b)
    if is_slow_to_multiply(a):
        return matmul(a.float(), b.float(), symmetric).to(a.dtype)
    return _one_by_one(None, a, b, 0.0, 1.0, symmetric) if _is_large(a, b) else a @ b


def addmm(
    base: Tensor, a: Tensor, b: Tensor, keep: Value, scale: Value, symmetric: str = ""
) -> Tensor:
    """`keep * base + scale * (a @ b)`, rounded once where torch can. `symmetric` promises
    that the "sum" is, or the "product" alone."""
    base, a, b = _in_one_dtype(base, a, b)
    if is_slow_to_multiply(a):
        wide = addmm(base.float(), a.float(), b.float(), keep, scale, symmetric)
        return wide.to(a.dtype)
    plain = not isinstance(keep, Tensor) and not isinstance(scale, Tensor)
    # With a factor of 0, torch would drop a NaN in place of passing it on.
    if plain and keep and scale and base.shape == (*a.shape[:-1], b.shape[-1]):
        if _is_large(a, b) and symmetric == "product" and a.dtype.itemsize > 2:
            return _one_by_one(None, a, b, 0.0, scale, True).add_(base, alpha=keep)
        if _is_large(a, b):
            return _one_by_one(base, a, b, keep, scale, symmetric == "sum")
        if a.ndim == b.ndim == 2:
            return torch.addmm(base, a, b, beta=keep, alpha=scale)
        if a.shape[:-2] == b.shape[:-2]:
            x, y, z = (tensor.flatten(0, -3) for tensor in (base, a, b))
            return torch.baddbmm(x, y, z, beta=keep, alpha=scale).view(base.shape)
    product = matmul(a, b, bool(symmetric))
    return like(keep, base.dtype) * base + like(scale, base.dtype) * product


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    return [(x if x.ndim > 1 else torch.atleast_2d(x)).to(dtype) for x in tensors]


def _is_large(a: Tensor, b: Tensor) -> bool:
    """On the CPU, a batched product copies transposed operands, which pays only for
    small ones. Autograd and tensor subclasses need a product that makes its own result.
    """
    return (
        a.shape[-2] * a.shape[-1] * b.shape[-1] >= _LARGE
        and a.is_cpu
        and a.shape[:-2] == b.shape[:-2]
        and type(a) is type(b) is Tensor
        and not torch.is_grad_enabled()
    )


def _one_by_one(
    base: Tensor | None,
    a: Tensor,
    b: Tensor,
    keep: float,
    scale: float,
    symmetric: bool,
) -> Tensor:
    if base is not None and base.stride(-1) > base.stride(-2) == 1:
        # The result lies as `base` does, so that to transpose it back costs nothing.
        return _one_by_one(base.mT, b.mT, a.mT, keep, scale, symmetric).mT
    rows, columns = a.shape[-2], b.shape[-1]
    result = a.new_empty(*a.shape[:-2], rows, columns)
    bands = min(max(rows // _BAND, 1), _MOST_BANDS) if symmetric else 1
    height = -(-rows // (16 * bands)) * 16
    stacks = (result, a, b, result if base is None else base)
    for out, x, y, start in zip(*map(_matrices, stacks), strict=True):
        for top in range(0, rows, height):
            band = slice(top, top + height)
            upper = band, slice(top, None)
            torch.addmm(
                start[upper],
                x[band],
                y[:, top:],
                beta=keep,
                alpha=scale,
                out=out[upper],
            )
            if band.stop < rows:
                out[band.stop :, band] = out[band, band.stop :].T
    return result


def _matrices(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.flatten(0, -3).unbind() if stack.ndim > 2 else (stack,)
