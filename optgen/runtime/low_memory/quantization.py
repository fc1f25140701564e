"""The 8-bit code for states. The C and Triton give the same codes.

A block of 256 values shares a top: its largest finite magnitude, rounded up. A code
counts steps down from the top along float32's bit patterns: 16 to the octave at
first, then 4. So the error is relative, over a wide range. A block with no negative
value spends its sign bit on range (30 octaves, not 16) and rounds no value to zero.
The block's scale is its top, negated where the codes are signed.
"""

import torch
from torch import Tensor

BLOCK = 256
_FINE_SHIFT, _COARSE_SHIFT = 19, 21
_INFINITY, _SMALLEST_TOP, _LARGEST_TOP = 0x7F800000, 0x00800000, 0x7F600000


def block_count(numel: int) -> int:
    return (numel + BLOCK - 1) // BLOCK


def _blocks(flat: Tensor) -> Tensor:
    padding = block_count(flat.numel()) * BLOCK - flat.numel()
    return torch.nn.functional.pad(flat, (0, padding)).view(-1, BLOCK)


def _ladder(signed: Tensor) -> tuple[Tensor, Tensor]:
    """The code of the top, and how many steps below it are fine ones."""
    return torch.where(signed, 126, 253).int(), torch.where(signed, 80, 176).int()


def quantize(values: Tensor, bits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and scales of flat `values`; with random `bits`, rounded without bias."""
    x = _blocks(values.float())
    magnitude = x.view(torch.int32) & 0x7FFFFFFF
    largest = torch.where(magnitude < _INFINITY, magnitude, 0).amax(dim=1, keepdim=True)
    top = (largest + ((1 << _COARSE_SHIFT) - 1)) >> _COARSE_SHIFT << _COARSE_SHIFT
    top = top.clamp(_SMALLEST_TOP, _LARGEST_TOP)
    signed = (x < 0).any(dim=1, keepdim=True)
    levels, fine = _ladder(signed)
    depth, knee = (top - magnitude).clamp_min(0), fine << _FINE_SHIFT
    position = torch.where(depth < knee, depth, knee + ((depth - knee) >> 2))
    dither = (
        1 << (_FINE_SHIFT - 1) if bits is None else _blocks(bits) >> (31 - _FINE_SHIFT)
    )
    code = torch.maximum(levels - ((position + dither) >> _FINE_SHIFT), (~signed).int())
    code = torch.where(magnitude == 0, 0, code)
    code = torch.where(magnitude == _INFINITY, levels + 1, code)
    code = torch.where(x < 0, -code, code)
    code = torch.where(magnitude > _INFINITY, levels + 2, code)
    code = ((code + 128) & 255) - 128
    scales = torch.where(signed, -1.0, 1.0).float() * top.view(torch.float32)
    return code.to(torch.int8).view(-1)[: values.numel()], scales.view(-1)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Flat codes as float32."""
    raw, scales = _blocks(codes.int()), scales.view(-1, 1)
    signed = scales < 0
    levels, fine = _ladder(signed)
    code = torch.where(signed, raw.abs(), raw & 255)
    steps = levels - code
    depth = (steps << _FINE_SHIFT) + ((steps - fine).clamp_min(0) * 3 << _FINE_SHIFT)
    magnitude = ((scales.view(torch.int32) & 0x7FFFFFFF) - depth).clamp_min(1)
    magnitude = torch.where(code == 0, 0, magnitude)
    magnitude = torch.where(steps < 0, _INFINITY + ((-1 - steps) << 22), magnitude)
    values = magnitude.view(torch.float32)
    return torch.where(signed & (raw < 0), -values, values).view(-1)[: codes.numel()]
