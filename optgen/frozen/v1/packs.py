"""Small tensors side by side in one flat tensor, so that one kernel call serves them all."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .jobs import DEVICE_PIECE, Job, Operand, pieces
from .layouts import are_adjacent, flat, has_memory
from .stacks import upload

SMALL_TENSOR = 1 << 16
"""Tensors with fewer elements cost less to copy together than to call for."""
_CPU_PACK = 1 << 19


class Pack:
    """Some of a batch's parameters. It lasts as long as the batch, and so as their layout.

    States that were allocated side by side are used where they lie. All else is copied
    through scratch memory, which the packs share and which holds nothing between calls.
    """

    def __init__(
        self, job: Job, members: list[int], scratch: dict[int, Tensor], room: int
    ) -> None:
        self.members, self.device = members, job.batch.device
        self.sizes = [job.sizes[index] for index in members]
        self.size = sum(self.sizes)
        self._scratch, self._room = scratch, room
        self._in_place: dict[int, bool] = {}
        self._parts: dict[int, list[Tensor]] = {}

    @functools.cached_property
    def indices(self) -> Tensor:
        return upload(self.members, torch.int64, self.device)

    @functools.cached_property
    def lengths(self) -> Tensor:
        return upload(self.sizes, torch.int64, self.device)

    def gather(self, slot: int, operand: Operand) -> Tensor:
        if self._in_place.get(slot):
            return operand.data[self.members[0]].as_strided((self.size,), (1,))
        tensors = [operand.data[index] for index in self.members]
        if slot not in self._in_place:
            known = operand.pointers if slot > 1 and has_memory(tensors[0]) else None
            self._in_place[slot] = bool(known) and are_adjacent(tensors)
            return self.gather(slot, operand)
        if slot not in self._scratch:
            self._scratch[slot] = tensors[0].new_empty(self._room)
        joined = self._scratch[slot][: self.size]
        if slot not in self._parts:  # Views are slow to make.
            pairs = zip(joined.split(self.sizes), tensors, strict=True)
            self._parts[slot] = [
                part.as_strided(tensor.shape, tensor.stride()) for part, tensor in pairs
            ]
        torch._foreach_copy_(self._parts[slot], tensors)
        return joined

    def scatter(self, slot: int, operand: Operand) -> None:
        if not self._in_place[slot]:
            torch._foreach_copy_(
                [operand.data[index] for index in self.members], self._parts[slot]
            )


def packs_of(job: Job) -> tuple[list[Pack], Sequence[int]]:
    """The job's packs, and the parameters that are in none."""
    sizes, batch = job.sizes, job.batch
    if "packs" in batch.cache and sizes is batch.sizes:
        kept: tuple[list[Pack], Sequence[int]] = batch.cache["packs"]
        return kept
    small = [index for index, size in enumerate(sizes) if 0 < size < SMALL_TENSOR]
    if (
        len(small) < 2
        or sizes is not batch.sizes
        or batch.rule.shaped
        and len(small) < len(sizes)
    ):
        return [], range(len(sizes))
    limit = _CPU_PACK if batch.device.type == "cpu" else DEVICE_PIECE
    runs = [
        small[members]
        for members, _, _ in pieces([sizes[index] for index in small], limit)
    ]
    room, scratch = (
        max(sum(sizes[index] for index in run) for run in runs),
        dict[int, Tensor](),
    )
    found = [Pack(job, run, scratch, room) for run in runs], sorted(
        set(range(len(sizes))) - set(small)
    )
    batch.cache["packs"] = found
    return found


def packed_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of dense tensors of one dtype that lie side by side, as a pack needs them."""
    joined = torch.cat([flat(tensor) for tensor in tensors])
    parts = joined.split([tensor.numel() for tensor in tensors])
    # Not views: they would share a version counter, and could not be changed apart.
    return [
        joined.new_empty(0).set_(
            joined.untyped_storage(), part.storage_offset(), t.shape, t.stride()
        )
        for part, t in zip(parts, tensors, strict=True)
    ]
