"""Stages as Triton: one launch for a whole batch, over tables of pointers.

Nothing here is atomic, so replicas that get the same gradients stay the same.
"""

import functools
import importlib
import math
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .capture import is_capturing, upload_by_value
from .jobs import Job, Operand
from .precision import FLOATS
from .stacks import upload
from .staged import Launch, Window
from .triton_programs import TRITON_TILE, Program, triton_kernel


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
    program: Program, tiles: int, arguments: list[Any], device: torch.device
) -> None:
    if device.type == "cpu":
        triton_kernel(program, True)[tiles,](*arguments)
        return
    with torch.cuda.device(device):
        triton_kernel(program, False)[tiles,](*arguments, **compile_options(program))


def compile_options(program: Program) -> dict[str, Any]:
    codes = any(form and form.dtype is torch.int8 for form in program.formats)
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
        firsts = [0, *accumulate(-(-size // TRITON_TILE) for size in job.sizes)]
        self.made_for, self.tiles = job.sizes, firsts[-1]
        self.sizes, self.firsts = self.send(job.sizes), self.send(firsts)
        self.sent: dict[int, tuple[list[int], Tensor]] = {}

    def addresses(self, slot: int, operand: Operand) -> Tensor:
        """Those of the data, then of the extra tensors; sent again only if changed."""
        values = [*operand.addresses(), *map(Tensor.data_ptr, operand.extra or ())]
        if slot not in self.sent or self.sent[slot][0] != values:
            self.sent[slot] = values, self.send(values)
        return self.sent[slot][1]


def _tables_of(job: Job) -> _Tables:
    # A graph fills tables of its own at each replay: the batch's may be freed
    # before it, and its own hold nothing until then.
    if is_capturing(job.batch.device):
        return _Tables(job, upload_by_value)
    tables: _Tables | None = job.batch.cache.get(_Tables)
    if tables is None or tables.made_for != job.sizes:
        tables = job.batch.cache[_Tables] = _Tables(job, upload)
    return tables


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


def _finish_output(parts: Tensor, window: Window, amax: bool, firsts: Tensor) -> None:
    if window.reduced > 1:
        parts = parts.view(-1, window.reduced, window.inner)
        reduce = torch.amax if amax else torch.sum
        reduce(parts, 1, out=window.rows.view(-1, window.inner))
    elif not window.reduced:
        how, empty = ("max", -math.inf) if amax else ("sum", 0.0)
        parts = torch.segment_reduce(
            parts, how, offsets=firsts, unsafe=True, initial=empty
        )
        window.rows.copy_(parts.view(-1, 1))


def _launch_stage(source: str, launch: Launch, tables: _Tables) -> None:
    job, stage, batch = launch.job, launch.stage, launch.job.batch
    wanted = filter(launch.wanted, stage.outputs)
    stores = [output.where for output in wanted if output.action == "store"]
    stored = [x for slot, x in enumerate(job.operands) if x and slot in stores]
    touched = {*stage.reads, *stores}
    operands = [x if slot in touched else None for slot, x in enumerate(job.operands)]
    results = zip(stage.outputs, launch.results, strict=True)
    made = [(x, window) for x, window in results if x.action != "store"]
    buffers = [w and _output_buffer(w, job.sizes[0], tables.tiles) for _, w in made]

    # In the order of the entry point's arguments, with None for what is absent.
    arguments: list[Any] = [len(job.sizes), tables.sizes, tables.firsts]
    arguments.append(job.keys if any(x.format.dither for x in stored) else None)
    arguments.append(job.skip if stored else None)
    arguments += [x and tables.addresses(slot, x) for slot, x in enumerate(operands)]
    arguments += [x for w in launch.inputs for x in _input_arguments(w, batch.dtype)]
    arguments += [x for s in launch.scalars for x in _scalar_arguments(s, batch.device)]
    arguments += buffers

    switches = tuple(bool(job.scalars.switches[i]) for i in stage.switches)
    formats = tuple(operand.format if operand else None for operand in operands)
    types = tuple(map(type, arguments))
    program = Program(source, stage.index, batch.dtype, switches, formats, types)
    launch_program(program, tables.tiles, arguments, batch.device)
    for (output, window), parts in zip(made, buffers, strict=True):
        if window and parts is not None:
            _finish_output(parts, window, output.action == "amax", tables.firsts)
    torch.autograd.graph.increment_version([t for x in stored for t in x.data])


class TritonKernels:
    def __init__(self, source: str) -> None:
        self.source = source

    def __call__(self, launch: Launch) -> None:
        if any(launch.job.sizes):
            _launch_stage(self.source, launch, _tables_of(launch.job))
