"""Large products on the CPU, in bands of rows where that leaves out a part of the work."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGE = 256**3
"""From this many multiplications, a product's layout matters more than a few calls."""
_WORTH_BANDS = 4 * LARGE
_BAND = 128
_MOST_BANDS = 4
"""Thinner bands are slower than they save."""
_LONG_SUM = 2048
"""A 16-bit product is so quick that with fewer terms, to mirror a value costs more."""

Triangles = tuple[str, str]
"""For each operand, the half that may hold more than zeros: "upper", "lower", or ""."""


def large_product(
    base: Tensor | None,
    a: Tensor,
    b: Tensor,
    keep: float,
    scale: float,
    symmetric: str,
    triangles: Triangles,
) -> Tensor:
    """`keep * base + scale * (a @ b)`; with no `base`, `keep` is 0."""
    is_transposed = base is not None and base.stride(-1) > base.stride(-2) == 1
    if base is not None and is_transposed and not triangles[0]:
        # The result lies as `base` does, so that to transpose it back costs nothing.
        return large_product(base.mT, b.mT, a.mT, keep, scale, symmetric, ("", "")).mT
    result = a.new_empty(*a.shape[:-1], b.shape[-1])
    out, start, x, y = map(_batch, (result, result if base is None else base, a, b))
    product, bands = _Product(out, start, x, y, keep, scale), _bands(a, b)
    rounds_twice = symmetric == "product" and a.dtype.itemsize == 2
    if bands and symmetric and not rounds_twice:
        for band in bands:
            product.mirrored_band(band, symmetric == "sum")
    elif bands and triangles[0] and a.shape[-2] == a.shape[-1]:
        for band in bands:
            product.triangular_band(band, triangles)
    else:
        multiply = torch.addmm if out.ndim == 2 else torch.baddbmm
        multiply(start, x, y, beta=keep, alpha=scale, out=out)
    return result


def _batch(stack: Tensor) -> Tensor:
    """A stack of one is a matrix, which torch multiplies and transposes faster."""
    return stack.flatten(0, -3).squeeze(0) if stack.ndim > 2 else stack


def _bands(a: Tensor, b: Tensor) -> list[slice]:
    rows = a.shape[-2]
    count = min(rows // _BAND, _MOST_BANDS)
    if count < 2 or a.numel() * b.shape[-1] < _WORTH_BANDS:
        return []
    # torch copies each band of a 16-bit stack.
    if a.itemsize == 2 and (a.shape[-1] < _LONG_SUM or a.shape[:-2].numel() > 1):
        return []
    height = -(-rows // (16 * count)) * 16
    return [slice(top, top + height) for top in range(0, rows, height)]


class _Product(NamedTuple):
    out: Tensor
    base: Tensor
    a: Tensor
    b: Tensor
    keep: float
    scale: float

    def part(self, rows: slice, inner: slice, columns: slice, keep: float) -> Tensor:
        multiply = torch.addmm if self.out.ndim == 2 else torch.baddbmm
        a, b = self.a[..., rows, inner], self.b[..., inner, columns]
        base = self.base[..., rows, columns]
        return multiply(base, a, b, beta=keep, alpha=self.scale)

    def mirrored_band(self, band: slice, with_base: bool) -> None:
        """From the diagonal to the right, and its mirror image below."""
        right, below = slice(band.start, None), slice(band.stop, None)
        upper = self.part(band, slice(None), right, self.keep if with_base else 0.0)
        lower = upper[..., band.stop - band.start :].mT
        for place, values in (((..., band, right), upper), ((..., below, band), lower)):
            if with_base:
                self.out[place] = values
            else:
                torch.add(
                    values, self.base[place], alpha=self.keep, out=self.out[place]
                )

    def triangular_band(self, band: slice, triangles: Triangles) -> None:
        inner = slice(band.start, None) if triangles[0] == "upper" else slice(band.stop)
        zeros = band.start if triangles == ("upper", "upper") else 0
        left, rest = (..., band, slice(zeros)), slice(zeros, None)
        self.out[..., band, rest] = self.part(band, inner, rest, self.keep)
        if zeros:
            self.out[left] = self.keep * self.base[left] if self.keep else 0.0
