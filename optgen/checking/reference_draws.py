"""The numbers of `rand` and `randn`, for the reference interpreter."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

_WORD = 2**32


def _hashed(x: Any) -> Any:
    x = x % _WORD
    x = (x ^ (x >> 16)) * 0x21F0AAAD % _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 % _WORD
    return x ^ (x >> 15)


def _chained(*words: int) -> int:
    return functools.reduce(lambda state, word: _hashed(state + word), words, 0)


def drawn(
    op: str, sizes: tuple[float, ...], seed: int, position: int, call: int, key: Any
) -> Tensor:
    shape = list(map(int, sizes))
    key = math.floor(key) if math.isfinite(key) else 0
    base = _chained(int(seed) >> 32, int(seed), call)
    start = _chained(base + key, position)
    salt = _chained(_WORD - 1 - base + position, key) >> 8
    spread = _hashed(start + torch.arange(math.prod(shape)).reshape(shape))
    u, v = (
        ((_hashed(spread + salt + lane * 2**24) >> 9).double() + 0.5) / 2**23
        for lane in (0, 1)
    )
    return u if op == "rand" else (-2 * u.log()).sqrt() * (2 * math.pi * v).cos()
