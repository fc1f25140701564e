"""Small tensors copied into one flat tensor, so that one call serves them all."""

import functools

import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.operands import Operand, piece_size, pieces
from ..core.uploads import upload

_SMALL_TENSOR = 1 << 16
"""Tensors with fewer elements cost less to copy together than to call for."""


class Packs:
    """A batch's packs. They share scratch memory, which holds nothing between calls."""

    def __init__(self, batch: Batch) -> None:
        sizes, everyone = batch.sizes, range(len(batch.sizes))
        small = [member for member in everyone if 0 < sizes[member] < _SMALL_TENSOR]
        # The rows of a window follow the members, so a pack of those can have no gaps.
        if len(small) < 2 or batch.rule.shaped and len(small) < len(sizes):
            small = []
        cuts = pieces([sizes[member] for member in small], piece_size(batch.device))
        runs = [small[piece.members] for piece in cuts]
        room = max((sum(sizes[member] for member in run) for run in runs), default=0)
        scratch: dict[int, Tensor] = {}
        packs = [Pack(run, sizes, batch.device, scratch, room) for run in runs]
        self.divided = packs, sorted(set(everyone) - set(small))
        """The packs, and the members that are in none."""


class Pack:
    def __init__(
        self,
        members: list[int],
        sizes: list[int],
        device: torch.device,
        scratch: dict[int, Tensor],
        room: int,
    ) -> None:
        self.members, self.device = members, device
        self.sizes = [sizes[member] for member in members]
        self.size = sum(self.sizes)
        self._scratch, self._room = scratch, room
        self._parts: dict[int, list[Tensor]] = {}

    @functools.cached_property
    def indices(self) -> Tensor:
        return upload(self.members, torch.int64, self.device)

    @functools.cached_property
    def lengths(self) -> Tensor:
        return upload(self.sizes, torch.int64, self.device)

    def gather(self, operand: Operand) -> Tensor:
        index, tensors = operand.index, [operand.data[i] for i in self.members]
        if index not in self._scratch:
            self._scratch[index] = tensors[0].new_empty(self._room)
        joined = self._scratch[index][: self.size]
        if index not in self._parts:  # Views are slow to make.
            pairs = zip(joined.split(self.sizes), tensors, strict=True)
            self._parts[index] = [x.as_strided(t.shape, t.stride()) for x, t in pairs]
        torch._foreach_copy_(self._parts[index], tensors)
        return joined

    def scatter(self, operand: Operand) -> None:
        tensors = [operand.data[member] for member in self.members]
        torch._foreach_copy_(tensors, self._parts[operand.index])
