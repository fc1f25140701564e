"""Turns the compiler's Triton text, and the constants that it reads, into a kernel."""

import functools
import hashlib
import importlib
import linecache
from typing import Any, NamedTuple

import torch

from ..core.storage import Storage

TRITON_TILE = 2048


class TritonProgram(NamedTuple):
    """What a kernel is specialised on, besides the dtypes of its tensor arguments."""

    source: str
    stage: int
    dtype: torch.dtype
    switches: tuple[bool, ...]
    storages: tuple[Storage | None, ...]
    """Of each operand that the stage touches."""
    argument_types: tuple[type, ...]


def _triton_constants(program: TritonProgram, tl: Any) -> dict[str, Any]:
    storages = program.storages
    roundings = [storage and storage.rounding for storage in storages]
    types = {torch.float64: tl.float64, torch.float32: tl.float32, torch.int8: tl.int8}
    types |= {torch.float16: tl.float16, torch.bfloat16: tl.int16}
    return {
        "TILE": tl.constexpr(TRITON_TILE),
        "REAL": tl.constexpr(types[program.dtype]),
        "SWITCHES": tl.constexpr(program.switches),
        "TYPES": tl.constexpr(tuple(x and types[x.dtype] for x in storages)),
        "DITHERED": tl.constexpr(tuple(bool(x and x.stochastic) for x in storages)),
        "MASTER": tl.constexpr(tuple(x == "master" for x in roundings)),
        "KAHAN": tl.constexpr(tuple(x == "kahan" for x in roundings)),
    }


@functools.cache
def triton_kernel(program: TritonProgram, interpreted: bool) -> Any:
    """The program as a function of Triton's, which compiles at its first launch."""
    text, tl = program.source, importlib.import_module("triton.language")
    names = _triton_constants(program, tl)
    names |= {"__name__": "optgen_triton", "INTERPRETED": interpreted}
    file = f"<optgen_triton_{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton compiles a function from its source, which it asks `inspect` for.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), names)  # noqa: S102
    types = [{int: tl.int64, float: tl.float64}.get(t) for t in program.argument_types]
    return names["entry"](names[f"stage_{program.stage}"], types)
