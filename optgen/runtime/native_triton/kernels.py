"""Stages as Triton: one launch for a whole batch, over tables of pointers.

Nothing here is atomic, so replicas that get the same gradients stay the same.
"""

import functools
import importlib
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..core.job import Job
from ..core.operands import Operand
from ..core.storage import FLOATS
from ..core.uploads import is_capturing, upload, upload_by_value
from ..stages.launch import Action, Launch, Window
from ..stages.segments import reduce_segments
from .programs import TRITON_TILE, TritonProgram, triton_kernel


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


def launch_program(
    program: TritonProgram, tiles: int, arguments: list[Any], device: torch.device
) -> None:
    if device.type == "cpu":
        triton_kernel(program, True)[tiles,](*arguments)
        return
    with torch.cuda.device(device):
        triton_kernel(program, False)[tiles,](*arguments, **compile_options(program))


def compile_options(program: TritonProgram) -> dict[str, Any]:
    codes = any(storage and storage.blockwise for storage in program.storages)
    return {
        # Each thread then has 128 bits of the narrowest operand.
        "num_warps": 4 if codes else 8,
        # Stages recompute what they share, and must get the same bits each time.
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
    }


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


def _as_pointer(rows: Tensor) -> Tensor:
    """The kernels take bfloat16 as int16, and round to it themselves."""
    return rows.view(torch.int16) if rows.dtype is torch.bfloat16 else rows


def _input_arguments(window: Window | None, dtype: torch.dtype) -> list[Any]:
    if window is None:
        return [None, None, None]
    if window.reduced > 1:
        return [window.rows.to(dtype), window.reduced, window.inner]
    rows = window.rows if window.rows.dtype in FLOATS else window.rows.to(dtype)
    return [_as_pointer(rows), None, None]


def _scalar_arguments(value: Any, device: torch.device) -> list[Any]:
    """A float, or a tensor and its stride from one parameter to the next."""
    if not isinstance(value, Tensor):
        return [float(value), None]
    value = value.to(device, non_blocking=True).reshape(-1)
    return [value, value.stride(0) if len(value) > 1 else 0]


def _output_buffer(window: Window, size: int, tiles: int) -> Tensor:
    """Where a kernel leaves a value for each tile, or one for each element."""
    if window.reduced == 1:
        return _as_pointer(window.rows)
    return window.rows.new_empty(len(window.rows) * size if window.reduced else tiles)


def _finish_output(parts: Tensor, window: Window, op: str, tables: _Tables) -> None:
    if window.reduced > 1:
        parts = parts.view(-1, window.reduced, window.inner)
        getattr(torch, op)(parts, 1, out=window.rows.view(-1, window.inner))
    elif not window.reduced:
        window.rows.copy_(reduce_segments(parts, tables.tile_counts, op).view(-1, 1))


def _launch_stage(source: str, launch: Launch, tables: _Tables) -> None:
    job, stage, batch = launch.job, launch.stage, launch.job.batch
    written = stage.written(job.scalars.switches)
    touched = {*stage.reads, *written}
    operands = [x if x and x.index in touched else None for x in job.operands]
    draws = any(x.storage.stochastic for x in job.present if x.index in written)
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

    storages = tuple(operand.storage if operand else None for operand in operands)
    types = tuple(map(type, arguments))
    program = TritonProgram(
        source, stage.index, batch.dtype, launch.switches, storages, types
    )
    launch_program(program, tables.tiles, arguments, batch.device)
    if stage.stores:
        job.mark_written()
    for output, window, parts in zip(
        stage.outputs, launch.results, buffers, strict=False
    ):
        if window and parts is not None:
            op = "amax" if output.action is Action.AMAX else "sum"
            _finish_output(parts, window, op, tables)


class TritonKernels:
    """Launches the stages of one batch."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._tables: _Tables | None = None

    def prepare(self, job: Job) -> None:
        """Kernels compile at their first launch."""

    def launch(self, launch: Launch) -> None:
        if any(launch.job.sizes):
            _launch_stage(self._source, launch, self._tables_for(launch.job))

    def _tables_for(self, job: Job) -> _Tables:
        # A graph fills tables of its own at each replay: the batch's may be freed
        # before it, and its own hold nothing until then.
        if is_capturing(job.batch.device):
            return _Tables(job, upload_by_value)
        if self._tables is None or self._tables.made_for != job.sizes:
            self._tables = _Tables(job, upload)
        return self._tables
