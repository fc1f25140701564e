"""Stages as Triton: one launch for a whole batch, over tables of pointers.

Nothing here is atomic, so replicas that get the same gradients stay the same.
"""

import functools
import importlib
import math
import os
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .capture import is_capturing, upload_by_value
from .precision import FLOATS, Format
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


class TritonKernels:
    def __init__(self, source: str) -> None:
        self.source = source

    def __call__(self, launch: Launch) -> None:
        if any(launch.job.sizes):
            _TritonCall(launch).run(self.source)


class _TritonCall:
    """The arguments of one launch."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.job = launch, launch.job
        self.device, self.dtype = self.job.batch.device, self.job.batch.dtype
        # A graph fills tables of its own at each replay: the batch's may be freed
        # before it, and its own hold nothing until then.
        self.capturing = is_capturing(self.device)
        self.cache = {} if self.capturing else self.job.batch.cache
        self.arguments: dict[str, Any] = {"count": len(self.job.sizes)}
        self.alive: list[Tensor] = []
        self.written: list[Tensor] = []
        self.unfinished: list[tuple[str, Tensor, Window]] = []
        if self._table("sizes", self.job.sizes):
            counts = (-(-size // TRITON_TILE) for size in self.job.sizes)
            self.cache["tiles"] = [0, *accumulate(counts)]
        self._table("firsts", self.cache["tiles"])
        self.tiles: int = self.cache["tiles"][-1]

    def _table(self, name: str, values: list[int]) -> bool:
        """Passes `values` in the device's memory. True if they had to be sent there."""
        known, table = self.cache.get(("table", name), (None, None))
        if changed := known != values:
            send = upload_by_value if self.capturing else upload
            table = send(values, torch.int64, self.device)
            self.cache["table", name] = values, table
        self.arguments[name] = table
        return changed

    def run(self, source: str) -> None:
        launch, job, stage = self.launch, self.job, self.launch.stage
        outputs = tuple(map(self._output, range(len(stage.outputs))))
        stored = [
            output.where
            for output, kind in zip(stage.outputs, outputs, strict=True)
            if kind == "store"
        ]
        formats = tuple(
            self._operand(slot, slot in stored) for slot in range(len(job.operands))
        )
        inputs = tuple(map(self._input, range(len(launch.inputs))))
        for index, value in enumerate(launch.scalars):
            self._scalar(f"scalar_{index}", value)
        if stored and job.skip is not None:
            self.arguments["skip"] = job.skip
        program = Program(
            source,
            stage,
            self.dtype,
            tuple(bool(job.scalars.switches[i]) for i in stage.switches),
            formats,
            inputs,
            outputs,
            tuple((name, type(value)) for name, value in self.arguments.items()),
        )
        launch_program(program, self.tiles, [*self.arguments.values()], self.device)
        for entry in self.unfinished:
            self._finish(*entry)
        torch.autograd.graph.increment_version(self.written)

    def _operand(self, slot: int, stored: bool) -> Format | None:
        operand = self.job.operands[slot]
        if operand is None or not (stored or slot in self.launch.stage.reads):
            return None
        self._table(f"data_{slot}", operand.addresses())
        if operand.extra:
            self._table(f"extra_{slot}", list(map(Tensor.data_ptr, operand.extra)))
        if stored:
            self.written += operand.data
            if operand.format.dither:
                self.arguments["keys"] = self.job.keys
        return operand.format

    def _input(self, index: int) -> torch.dtype | str | None:
        window = self.launch.inputs[index]
        if window is None:
            return None
        rows = window.rows
        if window.reduced > 1:
            self.arguments[f"input_{index}"] = rows.to(self.dtype)
            self.arguments[f"reduced_{index}"] = window.reduced
            self.arguments[f"inner_{index}"] = window.inner
            return "window"
        self.alive.append(rows := rows if rows.dtype in FLOATS else rows.to(self.dtype))
        self.arguments[f"input_{index}"] = rows.data_ptr()
        return rows.dtype

    def _scalar(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            self.arguments[name] = float(value)
            return
        value = value.to(self.device, non_blocking=True).reshape(-1)
        self.arguments[name] = value
        self.arguments[f"stride_of_{name}"] = value.stride(0) * (len(value) > 1)

    def _output(self, index: int) -> torch.dtype | str | None:
        output, window = self.launch.stage.outputs[index], self.launch.results[index]
        if window is None:
            stored = output.action == "store" and self.launch.wanted(output)
            exists = stored and self.job.operands[int(output.where or 0)]
            return "store" if exists else None
        name, rows = f"output_{index}", window.rows
        action = "amax" if output.action == "amax" else "sum"
        if not window.reduced:
            self.arguments[name] = partials = rows.new_empty(self.tiles)
            self.unfinished.append((action, partials, window))
            return action
        if window.reduced > 1:
            rows = rows.new_empty(len(rows), self.job.sizes[0])
            self.unfinished.append((action, rows, window))
        self.arguments[name] = rows.data_ptr()
        return rows.dtype

    def _finish(self, action: str, parts: Tensor, window: Window) -> None:
        """Reduces what the kernel left: a value for each tile, or for each element."""
        if window.reduced:
            parts = parts.view(-1, window.reduced, window.inner)
            getattr(torch, action)(parts, 1, out=window.rows.view(-1, window.inner))
            return
        reduced = torch.segment_reduce(
            parts,
            action.removeprefix("a"),
            offsets=self.arguments["firsts"],
            unsafe=True,
            initial=-math.inf if action == "amax" else 0.0,
        )
        window.rows.copy_(reduced.view(-1, 1))
