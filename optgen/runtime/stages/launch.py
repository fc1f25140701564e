"""What a stage is, and what a kernel is told in order to run one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.job import Job
from ..core.scalars import Value, within_float32
from ..core.uploads import upload


class Action(StrEnum):
    """What becomes of a value that a kernel computes for each element."""

    STORE = "store"
    KEEP = "keep"
    """It goes to torch's matrix operations."""
    SUM = "sum"
    MEAN = "mean"
    AMAX = "amax"


class Output(NamedTuple):
    action: Action
    operand: int = 0
    """Which operand a store writes."""
    dim: int | str | None = None
    """The spec's `dim` of a reduction; None reduces everything."""
    dtype: torch.dtype | None = None
    """The dtype of a kept value, if it is not that of the arithmetic."""
    switch: int | None = None
    """The switch that must be on for it to be made."""

    def is_wanted(self, switches: Sequence[Value]) -> bool:
        return self.switch is None or bool(switches[self.switch])

    @property
    def reduction(self) -> str:
        """torch's function that joins its terms. A mean is divided later."""
        return "amax" if self.action is Action.AMAX else "sum"


@dataclass(frozen=True, eq=False)
class Stage:
    """One pass over the elements. Either all of its outputs are stores, or none is."""

    index: int
    function: Callable[..., tuple[Tensor, ...]]
    """Its arithmetic, in torch's operations."""
    reads: tuple[int, ...]
    """Indices of operands."""
    outputs: tuple[Output, ...]
    switches: tuple[int, ...] = ()
    draws: bool = False
    """Whether it makes random numbers. Its function then takes the elements' indices."""
    copies_gradient: bool = False
    """Whether all that it does is to hand the glue the gradient, times its factor."""

    @functools.cached_property
    def stores(self) -> bool:
        return self.outputs[0].action is Action.STORE

    def written(self, switches: Sequence[Value]) -> list[int]:
        """The indices of the operands that it stores."""
        wanted = (output for output in self.outputs if output.is_wanted(switches))
        return [output.operand for output in wanted] if self.stores else []


class Window(NamedTuple):
    """A value that passes between a kernel and torch: a contiguous tensor with a row
    for each parameter.

    Element `i` of a parameter meets place `i // (reduced * inner) * inner + i % inner`
    of its row. A reduction of everything has one place, and `reduced` 0.
    """

    rows: Tensor
    reduced: int
    inner: int


class Launch(NamedTuple):
    """One stage of one job. A kernel adds its reductions into the `results`."""

    job: Job
    stage: Stage
    scalars: Sequence[Value]
    inputs: Sequence[Window | None] = ()
    results: Sequence[Window | None] = ()
    """For each output that is no store; None where it is not wanted."""

    @property
    def switches(self) -> tuple[bool, ...]:
        """Those of the stage."""
        return tuple(bool(self.job.scalars.switches[i]) for i in self.stage.switches)

    def scalar_table(self, dtype: torch.dtype) -> Tensor:
        """The scalars on the device: one row for all parameters, or a row for each."""
        device = self.job.batch.device
        if not self.job.step.group.get("capturable"):
            floats = [0.0 if isinstance(x, Tensor) else x for x in self.scalars]
            table = upload([floats], dtype, device)
        else:  # A captured graph cannot copy from the host.
            table = torch.empty(1, len(self.scalars), dtype=dtype, device=device)
            for column, value in enumerate(self.scalars):
                if not isinstance(value, Tensor):
                    wide = dtype is torch.float64
                    table[:, column].fill_(value if wide else within_float32(value))
        tensors = [(i, x) for i, x in enumerate(self.scalars) if isinstance(x, Tensor)]
        if any(value.numel() > 1 for _, value in tensors):
            table = table.repeat(len(self.job.sizes), 1)
        for column, value in tensors:
            table[:, column] = value.reshape(-1)
        return table


Kernels = Callable[[Launch], None]
