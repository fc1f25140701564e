"""Launches a stage eagerly on a device, in few launches and bounded memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..core.operands import Operand, pieces
from ..core.scalars import Value
from .kernel_function import Variant
from .launch import Action, Launch, Output, Window
from .rows import ROW
from .sheets import Sheet, sheet_size


class SheetKernels:
    """For a stage that knows no axes. With `packed`, tensors share a call."""

    def __init__(self, launch: Launch, packed: bool) -> None:
        self.launch, self.job, self.packed = launch, launch.job, packed
        self.variant = Variant.of(launch)
        self.zero = torch.zeros(
            (), dtype=self.variant.dtype, device=self.job.batch.device
        )
        self.scalars = [
            x.to(self.zero).reshape(-1).squeeze(0) if isinstance(x, Tensor) else x
            for x in launch.scalars
        ]
        """Numbers, 0-d tensors, and vectors with a value for each parameter."""
        self.read = [self.job.operands[index] for index in launch.stage.reads]

    def run(self) -> None:
        sizes = self.job.sizes
        # Neighbours of one size share the launch of a reduction.
        order = sorted((i for i, n in enumerate(sizes) if n), key=sizes.__getitem__)
        limit = sheet_size(self.job)
        for run, start, stop in pieces([sizes[i] for i in order], limit, self.packed):
            first, *others = order[run]
            if others:
                self._run_sheet(Sheet(self.job, order[run]))
            else:
                self._run_range(first, start, stop or sizes[first])

    def _run_sheet(self, sheet: Sheet) -> None:
        scalars = [
            sheet.column(x.index_select(0, sheet.indices)) if _varies(x) else x
            for x in self.scalars
        ]
        loaded = [sheet.load(x).view(-1, ROW) if x else None for x in self.read]
        if self.launch.stage.draws:
            loaded.insert(0, sheet.places())
        results = self._results(loaded, scalars)
        del loaded
        for output, window, value in results:
            value = value.expand(sheet.size // ROW, ROW).contiguous().view(-1)
            if window is None:
                sheet.store(self._stored(output), value)
            else:
                share = sheet.reduced(value, output.reduction)
                _add_share(output, window, sheet.indices, share)

    def _run_range(self, member: int, start: int, stop: int) -> None:
        scalars = [x[member] if _varies(x) else x for x in self.scalars]
        dtype = self.variant.dtype
        loaded = [x.load(member, start, stop, dtype) if x else None for x in self.read]
        if self.launch.stage.draws:
            loaded.insert(0, torch.arange(start, stop, device=self.zero.device))
        results = self._results(loaded, scalars)
        del loaded
        for output, window, value in results:
            value = value.expand(stop - start)
            if window is None:
                self.job.store(self._stored(output), member, start, value)
            else:
                share = getattr(value, output.reduction)()
                _add_share(output, window, slice(member, member + 1), share)

    def _results(
        self, loaded: Sequence[Tensor | None], scalars: Sequence[Value]
    ) -> Iterator[tuple[Output, Window | None, Tensor]]:
        """Those that are wanted. None is an operand, which a store may overwrite."""
        stage, zero = self.launch.stage, self.zero
        given = [zero if x is None else x for x in loaded]
        values = stage.function(zero, *given, *scalars, *self.variant.switches)
        windows = self.launch.results or [None] * len(values)
        results = [
            (output, window, x.clone() if _is_among(x, given) else x)
            for output, window, x, wanted in zip(
                stage.outputs, windows, values, self.variant.wanted, strict=True
            )
            if wanted
        ]
        # One at a time, so that each is freed as soon as it is stored.
        return (results.pop() for _ in range(len(results)))

    def _stored(self, output: Output) -> Operand:
        return self.job.operand(output.operand)


def _varies(scalar: Value) -> bool:
    return isinstance(scalar, Tensor) and scalar.ndim > 0


def _is_among(value: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(value is tensor for tensor in tensors)


def _add_share(
    output: Output, window: Window, members: Tensor | slice, share: Tensor
) -> None:
    """A parameter that was cut has a share from each of its pieces."""
    totals = window.rows.view(-1)
    join = torch.maximum if output.action is Action.AMAX else torch.add
    totals[members] = join(totals[members], share)
