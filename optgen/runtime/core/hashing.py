"""What stochastic rounding and a spec's random numbers are both made of."""

from typing import Any

import torch

WORD = 0xFFFFFFFF
_SEED_FOR_REPLICAS = 0


def mix(x: Any) -> Any:
    """A 32-bit hash of an int or an int64 tensor. No product here overflows int64."""
    x = x & WORD
    x = (x ^ (x >> 16)) * 0x21F0AAAD & WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & WORD
    return x ^ (x >> 15)


def default_seed() -> int:
    """Replicas must draw alike, though each may have seeded torch with its own rank."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _SEED_FOR_REPLICAS if has_ranks else torch.initial_seed()
