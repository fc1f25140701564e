"""Runs a generated single-tensor or foreach function over a job, piece by piece."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.job import Job
from ..core.operands import PARAM, Operand, Piece, on_cpu, piece_size, pieces
from ..core.rule import Rule
from ..core.scalars import FLOAT32_MAX, mapped_scalars, within_float32
from ..core.storage import Storage
from ..core.strides import flat
from ..core.terms import Steps
from ..stages.sheets import Sheet, sheet_size

ON_DEVICE = "a hyperparameter or the step count is a tensor"
"""In-place code branches on Python numbers."""
_UNLIMITED = 1 << 62


class InPlace:
    """For elementwise equations. `function` takes the hoisted scalars, and for each
    operand one tensor ("single") or a list of them ("foreach")."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function, self.takes_lists = name, function, name == "foreach"

    def obstacle(self, device: torch.device) -> str | None:
        return None

    def capacity(self, rule: Rule, device: torch.device) -> float:
        return math.inf

    def prepare(self, job: Job) -> None:
        """There is nothing to build."""

    def run(self, job: Job) -> Steps | None:
        if job.step.on_device:
            return self.run_stages(job, ON_DEVICE)
        scalars = saturated_scalars(job)
        for _, operands in self.loaded_pieces(job, may_cut=True):
            self.function(scalars, *operands)
        return None

    def run_stages(self, job: Job, reason: str) -> Steps | None:
        """Runs the stages eagerly, where in-place code cannot take the step."""
        # One parameter at a time, they are what "single" stands for.
        job.note_stages(reason, "stages" if self.takes_lists else self.name)
        steps: Steps | None = job.rule.stages.run(job, packed=self.takes_lists)
        return steps

    def loaded_pieces(
        self, job: Job, may_cut: bool
    ) -> Iterator[tuple[Piece, list[Any]]]:
        """Each piece, with its operands in the dtype of the arithmetic. Those that had
        to be converted are stored and freed when the caller asks for the next piece."""
        batch, converted = job.batch, converted_operands(job)
        cut = may_cut and batch.traits.ordinary
        joined = bool(converted) and not on_cpu(batch.device)
        limit = sheet_size(job) if joined else piece_size(batch.device)
        if not cut and on_cpu(batch.device):
            limit = _UNLIMITED
        for piece in pieces(job.sizes, limit, self.takes_lists, cut):
            values: list[Any] = [x and x.data[piece.members] for x in job.operands]
            if joined and len(values[PARAM]) > 1 and any(job.sizes[piece.members]):
                yield from _in_a_sheet(job, piece, values, converted)
                continue
            for operand in job.present if piece.stop else converted:
                values[operand.index] = _load_piece(job, operand, piece)
            given = values if self.takes_lists else [x and x[0] for x in values]
            yield piece, given
            if converted:
                for operand in converted:
                    if operand.is_written:
                        _store_piece(job, operand, piece, values[operand.index])
                given.clear()


def converted_operands(job: Job) -> list[Operand]:
    return [
        operand
        for operand in job.present
        if type(operand.storage) is not Storage
        or operand.storage.dtype is not job.batch.dtype
    ]


def _in_a_sheet(
    job: Job, piece: Piece, values: list[Any], converted: list[Operand]
) -> Iterator[tuple[Piece, list[Any]]]:
    sheet = Sheet(job, range(piece.members.start, piece.members.stop))
    loaded = {operand.index: sheet.load(operand) for operand in converted}
    for operand in converted:
        values[operand.index] = sheet.views(loaded[operand.index], operand)
    yield piece, values
    values.clear()
    loaded = {i: x for i, x in loaded.items() if job.operand(i).is_written}
    while loaded:
        index, joined = loaded.popitem()
        sheet.store(job.operand(index), joined)


def _load_piece(job: Job, operand: Operand, piece: Piece) -> list[Tensor]:
    members, dtype = piece.members, job.batch.dtype
    if piece.stop:
        return [operand.load(members.start, piece.start, piece.stop, dtype)]
    if operand.extra:
        indices = range(members.start, members.stop)
        return [operand.load_whole(member, dtype) for member in indices]
    values = [torch.empty_like(x, dtype=dtype) for x in operand.data[members]]
    torch._foreach_copy_(values, operand.data[members])
    return values


def _store_piece(
    job: Job, operand: Operand, piece: Piece, values: list[Tensor]
) -> None:
    for member, value in enumerate(values, piece.members.start):
        if type(operand.storage) is Storage and not job.batch.traits.ordinary:
            operand.data[member].copy_(value)
        else:
            job.store(operand, member, piece.start, flat(value))


def saturated_scalars(job: Job) -> Any:
    """The job's scalars, with infinity for each that float32 cannot hold."""
    if job.batch.dtype is torch.float32:
        for value in vars(job.scalars).values():
            if type(value) is float and abs(value) > FLOAT32_MAX:
                return mapped_scalars(job.scalars, within_float32)
    return job.scalars
