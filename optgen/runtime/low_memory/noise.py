"""The counter-based generator behind stochastic rounding. The C and Triton give its bits."""

import torch
from torch import Tensor

from ..core.hashing import WORD, mix
from ..core.scalars import Value


def parameter_keys(seed: int, step: Value, positions: Value, offsets: Value) -> Value:
    """A key for each parameter, from what all of its replicas know. The upper 32 bits
    hold the number of this rank's first element."""
    count = step.reshape(-1).long() if isinstance(step, Tensor) else int(step)
    keys = mix(positions + mix(count + mix(seed + mix(seed >> 32))))
    return keys + (offsets << 32) if isinstance(offsets, Tensor) or offsets else keys


def counter_start(key: Value, operand: Value) -> Value:
    """Where the elements of one operand of a parameter start counting."""
    return mix(key + operand) + (key >> 32)


def random_bits(start: Value, like: Tensor) -> Tensor:
    """31 bits for each element of the flat tensor `like`. A column of starts has one
    for each of as many equal rows; each counts from the first element of all."""
    x = torch.arange(like.numel(), device=like.device)
    if isinstance(start, Tensor) and start.ndim == 2:
        x = x.view(len(start), -1)
    # Cheaper than `mix`, and as good in its top bits, which are all that rounding uses.
    x += start
    x &= WORD
    x *= 0x61C88647
    x &= WORD
    x ^= x >> 15
    x *= 0x735A2D97
    x &= WORD
    x >>= 1
    return x.to(torch.int32).view(-1)
