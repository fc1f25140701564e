"""How tensors are stored, and how values get out of that form and back into it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .noise import random_bits
from .quantization import dequantize, quantize
from .scalars import Value

NARROW = (torch.bfloat16, torch.float16)
FLOATS = (torch.float64, torch.float32, *NARROW)
_SMALLEST_NORMAL_HALF = 2.0**-14


class Format(NamedTuple):
    dtype: torch.dtype
    dither: bool = False
    """Whether it rounds stochastically."""
    kahan: bool = False
    """Whether a second tensor keeps what rounding left out."""


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    )


def round_to(x: Tensor, dtype: torch.dtype, bits: Tensor | None) -> Tensor:
    """float32 values that the 16-bit `dtype` holds exactly: the nearest, or by random
    `bits`. It works on bit patterns, as Inductor drops a cast there and back."""
    dropped = 16 if dtype is torch.bfloat16 else 13
    magnitude = x.abs()
    # float16's subnormals have the spacing of its first normal octave.
    lift = torch.where(
        magnitude < _SMALLEST_NORMAL_HALF, _SMALLEST_NORMAL_HALF, 0.0
    ).float()
    if dtype is torch.float16:
        magnitude = magnitude + lift
    pattern = magnitude.view(torch.int32).clamp_max(0x7F800000)
    if bits is None:
        pattern = pattern + ((1 << (dropped - 1)) - 1) + ((pattern >> dropped) & 1)
    else:
        pattern = pattern + (bits >> (31 - dropped))
    rounded = (pattern >> dropped << dropped).view(torch.float32)
    if dtype is torch.float16:
        rounded = rounded - lift
    return torch.where(x.isnan(), x, torch.copysign(rounded, x))


def decode(
    data: Tensor, extra: Tensor | None, form: Format, dtype: torch.dtype
) -> Tensor:
    """Flat `data` in `dtype`; `data` itself, where it is that already."""
    if extra is None:
        return data.to(dtype)
    if form.kahan:
        return data.to(dtype) + extra.to(dtype)
    return dequantize(data, extra).to(dtype)


def encode(value: Tensor, form: Format, start: Value) -> tuple[Tensor, Tensor | None]:
    """What to copy into the data and the extra tensor, to store the flat `value`."""
    if not form.dither:
        return value, None
    bits = random_bits(start, value)
    if form.dtype is torch.int8:
        return quantize(value, bits)
    value = value.float()
    if not form.kahan:
        return round_to(value, form.dtype, bits), None
    nearest = round_to(value, form.dtype, None)
    # The compensation is 16-bit too, and would lose small steps in just the same way.
    rest = torch.where(nearest.isfinite(), value - nearest, 0.0)
    return nearest, round_to(rest, form.dtype, bits)
