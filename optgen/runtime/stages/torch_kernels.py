"""Launches a stage as calls of its torch function, eagerly."""

from typing import Any

import torch
from torch import Tensor

from ..core.operands import on_cpu, piece_size
from .kernel_function import Variant, kernel_function
from .launch import Launch, Window
from .packs import Pack, Packs
from .rows import reduce_each


class TorchKernels:
    """The calls of one launch. With `packed`, small tensors share a call."""

    def __init__(self, launch: Launch, packed: bool) -> None:
        self.launch, self.job, self.variant = launch, launch.job, Variant.of(launch)
        job, storages = launch.job, self.variant.storages
        self.operands = [s and x for s, x in zip(storages, job.operands, strict=True)]
        self.stochastic = any(storage and storage.stochastic for storage in storages)
        self.varying = any(
            isinstance(x, Tensor) and x.numel() > 1 for x in launch.scalars
        )
        """Whether some scalar differs between the parameters."""
        self.per_parameter = self.varying or any(
            window and not window.reduced for window in launch.results
        )
        self.packed = (
            packed
            and job.batch.traits.ordinary
            and not self.stochastic
            # On the CPU, scalars for each element would cost more than packs save.
            and not (self.per_parameter and on_cpu(job.batch.device))
        )

    def run(self) -> None:
        job, launch = self.job, self.launch
        packs: list[Pack] = []
        alone: Any = range(len(job.sizes))
        if self.packed and job.sizes is job.batch.sizes:
            packs, alone = self.packs().divided
        for pack in packs:
            self._run_pack(pack)
        may_cut = (
            launch.stage.stores and not launch.inputs and job.batch.traits.ordinary
        )
        limit = self.piece_limit() if may_cut and not launch.stage.draws else None
        for member in alone:
            size = job.sizes[member]
            for start in range(0, size, limit or max(size, 1)):
                self._run_piece(member, start, min(start + (limit or size), size))

    def packs(self) -> Packs:
        """On a device, scratch that every batch kept would add up to the model's size."""
        batch = self.job.batch
        return batch.memo(Packs) if on_cpu(batch.device) else Packs(batch)

    def piece_limit(self) -> int | None:
        """The most elements in a call, which bounds its temporaries."""
        return piece_size(self.job.batch.device, rounded=self.stochastic)

    def call(
        self, variant: Variant, data: Any, extras: Any, inputs: Any, *rest: Any
    ) -> list[Tensor]:
        return kernel_function(variant)(data, extras, inputs, *rest, self.job.skip)

    def scalars_of(self, member: int) -> Any:
        dtype = self.variant.dtype
        return [
            x.reshape(-1)[member % x.numel()].to(dtype) if isinstance(x, Tensor) else x
            for x in self.launch.scalars
        ]

    def inputs_of(self, members: slice) -> list[Tensor | None]:
        """The windows' values for each element of these parameters."""
        dtype = self.variant.dtype
        return [w and _expanded(w, members, dtype) for w in self.launch.inputs]

    def _run_piece(self, member: int, start: int, stop: int) -> None:
        job, members = self.job, slice(member, member + 1)
        parts = [
            x.flat_parts(member, start, stop) if x else (None, None)
            for x in self.operands
        ]
        counters = job.first_counters[member] + start if self.stochastic else None
        data, extras = map(list, zip(*parts, strict=True))
        inputs, scalars = self.inputs_of(members), self.scalars_of(member)
        values = self.call(self.variant, data, extras, inputs, scalars, counters)
        for op, window, value in self._with_windows(values):
            window.rows[members] = _reduced(value, op, window).view(1, -1)

    def _run_pack(self, pack: Pack) -> None:
        parts = [pack.gather(x) if x else (None, None) for x in self.operands]
        data, extras = map(list, zip(*parts, strict=True))
        if self.varying:
            rows = self.launch.scalar_table(self.variant.dtype)[pack.indices].T
            columns = rows.repeat_interleave(pack.lengths, dim=1, output_size=pack.size)
            scalars = [column.contiguous().detach() for column in columns]
        else:
            scalars = self.scalars_of(0)
        inputs = self.inputs_of(slice(pack.members[0], pack.members[-1] + 1))
        draws = self.launch.stage.draws
        variant = self.variant._replace(reduces=not self.per_parameter, indexed=draws)
        inputs += [pack.places] if draws else []
        values = self.call(variant, data, extras, inputs, scalars, None)
        for index in self.launch.stage.written(self.job.scalars.switches):
            if operand := self.operands[index]:
                pack.scatter(operand)
        for op, window, value in self._with_windows(values):
            if not window.reduced:
                value = reduce_each(value.split(pack.sizes), op)
            rows = _reduced(value, op, window).view(len(pack.members), -1)
            window.rows[pack.indices] = rows.to(window.rows.dtype)

    def _with_windows(self, values: list[Tensor]) -> list[tuple[str, Window, Tensor]]:
        """Each result of a call, with the reduction that it awaits and its place."""
        pairs = zip(self.launch.stage.outputs, self.launch.results, strict=False)
        wanted = [(output, window) for output, window in pairs if window]
        return [
            (output.reduction, window, value)
            for (output, window), value in zip(wanted, values, strict=True)
        ]


def _expanded(window: Window, members: slice, dtype: torch.dtype) -> Tensor:
    rows = window.rows[members].to(dtype).view(-1, 1, window.inner)
    return rows.expand(-1, window.reduced, -1).reshape(-1).contiguous()


def _reduced(value: Tensor, op: str, window: Window) -> Tensor:
    """A kernel's summands reduced along a window. A whole reduction is done already."""
    if window.reduced > 1:
        value = getattr(value.reshape(-1, window.reduced, window.inner), op)(1)
    return value.contiguous()
