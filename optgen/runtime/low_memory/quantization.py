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
    # A test on the length would have a graph compiled again.
    if torch.compiler.is_compiling() or padding:
        flat = torch.nn.functional.pad(flat, (0, padding))
    return flat.reshape(-1, BLOCK)


def _ladder(unsigned: Tensor) -> tuple[Tensor, Tensor]:
    """The code of the top, and how many steps below it are fine ones."""
    return 126 + 127 * unsigned, 80 + 96 * unsigned


def _position(depth: Tensor, knee: Tensor) -> Tensor:
    """A depth below the top in fine steps, of which a coarse one counts as one."""
    return torch.minimum(depth, knee + ((depth - knee) >> 2))


def quantize(values: Tensor, bits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and scales of flat `values`; with random `bits`, rounded without bias."""
    x = _blocks(values.float())
    magnitude, negative = x.view(torch.int32) & 0x7FFFFFFF, x < 0
    largest = (magnitude * (magnitude < _INFINITY)).amax(dim=1, keepdim=True)
    top = (largest + ((1 << _COARSE_SHIFT) - 1)) & -(1 << _COARSE_SHIFT)
    top = top.clamp(_SMALLEST_TOP, _LARGEST_TOP)
    signed = negative.any(dim=1, keepdim=True)
    unsigned = (~signed).int()
    levels, fine = _ladder(unsigned)
    code = _position((top - magnitude).clamp_min(0), fine << _FINE_SHIFT)
    code += (
        1 << (_FINE_SHIFT - 1) if bits is None else _blocks(bits) >> (31 - _FINE_SHIFT)
    )
    code = torch.maximum(levels - (code >> _FINE_SHIFT), unsigned)
    code *= magnitude != 0
    code = torch.where(magnitude == _INFINITY, levels + 1, code)
    code = torch.where(negative, -code, code)
    code = torch.where(magnitude > _INFINITY, levels + 2, code)
    code = ((code + 128) & 255) - 128
    scales = torch.where(signed, -top.view(torch.float32), top.view(torch.float32))
    return code.to(torch.int8).view(-1)[: values.numel()], scales.view(-1)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Flat codes as float32."""
    raw, scales = _blocks(codes.int()), scales.view(-1, 1)
    signed = scales < 0
    levels, fine = _ladder((~signed).int())
    negative = signed & (raw < 0)
    steps = levels - torch.where(negative, -raw, raw & 255)
    depth = (steps + (steps - fine).clamp_min(0) * 3) << _FINE_SHIFT
    magnitude = (scales.abs().view(torch.int32) - depth).clamp_min(1)
    del depth
    magnitude *= raw != 0
    magnitude = torch.where(steps < 0, _INFINITY + (~steps << 22), magnitude)
    values = magnitude.view(torch.float32)
    return torch.where(negative, -values, values).view(-1)[: codes.numel()]
