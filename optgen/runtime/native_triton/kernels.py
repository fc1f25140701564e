"""Stages as Triton: one launch for a whole batch, over tables of pointers.

Nothing here is atomic, so replicas that get the same gradients stay the same.
"""

import functools
import importlib
import math
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.job import Job, Unbuildable
from ..core.operands import Operand
from ..core.storage import Storage
from ..core.uploads import is_capturing, upload, upload_by_value
from ..stages.launch import Launch, Stage, Window
from .programs import TRITON_TILE, TritonProgram, launch_program, load_program


def triton_on_cpu() -> bool:
    """Whether CPU tensors are to go through Triton's interpreter, in place of C."""
    return os.environ.get("OPTGEN_CPU_KERNELS") == "triton"


@functools.cache
def triton_obstacle(device_type: str) -> str | None:
    try:
        triton = importlib.import_module("triton")
        if device_type == "cpu":
            importlib.import_module("triton.runtime.interpreter")
        elif tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            return f"it needs Triton 3.6 or later, not {triton.__version__}"
        elif triton.knobs.runtime.interpret:
            return "with TRITON_INTERPRET set, its kernels take CPU tensors only"
        elif triton.runtime.driver.active.get_current_target().backend != "cuda":
            return "its Triton kernels are for NVIDIA's GPUs"
    except Exception as error:  # noqa: BLE001
        # Triton builds its driver with the machine's C compiler, and fails in many ways.
        return f"Triton cannot start ({error})"
    return None


class _Tables:
    """A batch's sizes, each tensor's first tile and its addresses, on the device."""

    def __init__(self, job: Job, send: Callable[..., Tensor]) -> None:
        self.send = functools.partial(send, dtype=torch.int64, device=job.batch.device)
        counts = [-(-size // TRITON_TILE) for size in job.sizes]
        firsts = [0, *accumulate(counts)]
        self.made_for, self.tiles = job.sizes, firsts[-1]
        self.sizes, self.firsts = self.send(job.sizes), self.send(firsts)
        self.tile_counts = self.send(counts)
        self.sent: dict[int, tuple[list[int], Tensor]] = {}

    def addresses(self, operand: Operand) -> Tensor:
        """Those of the data, then of the extra tensors; sent again only if changed."""
        index = operand.index
        values = list(map(Tensor.data_ptr, operand.data + (operand.extra or [])))
        if index not in self.sent or self.sent[index][0] != values:
            self.sent[index] = values, self.send(values)
        return self.sent[index][1]


def _input_arguments(window: Window | None, dtype: torch.dtype) -> list[Any]:
    """The rows, their pitch in bytes, and their item size if they are not broadcast;
    then the lengths of the outer and inner runs, each with its inverse."""
    rows, reduced, inner = window or (None, 1, 1)
    runs = [x for n in (reduced * inner, inner) for x in (n, (2**63 - 1) // n)]
    if rows is None:
        return [None, 0, 0, *runs]
    if reduced > 1 or rows.dtype is not torch.bfloat16:
        rows = rows.to(dtype)
    size = rows.element_size()
    return [rows, rows.shape[1] * size, size if reduced == 1 else 0, *runs]


def _scalar_arguments(value: Any, device: torch.device) -> list[Any]:
    """A float; or a tensor, and its stride from one parameter to the next."""
    if not isinstance(value, Tensor):
        return [float(value), None, 0]
    value = value.to(device, torch.float64, non_blocking=True).reshape(-1)
    return [0.0, value, value.stride(0) if len(value) > 1 else 0]


def _output_buffer(window: Window, size: int, tiles: int) -> Tensor:
    """Where a kernel leaves a value for each tile, or one for each element."""
    if window.reduced == 1:
        return window.rows
    return window.rows.new_empty(len(window.rows) * size if window.reduced else tiles)


def _finish_output(parts: Tensor, window: Window, op: str, tables: _Tables) -> None:
    if window.reduced > 1:
        parts = parts.view(-1, window.reduced, window.inner)
        getattr(torch, op)(parts, 1, out=window.rows.view(-1, window.inner))
    elif not window.reduced:
        name, initial = ("max", -math.inf) if op == "amax" else ("sum", 0.0)
        # To check the lengths would wait for the device.
        whole = torch.segment_reduce(
            parts, name, lengths=tables.tile_counts, unsafe=True, initial=initial
        )
        window.rows.copy_(whole.view(-1, 1))


def _launch_stage(source: str, launch: Launch, tables: _Tables) -> None:
    job, stage, batch = launch.job, launch.stage, launch.job.batch
    storages = [x.storage if x else None for x in job.operands]
    program = TritonProgram.of(source, stage, job, storages)
    operands = [s and x for s, x in zip(program.storages, job.operands, strict=True)]
    draws = stage.stores and any(x and x.stochastic for x in program.storages)
    buffers = [
        w and _output_buffer(w, job.sizes[0], tables.tiles) for w in launch.results
    ]

    # In the order of the entry point's arguments, with None for what is absent.
    arguments: list[Any] = [len(job.sizes), tables.sizes, tables.firsts]
    arguments.append(job.random_keys if draws else None)
    arguments.append(job.skip if stage.stores else None)
    arguments += [operand and tables.addresses(operand) for operand in operands]
    arguments += [x for w in launch.inputs for x in _input_arguments(w, batch.dtype)]
    arguments += [x for s in launch.scalars for x in _scalar_arguments(s, batch.device)]
    arguments += buffers

    launch_program(program, tables.tiles, arguments, batch.device)
    if stage.stores:
        job.mark_written()
    for output, window, parts in zip(
        stage.outputs, launch.results, buffers, strict=False
    ):
        if window and parts is not None:
            _finish_output(parts, window, output.reduction, tables)


class Build(NamedTuple):
    """A kernel that a step may launch, with all the storages of a job that does."""

    stage: Stage
    storages: Sequence[Storage | None]
    program: TritonProgram


class TritonKernels:
    """Launches the stages of one batch."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._prepared: Any = None
        self._tables: _Tables | None = None
        self._captured: list[_Tables] = []

    def prepare(self, job: Job) -> None:
        """Builds all that a step with these switches may launch, at any step count."""
        switches = job.scalars.switches
        # An input may come in another dtype at each step.
        needed = switches, job.batch.kernel_storages
        if needed == self._prepared:
            return
        builds = [
            Build(stage, storages, TritonProgram.of(self.source, stage, job, storages))
            for stage in job.rule.stages.each
            if any(output.is_wanted(switches) for output in stage.outputs)
            for storages in job.batch.kernel_storages
        ]
        try:
            self.build(job, builds)
        except (Unbuildable, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # Triton's compiler, its driver and their C compiler raise what they like.
            raise Unbuildable(f"a Triton kernel failed: {error!r}") from error
        self._prepared = needed

    def build(self, job: Job, builds: list[Build]) -> None:
        for build in builds:
            load_program(build.program, job.batch.device)

    def launch(self, launch: Launch) -> None:
        if any(launch.job.sizes):
            _launch_stage(self.source, launch, self._tables_for(launch.job))

    def _tables_for(self, job: Job) -> _Tables:
        # A graph fills tables of its own at each replay: the batch's may be replaced
        # before it, and its own hold nothing until then.
        if is_capturing(job.batch.device):
            self._captured.append(_Tables(job, upload_by_value))
            return self._captured[-1]
        if self._tables is None or self._tables.made_for != job.sizes:
            self._tables = _Tables(job, upload)
        return self._tables
