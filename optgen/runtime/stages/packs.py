"""Small tensors copied into one flat tensor, so that one call serves them all."""

import functools

import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.operands import Operand, piece_size, pieces
from ..core.uploads import upload

_Role = tuple[int, str]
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
        limit = piece_size(batch.device)
        cuts = pieces([sizes[member] for member in small], limit, cut=False)
        runs = [small[piece.members] for piece in cuts]
        room = max((sum(sizes[member] for member in run) for run in runs), default=0)
        scratch: dict[_Role, Tensor] = {}
        packs = [Pack(run, sizes, batch.device, scratch, room) for run in runs]
        self.divided = packs, sorted(set(everyone) - set(small))
        """The packs, and the members that are in none."""


class Pack:
    def __init__(
        self,
        members: list[int],
        sizes: list[int],
        device: torch.device,
        scratch: dict[_Role, Tensor],
        room: int,
    ) -> None:
        self.members, self.device = members, device
        self.sizes = [sizes[member] for member in members]
        self.size = sum(self.sizes)
        self._scratch, self._room = scratch, room
        self._parts: dict[_Role, list[Tensor]] = {}

    @functools.cached_property
    def indices(self) -> Tensor:
        return upload(self.members, torch.int64, self.device)

    @functools.cached_property
    def lengths(self) -> Tensor:
        return upload(self.sizes, torch.int64, self.device)

    @functools.cached_property
    def places(self) -> Tensor:
        """Each element's index in its own tensor."""
        starts = self.lengths.cumsum(0) - self.lengths
        starts = starts.repeat_interleave(self.lengths, output_size=self.size)
        return torch.arange(self.size, device=self.device) - starts

    def gather(self, operand: Operand) -> tuple[Tensor, Tensor | None]:
        """The members' data and extra tensors, each end to end."""
        data = self._gather((operand.index, "data"), operand.data)
        if operand.extra is None:
            return data, None
        return data, self._gather((operand.index, "extra"), operand.extra)

    def _gather(self, key: _Role, column: list[Tensor]) -> Tensor:
        tensors = [column[member] for member in self.members]
        if key not in self._scratch:
            self._scratch[key] = tensors[0].new_empty(self._room)
        joined = self._scratch[key][: self.size]
        if key not in self._parts:  # Views are slow to make.
            pairs = zip(joined.split(self.sizes), tensors, strict=True)
            self._parts[key] = [x.as_strided(t.shape, t.stride()) for x, t in pairs]
        torch._foreach_copy_(self._parts[key], tensors)
        return joined

    def scatter(self, operand: Operand) -> None:
        for part, column in (("data", operand.data), ("extra", operand.extra)):
            if column:
                tensors = [column[member] for member in self.members]
                torch._foreach_copy_(tensors, self._parts[operand.index, part])
