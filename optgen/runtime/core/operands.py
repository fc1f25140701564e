"""The tensors that an implementation's equations read and write, element by element."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .storage import Storage
from .strides import flat

PARAM, GRAD = 0, 1
"""Indices of operands. The states that are shaped like the parameter follow."""
CPU_PIECE = 1 << 18
DEVICE_PIECE = 1 << 26
COPIED_PIECE = 300 << 16
"""On a device, where every operand is copied. One launch of a `_foreach` function takes
320 chunks of 65,536 elements, and a small tensor uses up a whole chunk."""
ROUNDED_PIECE = 224 << 16
"""On a device, where a storage makes temporaries of its own."""


def on_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def piece_size(device: torch.device, rounded: bool = False) -> int:
    """Elements that eager code works on at a time. On a CPU its temporaries then stay
    in cache."""
    if device.type == "cpu":
        return CPU_PIECE
    return ROUNDED_PIECE if rounded else DEVICE_PIECE


@dataclass(slots=True)
class Operand:
    """One role in a job: all of its parameters, or gradients, or first moments."""

    index: int
    storage: Storage
    data: list[Tensor]
    extra: list[Tensor] | None = None
    is_input: bool = False

    @property
    def is_written(self) -> bool:
        return self.index != GRAD and not self.is_input

    def flat_parts(
        self, member: int, start: int, stop: int
    ) -> tuple[Tensor, Tensor | None]:
        """Elements of one tensor, with their part of its extra tensor."""
        data = flat(self.data[member])
        extra = None if self.extra is None else flat(self.extra[member])
        if stop - start == data.numel():
            return data, extra
        if extra is not None:
            extra = extra[self.storage.extra_range(start, stop)]
        return data[start:stop], extra

    def load(self, member: int, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Elements of one tensor in `dtype`; a view where possible."""
        return self.storage.decode(*self.flat_parts(member, start, stop), dtype)

    def load_whole(self, member: int, dtype: torch.dtype) -> Tensor:
        data = self.data[member]
        values = self.load(member, 0, data.numel(), dtype)
        return values.as_strided(data.shape, data.stride())


class Piece(NamedTuple):
    """A run of whole tensors, or with `stop` a range of the elements of one."""

    members: slice
    start: int = 0
    stop: int = 0


def pieces(
    sizes: Sequence[int], limit: int, together: bool = True, cut: bool = True
) -> Iterator[Piece]:
    """Pieces of at most `limit` elements, of tensors of these sizes. Small ones share
    a piece only if `together`, and larger ones are divided only if `cut`."""
    first, total = 0, 0
    for index, size in enumerate(sizes):
        if index > first and (total + size > limit or not together):
            yield Piece(slice(first, index))
            first, total = index, 0
        if size > limit and cut:
            for start in range(0, size, limit):
                yield Piece(slice(index, index + 1), start, min(start + limit, size))
            first = index + 1
        else:
            total += size
    if first < len(sizes):
        yield Piece(slice(first, len(sizes)))
