"""Loads and stores many tensors' elements at once, on a device where launches are dear."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.job import Job
from ..core.operands import COPIED_PIECE, ROUNDED_PIECE, Operand
from ..core.storage import Storage
from ..core.uploads import upload
from .rows import ROW, Rows, views_like


def sheet_size(job: Job) -> int:
    if any(type(operand.storage) is not Storage for operand in job.present):
        return ROUNDED_PIECE
    # A step with totals makes about three passes, each with launches of its own.
    return 3 * COPIED_PIECE if job.rule.totals else COPIED_PIECE


class Sheet(Rows):
    """Some of a job's parameters, in whose layout any operand can be loaded."""

    def __init__(self, job: Job, members: Sequence[int]) -> None:
        super().__init__([job.sizes[member] for member in members], job.batch.device)
        self.job, self.members = job, members

    @functools.cached_property
    def indices(self) -> Tensor:
        return upload(self.members, torch.int64, self.device)

    def places(self) -> Tensor:
        """Each element's index in its own tensor, in rows."""
        everywhere = torch.arange(self.size, device=self.device).view(-1, ROW)
        return everywhere - self.column(self._starts_on_device)

    def views(self, joined: Tensor, operand: Operand) -> list[Tensor]:
        return views_like(joined, self.starts, self._own(operand.data))

    def load(self, operand: Operand) -> Tensor:
        """The operand, flat, in the dtype of the arithmetic."""
        dtype = self.job.batch.dtype
        if operand.extra is None:
            return self._gathered(operand.data, self._bounds, dtype)
        data, extra = (self._gathered(*part) for part in self._parts(operand))
        return operand.storage.decode(data, extra, dtype)

    def store(self, operand: Operand, values: Tensor) -> None:
        """The inverse of `load`. It may overwrite the gaps of `values`."""
        job, storage = self.job, operand.storage
        if storage.blockwise:
            self.clear_gaps(values)
        counter: Tensor | int = 0
        if storage.stochastic:
            firsts = job.first_counters[:, operand.index].index_select(0, self.indices)
            counter = self.column(firsts - self._starts_on_device)
        results = storage.encode(values, counter)
        for (column, bounds), new in zip(self._parts(operand), results, strict=False):
            assert new is not None
            if job.skip is not None:
                old = self._gathered(column, bounds, new.dtype)
                new = torch.where(job.skip, old, new)
            targets = self._own(column)
            torch._foreach_copy_(targets, views_like(new, bounds[:-1], targets))

    @functools.cached_property
    def _starts_on_device(self) -> Tensor:
        return upload(self.starts, torch.int64, self.device)

    @property
    def _bounds(self) -> list[int]:
        return [*self.starts, self.size]

    def _own(self, column: list[Tensor]) -> list[Tensor]:
        return [column[member] for member in self.members]

    def _parts(self, operand: Operand) -> list[tuple[list[Tensor], list[int]]]:
        """The data and any extra tensors, with where each starts and the last ends."""
        parts = [(operand.data, self._bounds)]
        if operand.extra is not None:
            bounds = [operand.storage.extra_range(0, x).stop for x in self._bounds]
            parts.append((operand.extra, bounds))
        return parts

    def _gathered(
        self, column: list[Tensor], bounds: list[int], dtype: torch.dtype | None = None
    ) -> Tensor:
        sources = self._own(column)
        joined = sources[0].new_empty(bounds[-1], dtype=dtype)
        torch._foreach_copy_(views_like(joined, bounds[:-1], sources), sources)
        return joined
