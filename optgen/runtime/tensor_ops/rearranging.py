"""Operations that only move elements. Each counts dimensions from the end, so it takes
one tensor or a stack of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)]


def _with_dimension(x: Tensor, dim: float) -> Tensor:
    """A vector counts as one row."""
    return _with_rank(x, 2 if dim == -2 else 1)


def _sizes(sizes: Any) -> list[int]:
    return [int(size) for size in sizes]


def split_part(x: Tensor, sizes: Any, dim: float, index: float, count: float) -> Tensor:
    """One of the parts, of which there must be `count` unless that is 0."""
    sizes = _sizes(sizes) if isinstance(sizes, tuple | list) else int(sizes)
    parts = _with_dimension(x, dim).split(sizes, int(dim))
    if count not in (0, len(parts)) or not -len(parts) <= index < len(parts):
        raise ValueError(f"there are {len(parts)} parts")
    part: Tensor = parts[int(index)]
    return part


def concat(*operands: Any) -> Tensor:
    """The tensors, and then the dimension."""
    *parts, dim = operands
    parts = [_with_dimension(part, dim) for part in parts]
    rank = max(part.ndim for part in parts)
    return torch.cat([_with_rank(part, rank) for part in parts], int(dim))


def permute(x: Tensor, dims: Any) -> Tensor:
    x = _with_dimension(x, -len(dims))
    sources = [dim - len(dims) for dim in _sizes(dims)]
    return x.movedim(sources, list(range(-len(dims), 0)))


def put(x: Tensor, order: Tensor, values: Tensor) -> Tensor:
    x, order, values = torch.atleast_2d(x, order, values)
    if order.shape[-1] > x.shape[-1]:
        raise ValueError("the order has more places than there are")
    lead = torch.broadcast_shapes(x.shape[:-1], order.shape[:-1], values.shape[:-1])
    order = order.long().expand(*lead, -1)
    dtype = torch.promote_types(x.dtype, values.dtype)
    return (
        x.to(dtype)
        .expand(*lead, -1)
        .scatter(-1, order, values.to(dtype).expand_as(order))
    )


def blocks(x: Tensor, size: Any) -> Tensor:
    height, width = _sizes(size if isinstance(size, tuple | list) else (size, size))
    if min(height, width) < 1:
        raise ValueError("a block needs at least one row and one column")
    x = torch.atleast_2d(x)
    x = torch.nn.functional.pad(x, (0, -x.shape[-1] % width, 0, -x.shape[-2] % height))
    grid = x.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    return grid.transpose(-3, -2).flatten(-4, -3)


def unblocks(y: Tensor, sizes: Any) -> Tensor:
    *others, rows, columns = [1] * (2 - len(sizes)) + _sizes(sizes)
    *lead, count, height, width = _with_rank(y, 3).shape
    down, across = -(-rows // height), -(-columns // width)
    if count != down * across:
        raise ValueError(f"that shape has {down * across} blocks of this size")
    grid = _with_rank(y, 3).unflatten(-3, (down, across)).transpose(-3, -2)
    matrix = grid.reshape(*lead, down * height, across * width)[..., :rows, :columns]
    return matrix.reshape([*lead[: max(len(lead) - len(others), 0)], *_sizes(sizes)])


def bands(x: Tensor, split: Any) -> Tensor:
    x, split = torch.atleast_2d(x), 1 if split is None else split
    rows = x.shape[-2]
    if not isinstance(split, Sequence):
        if split < 1 or split % 1 or rows % split:
            raise ValueError(f"{rows} rows do not make {split} equal blocks")
        return x.unflatten(-2, (int(split), rows // int(split)))
    heights = _sizes(split)
    if min(heights, default=0) < 1 or sum(heights) != rows:
        raise ValueError(f"{rows} rows do not make blocks of {heights} rows")
    parts = x.split(heights, -2)
    lacking = [(0, 0, 0, max(heights) - height) for height in heights]
    return torch.stack(list(map(torch.nn.functional.pad, parts, lacking)), -3)


def unbands(y: Tensor, split: Any) -> Tensor:
    y = _with_rank(y, 3)
    if not isinstance(split, Sequence):
        return y.flatten(-3, -2)
    pairs = zip(y.unbind(-3), _sizes(split), strict=True)
    return torch.cat([band.narrow(-2, 0, height) for band, height in pairs], -2)


def unfold(x: Tensor, dim: float, rank: float) -> Tensor:
    """`rank` says how many of the dimensions are the tensor's own."""
    if not -rank <= dim < 0:
        raise ValueError(f"there are {int(rank)} dimensions")
    x = _with_rank(x, int(rank)).movedim(int(dim), -int(rank))
    return x.unsqueeze(-1).flatten(-int(rank))


def fold(y: Tensor, dim: float, sizes: Any) -> Tensor:
    others, y = _sizes(sizes) or [1], torch.atleast_2d(y)
    if not -len(others) <= dim < len(others):
        raise ValueError(f"that shape has no dimension {int(dim)}")
    rank, count, lead = len(others), others.pop(int(dim)), y.shape[:-2]
    if y.shape[-2:] == (count, 1):  # It stays a view, which broadcasts for free.
        rows = y.reshape(*lead, count, *[1] * len(others)).expand(*lead, count, *others)
    else:
        rows = y.expand(*lead, count, math.prod(others)).reshape(*lead, count, *others)
    return rows.movedim(-rank, int(dim) % rank - rank).reshape([*lead, *_sizes(sizes)])
