"""The numbers behind `rand` and `randn`. The C and Triton give the same.

Each is a hash of the element's index and of three words, the stream, which in turn are
a hash of the seed, the call, the key and the parameter's position.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.hashing import WORD, default_seed, mix


def stream_words(
    seed: Any, key: Any, call: int, positions: Tensor, offsets: Any
) -> list[Tensor]:
    """For each position, in words that float32 can hold: the two halves of the count
    at which its elements start, and a salt. `offsets` are those of this rank's."""
    if isinstance(key, Tensor):
        key = key.reshape(-1).nan_to_num(0, 0, 0).floor().long()
    else:
        key = math.floor(key) & WORD if math.isfinite(key) else 0
    seed = default_seed() if seed is None else int(seed)
    base = mix(mix(mix(seed >> 32) + seed) + call)
    start = (mix(mix(base + key) + positions) + offsets) & WORD
    salt = mix(mix(WORD - base + positions) + key) >> 8
    return [start >> 16, start & 0xFFFF, salt]


def draw(
    index: Tensor,
    high: Tensor,
    low: Tensor,
    salt: Tensor,
    normal: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Uniform numbers are odd multiples of 2**-24, so never 0 or 1. Two of them make a
    normal one, by Box and Muller's transform."""
    salted = mix(index + (high.long() * 2**16 + low.long())) + salt.long()

    def uniform(lane: int) -> Tensor:
        bits: Tensor = mix(salted + lane * 2**24) >> 9
        return (bits.to(dtype) + 0.5) * 2.0**-23

    if not normal:
        return uniform(0)
    return (-2 * uniform(0).log()).sqrt() * (math.tau * uniform(1)).cos()


def draw_like(p: Any, high: Tensor, low: Tensor, salt: Tensor, normal: bool) -> Any:
    """For one parameter, or for a list of them."""
    if isinstance(p, Tensor):
        high, low, salt = (word.reshape(()) for word in (high, low, salt))
        index = torch.arange(p.numel(), device=p.device).view(p.shape)
        return draw(index, high, low, salt, normal, p.dtype)
    if not p[0].is_cpu and all(
        x.shape == p[0].shape for x in p
    ):  # In one set of launches.
        high, low, salt = (word.reshape(-1, 1) for word in (high, low, salt))
        rows = draw_matrix(high, low, salt, [p[0].numel()], normal, p[0].dtype)
        return rows.view(len(p), *p[0].shape).unbind()
    each = zip(p, high.flatten(), low.flatten(), salt.flatten(), strict=True)
    return [draw_like(x, a, b, c, normal) for x, a, b, c in each]


def draw_matrix(
    high: Tensor,
    low: Tensor,
    salt: Tensor,
    sizes: Any,
    normal: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The words of a stack have a dimension of 1 for each of the matrix's."""
    shape = [int(size) for size in sizes]
    index = torch.arange(math.prod(shape), device=high.device).view(shape)
    return draw(index, high, low, salt, normal, dtype)


def random_stream(
    stack: Any, seed: Any, key: Any, call: int, like_param: bool
) -> list[Tensor]:
    positions, offsets = stack.place
    if not isinstance(positions, Tensor):
        positions = torch.full((1,), positions, device=stack.device)
    words = stream_words(seed, key, call, positions, offsets if like_param else 0)
    stream = [stack.scalar(word) for word in words]
    if like_param and stack.streams is not None:
        stack.streams.append(stream)
    return stream
