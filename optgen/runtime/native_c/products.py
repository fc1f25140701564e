"""Matrix products in C, which leave out a mirrored half or a triangle of zeros."""

import ctypes
import functools

import torch
from torch import Tensor

from .building import BuildError, compiler_command, load_library
from .product_interface import CProduct, CTriangle
from .threads import ThreadPool

_TRIANGLES = {"": CTriangle.WHOLE, "upper": CTriangle.UPPER, "lower": CTriangle.LOWER}
_TRANSPOSED_TRIANGLES = {"": "", "upper": "lower", "lower": "upper"}
_SHORTEST_SIDE = 128
"""With a shorter one, packing and the tiles at the edges make torch the quicker."""


class CProducts:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @functools.cached_property
    def _takes_bfloat16(self) -> bool:
        library = self._library
        return hasattr(library, "may_use_tiles") and bool(library.may_use_tiles())

    def takes(self, base: Tensor | None, a: Tensor, b: Tensor) -> bool:
        """The C reads through raw pointers, so this is its only check."""
        dtype = a.dtype
        if not (_is_readable(a, dtype) and _is_readable(b, dtype)):
            return False
        (*lead, rows, terms), columns = a.shape, b.shape[-1]
        return (
            b.shape == (*lead, terms, columns)
            and min(rows, terms, columns) >= _SHORTEST_SIDE
            and 0 not in lead
            and (
                base is None
                or (_is_readable(base, dtype) and base.shape == (*lead, rows, columns))
            )
            and (
                dtype is torch.float32
                or (dtype is torch.bfloat16 and self._takes_bfloat16)
            )
        )

    def product(
        self,
        base: Tensor | None,
        a: Tensor,
        b: Tensor,
        keep: float,
        scale: float,
        symmetric: bool,
        triangles: tuple[str, str],
    ) -> Tensor:
        """`keep * base + scale * (a @ b)`, where `symmetric` promises that `a @ b` is."""
        # The result lies as the matrix that it updates, so to transpose it back is free.
        model = b if base is None and triangles[0] else base
        turned = model is not None and model.stride(-1) > model.stride(-2) == 1
        if turned:
            base, a, b = None if base is None else base.mT, b.mT, a.mT
            right, left = (_TRANSPOSED_TRIANGLES[x] for x in triangles)
            triangles = left, right
        if base is not None and base.stride(-1) != 1:
            base = base.contiguous()
        out = a.new_empty(*a.shape[:-1], b.shape[-1])
        stacks = [
            x if x is None or x.ndim < 4 else x.flatten(0, -3)
            for x in (out, base, a, b)
        ]
        rows, columns = out.shape[-2:]
        product = CProduct(
            *map(_matrices, stacks),
            out.numel() // (rows * columns),
            rows,
            columns,
            a.shape[-1],
            keep,
            scale,
            symmetric and rows == columns,
            *map(_TRIANGLES.get, triangles),
            ThreadPool.entry(),
            1 if ThreadPool.forked else torch.get_num_threads(),
        )
        name = "multiply" if a.dtype is torch.float32 else "multiply_narrow"
        if getattr(self._library, name)(ctypes.byref(product)):
            raise MemoryError("no memory for a matrix product")
        return out.mT if turned else out


def c_products(source: str) -> CProducts | None:
    """None where torch's products will have to do: the C needs AVX2 and torch's threads."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX2", "AVX512") or not ThreadPool.entry():
        return None
    return _built_products(compiler_command(), source)


@functools.cache
def _built_products(command: tuple[str, ...], source: str) -> CProducts | None:
    try:
        library = load_library(command, source)
    except BuildError:
        return None
    return CProducts(library) if hasattr(library, "multiply") else None


def _is_readable(x: Tensor, dtype: torch.dtype) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and not x.is_neg()
    return is_plain and x.dtype is dtype and x.ndim > 1


def _matrices(stack: Tensor | None) -> tuple[int, ...]:
    return () if stack is None else (stack.data_ptr(), *(0, *stack.stride())[-3:])
