"""Turns the compiler's Triton text, and the constants that it reads, into a kernel."""

import functools
import hashlib
import importlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.job import Job
from ..core.storage import Storage
from ..stages.launch import Stage

TRITON_TILE = 2048
_PIECE = 256
"""One element for each thread, and one block of an 8-bit state."""
COMPILE_OPTIONS = {
    "num_warps": 8,
    # With no limit given, ptxas spills a few registers to fit more programs at a time.
    "maxnreg": 255,
    # Stages recompute what they share, and must get the same bits each time.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
}


class TritonProgram(NamedTuple):
    """All that a kernel is specialised on. Its arguments are numbers and addresses of
    fixed types, so it can be compiled before a step has made them."""

    source: str
    stage: int
    dtype: torch.dtype
    switches: tuple[bool, ...]
    storages: tuple[Storage | None, ...]
    """Of each operand that the stage touches."""

    @classmethod
    def of(
        cls, source: str, stage: Stage, job: Job, storages: Sequence[Storage | None]
    ) -> "TritonProgram":
        switches = job.scalars.switches
        touched = {*stage.reads, *stage.written(switches)}
        return cls(
            source,
            stage.index,
            job.batch.dtype,
            tuple(bool(switches[index]) for index in stage.switches),
            tuple(x if index in touched else None for index, x in enumerate(storages)),
        )


def _triton_constants(program: TritonProgram, tl: Any) -> dict[str, Any]:
    storages = program.storages
    roundings = [storage and storage.rounding for storage in storages]
    types = {torch.float64: tl.float64, torch.float32: tl.float32, torch.int8: tl.int8}
    types |= {torch.float16: tl.float16, torch.bfloat16: tl.int16}
    return {
        "TILE": tl.constexpr(TRITON_TILE),
        "PIECE": tl.constexpr(_PIECE),
        "REAL": tl.constexpr(types[program.dtype]),
        "SWITCHES": tl.constexpr(program.switches),
        "TYPES": tl.constexpr(tuple(x and types[x.dtype] for x in storages)),
        "DITHERED": tl.constexpr(tuple(bool(x and x.stochastic) for x in storages)),
        "MASTER": tl.constexpr(tuple(x == "master" for x in roundings)),
        "KAHAN": tl.constexpr(tuple(x == "kahan" for x in roundings)),
    }


@functools.cache
def triton_kernel(program: TritonProgram, interpreted: bool) -> Any:
    """The program as a function of Triton's."""
    text, tl = program.source, importlib.import_module("triton.language")
    names = _triton_constants(program, tl)
    names |= {"__name__": "optgen_triton", "INTERPRETED": interpreted}
    file = f"<optgen_triton_{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton compiles a function from its source, which it asks `inspect` for.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), names)  # noqa: S102
    function = names[f"stage_{program.stage}"]
    code = function.__code__
    return names["entry"](function, code.co_varnames[: code.co_argcount])


def arguments_of(program: TritonProgram, device: torch.device, kind: str) -> list[str]:
    """The names of those of the kind "scalar" or "input" that its kernel takes."""
    names = triton_kernel(program, device.type == "cpu").arg_names
    return [name for name in names if name.startswith(kind)]


def compile_program(program: TritonProgram) -> Any:
    """Triton's compiled kernel, for the current GPU."""
    kernel = triton_kernel(program, False)
    return kernel.warmup(*[0] * len(kernel.arg_names), grid=(1,), **COMPILE_OPTIONS)


@functools.cache
def load_program(program: TritonProgram, device: torch.device) -> None:
    """Does all that may fail before a launch."""
    if device.type == "cpu":
        triton_kernel(program, True)
        return
    with torch.cuda.device(device):
        # To give it a grid builds its launcher and loads it, and launches nothing.
        compile_program(program)[1, 1, 1]


def launch_program(
    program: TritonProgram, tiles: int, arguments: list[Any], device: torch.device
) -> None:
    """A tensor among the `arguments` goes as its address, and None as 0."""
    numbers = [
        x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x
        for x in arguments
    ]
    if device.type == "cpu":
        triton_kernel(program, True)[tiles,](*numbers)
        return
    with torch.cuda.device(device):
        triton_kernel(program, False)[tiles,](*numbers, **COMPILE_OPTIONS)
