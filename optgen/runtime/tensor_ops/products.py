"""Matrix products, on one matrix or a stack of them. A vector counts as one row."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from ..core.scalars import Value, like
from .large_products import LARGE, Triangles, large_product
from .narrow_products import is_slow_to_multiply


class ProductKernel(Protocol):
    """An implementation's own way to multiply."""

    def takes(self, base: Tensor | None, a: Tensor, b: Tensor) -> bool: ...

    def product(
        self,
        base: Tensor | None,
        a: Tensor,
        b: Tensor,
        keep: float,
        scale: float,
        symmetric: bool,
        triangles: Triangles,
    ) -> Tensor: ...


def matmul(
    a: Tensor,
    b: Tensor,
    symmetric: bool = False,
    triangles: Triangles = ("", ""),
    kernel: ProductKernel | None = None,
) -> Tensor:
    """`symmetric` promises that the result is."""
    if kernel and kernel.takes(None, a, b):
        return kernel.product(None, a, b, 0.0, 1.0, symmetric, triangles)
    a, b = _in_one_dtype(a, b)
    if is_slow_to_multiply(a):
        wide = matmul(in_float32(a), in_float32(b), symmetric, triangles, kernel)
        return _rounded(wide, a.dtype)
    if _is_large(a, b):
        return large_product(None, a, b, 0.0, 1.0, "sum" * symmetric, triangles)
    return a @ b


def addmm(
    base: Tensor,
    a: Tensor,
    b: Tensor,
    keep: Value,
    scale: Value,
    symmetric: str = "",
    triangles: Triangles = ("", ""),
    kernel: ProductKernel | None = None,
) -> Tensor:
    """`keep * base + scale * (a @ b)`, rounded once where torch can. `symmetric` promises
    that the "sum" is, or the "product" alone."""
    plain = not isinstance(keep, Tensor) and not isinstance(scale, Tensor)
    if kernel and plain and kernel.takes(base, a, b):
        return kernel.product(base, a, b, keep, scale, bool(symmetric), triangles)
    base, a, b = _in_one_dtype(base, a, b)
    if is_slow_to_multiply(a):
        wide_base, wide_a, wide_b = map(in_float32, (base, a, b))
        wide = addmm(
            wide_base, wide_a, wide_b, keep, scale, symmetric, triangles, kernel
        )
        return _rounded(wide, a.dtype)
    # With a factor of 0, torch would drop a NaN in place of passing it on.
    if plain and keep and scale and base.shape == (*a.shape[:-1], b.shape[-1]):
        if _is_large(a, b):
            return large_product(base, a, b, keep, scale, symmetric, triangles)
        if a.ndim == b.ndim == 2:
            return torch.addmm(base, a, b, beta=keep, alpha=scale)
        if a.shape[:-2] == b.shape[:-2]:
            x, y, z = (tensor.flatten(0, -3) for tensor in (base, a, b))
            return torch.baddbmm(x, y, z, beta=keep, alpha=scale).view(base.shape)
    product = matmul(a, b, bool(symmetric), triangles, kernel)
    return like(keep, base.dtype) * base + like(scale, base.dtype) * product


def _is_large(a: Tensor, b: Tensor) -> bool:
    return (
        a.shape[-2] * a.shape[-1] * b.shape[-1] >= LARGE
        and a.is_cpu
        and a.shape[:-2] == b.shape[:-2]
        and _is_ordinary(a)
        and _is_ordinary(b)
    )


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    return [(x if x.ndim > 1 else torch.atleast_2d(x)).to(dtype) for x in tensors]


def _rounded(product: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = product.to(dtype)
    if _is_ordinary(product):
        _remember(narrow, product.copy_(narrow))
    return narrow


def in_float32(x: Tensor) -> Tensor:
    if not _is_ordinary(x):
        return x.float()
    if (wide := vars(x.untyped_storage()).get("in_float32")) is not None:
        return wide.as_strided(x.shape, x.stride(), x.storage_offset())
    _remember(x, wide := x.float())
    return wide


def _remember(narrow: Tensor, wide: Tensor) -> None:
    """Most 16-bit matrices go into several products, so their memory keeps the values in
    float32 too. Generated code overwrites no matrix, so the two stay equal."""
    memory = narrow.untyped_storage()
    if narrow.stride() == wide.stride() and narrow.nbytes == memory.nbytes():
        vars(memory)["in_float32"] = wide


def _is_ordinary(x: Tensor) -> bool:
    """Autograd and tensor subclasses get torch's own operations, one for one."""
    return type(x) is Tensor and not torch.is_grad_enabled()
