"""16-bit tensors that round without bias or keep what they lose, and 8-bit states."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..core.keywords import Rounding
from ..core.operands import piece_size
from ..core.placement import Placement
from ..core.scalars import Value
from ..core.storage import Storage
from ..core.terms import Entry, StateInfo, Unsteppable
from .noise import counter_start, random_bits
from .quantization import block_count, dequantize, quantize

COMPENSATION = StateInfo("compensation", exact=True)
MASTER_BITS = StateInfo("master_bits", dtype="int16", exact=True)
_SMALLEST_NORMAL_HALF, _SMALLEST_HALF = 2.0**-14, 2.0**-24


def scale_key(key: str) -> str:
    return f"{key}.scale"


def round_to(x: Tensor, dtype: torch.dtype, bits: Tensor | None) -> Tensor:
    """float32 values that the 16-bit `dtype` holds exactly: the nearest, or by random
    `bits`. It works on bit patterns, as Inductor drops a cast there and back."""
    dropped = 16 if dtype is torch.bfloat16 else 13
    pattern = x.abs()
    if dtype is torch.float16:
        # Its subnormals have the spacing of its first normal octave.
        lift = (pattern < _SMALLEST_NORMAL_HALF).float() * _SMALLEST_NORMAL_HALF
        pattern = pattern + lift
    pattern = pattern.view(torch.int32).clamp_max(0x7F800000)
    if bits is None:
        pattern = pattern + ((1 << (dropped - 1)) - 1) + ((pattern >> dropped) & 1)
    else:
        pattern = pattern + (bits >> (31 - dropped))
    rounded = (pattern >> dropped << dropped).view(torch.float32)
    if dtype is torch.float16:
        rounded = rounded - lift
    return torch.where(x.isnan(), x, torch.copysign(rounded, x))


@dataclass(frozen=True)
class Stochastic(Storage):
    """Rounds up or down, with the odds that make the result unbiased."""

    rounding: ClassVar[Rounding] = "stochastic"
    stochastic = True

    def first_counter(self, key: Value, operand: Value) -> Value:
        return counter_start(key, operand)

    def encode(self, value: Tensor, counter: Value) -> tuple[Tensor, Tensor | None]:
        return round_to(value.float(), self.dtype, random_bits(counter, value)), None


@dataclass(frozen=True)
class Kahan(Stochastic):
    """A parameter that rounds to nearest, and a second tensor for what that left out."""

    rounding = "kahan"
    resolution = torch.float32

    def extra_key(self, key: str) -> str:
        return COMPENSATION.key

    def decode(self, data: Tensor, extra: Any, dtype: torch.dtype) -> Tensor:
        """A compensation beyond the weight's last place is that of a weight which the
        user has since replaced, and is dropped."""
        weights, rest = data.to(dtype), extra.to(dtype)
        last_place = weights.abs() * torch.finfo(self.dtype).eps
        if self.dtype is torch.float16:
            last_place = last_place.maximum(weights.abs().clamp_max(_SMALLEST_HALF))
        return weights + torch.where(rest.abs() <= last_place, rest, 0.0)

    def encode(self, value: Tensor, counter: Value) -> tuple[Tensor, Tensor | None]:
        nearest = round_to(value.float(), self.dtype, None)
        rest = torch.where(nearest.isfinite(), value.float() - nearest, 0.0)
        # The compensation is 16-bit too, and would lose small steps in just the same way.
        return nearest, super().encode(rest, counter)[0]


@dataclass(frozen=True)
class Master(Storage):
    """A float32 weight as the nearest bfloat16, and the lower 16 bits of its pattern."""

    dtype: torch.dtype = torch.bfloat16
    rounding = "master"
    resolution = torch.float32

    def extra_key(self, key: str) -> str:
        return MASTER_BITS.key

    def decode(self, data: Tensor, extra: Any, dtype: torch.dtype) -> Tensor:
        """A weight that the user has set to zero takes none of its old bits, and they
        make no NaN of one that is set to infinity."""
        weights = data.float()
        pattern = weights.view(torch.int32) + torch.where(weights == 0, 0, extra.int())
        joined = pattern.view(torch.float32)
        return torch.where(joined.isnan(), weights, joined).to(dtype)

    def encode(self, value: Tensor, counter: Value) -> tuple[Tensor, Tensor | None]:
        """Ties go away from zero, so that the lower bits, signed, are the difference."""
        value = value.float()
        pattern = value.view(torch.int32)
        nearest = ((pattern + 0x8000) >> 16 << 16).view(torch.float32)
        return torch.where(value.isnan(), value, nearest), (pattern << 16 >> 16).short()


@dataclass(frozen=True)
class Quantized(Stochastic):
    """A state in the 8-bit code of `quantization.py`, with a scale for each block."""

    dtype: torch.dtype = torch.int8
    blockwise = True

    def extra_key(self, key: str) -> str:
        return scale_key(key)

    def extra_range(self, start: int, stop: int) -> slice:
        return slice(block_count(start), block_count(stop))

    def decode(self, data: Tensor, extra: Any, dtype: torch.dtype) -> Tensor:
        return dequantize(data, extra).to(dtype)

    def encode(self, value: Tensor, counter: Value) -> tuple[Tensor, Tensor | None]:
        return quantize(value, random_bits(counter, value))

    def allocate(self, key: str, values: Tensor, p: Tensor, at: Placement) -> Entry:
        state = _row_major_like(p, torch.int8)
        codes = at.local(state).view(-1)
        values = values.expand(at.local(state).shape).reshape(-1)
        scales = codes.new_empty(block_count(len(codes)), dtype=torch.float32)
        size = piece_size(codes.device, rounded=True)
        for start in range(0, len(codes), size):
            stop = start + size
            blocks = self.extra_range(start, stop)
            codes[start:stop], scales[blocks] = quantize(values[start:stop])
        return {key: state, scale_key(key): scales}

    def is_ready(self, key: str, entry: Entry, at: Placement) -> bool:
        codes, scales = entry[key], _checked_scales(key, entry, at)
        usable = scales.dtype is torch.float32 and scales.device == codes.device
        return usable and scales.is_contiguous() and codes.is_contiguous()

    def values(self, key: str, entry: Entry, at: Placement) -> Tensor:
        codes, values = entry[key], _row_major_like(entry[key], torch.float32)
        scales = _checked_scales(key, entry, at).to(codes.device, torch.float32)
        at.local(values).view(-1).copy_(dequantize(at.local(codes).reshape(-1), scales))
        return values


def _row_major_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def _checked_scales(key: str, entry: Entry, at: Placement) -> Tensor:
    scales, count = entry.get(scale_key(key)), block_count(at.local(entry[key]).numel())
    if not isinstance(scales, Tensor) or scales.shape != (count,):
        raise Unsteppable(
            f"the int8 state {key!r} needs {count} scales under {scale_key(key)!r}"
        )
    return scales
