"""Wraps a stage's arithmetic in the loads and stores that one kind of launch needs.

Each program of the grid works on one tile of one tensor.
"""

import functools
import hashlib
import linecache
from typing import Any, NamedTuple

import torch

from .precision import Format
from .rule import Stage
from .triton_sources import (
    TRITON_COMPILED,
    TRITON_INTERPRETED,
    TRITON_MATH,
    TRITON_TILES,
)

TRITON_TILE = 2048
_TRITON_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
}
_ANNOTATIONS: dict[type, str] = {int: ": tl.int64", float: ": tl.float64"}


class Program(NamedTuple):
    """All that a Triton kernel is specialised on."""

    source: str
    stage: Stage
    dtype: torch.dtype
    switches: tuple[bool, ...]
    formats: tuple[Format | None, ...]
    """Of each operand that the stage touches."""
    inputs: tuple[torch.dtype | str | None, ...]
    """The dtype of one with a value for each element, or "window"."""
    outputs: tuple[torch.dtype | str | None, ...]
    """Each is "store", "sum" or "amax" of a tile, or the dtype to keep the values in."""
    arguments: tuple[tuple[str, type], ...]
    """The kernel's, with their Python types."""


class _TileText:
    """The lines for one tile, and the addresses of the tensors that it is a part of."""

    def __init__(self, program: Program) -> None:
        self.program, self.kinds = program, dict(program.arguments)
        self.addresses: dict[str, str] = {}
        stage = program.stage
        values = [
            *map(self._operand, stage.reads),
            *map(self._input, range(len(program.inputs))),
            *(self._scalar(name) for name in self.kinds if name.startswith("scalar_")),
            *map(str, program.switches),
        ]
        self.lines = [
            "i = start + tl.arange(0, TILE)",
            f"results = stage_{stage.index}({', '.join(values)})",
            *(self._output(j, kind) for j, kind in enumerate(program.outputs) if kind),
        ]

    def _listed(self, table: str) -> str:
        self.addresses[f"at_{table}"] = f"tl.load({table} + tensor)"
        return f"at_{table}"

    def _row(self, rows: str, dtype: torch.dtype) -> str:
        self.addresses[f"at_{rows}"] = f"{rows} + tensor * size * {dtype.itemsize}"
        return f"at_{rows}"

    @staticmethod
    def _read(address: str, dtype: torch.dtype) -> str:
        return f"widen(read({address}, i, size, {_TRITON_TYPES[dtype]}, WHOLE))"

    def _operand(self, slot: int) -> str:
        form = self.program.formats[slot]
        if form is None:
            return "real(0.0)"
        data = self._listed(f"data_{slot}")
        if form.dtype is torch.int8:
            return f"read_codes({data}, tl.load(extra_{slot} + tensor), i, size, WHOLE)"
        parts = [data, self._listed(f"extra_{slot}")] if form.kahan else [data]
        return " + ".join(self._read(part, form.dtype) for part in parts)

    def _input(self, j: int) -> str:
        kind = self.program.inputs[j]
        if isinstance(kind, torch.dtype):
            return self._read(self._row(f"input_{j}", kind), kind)
        gathered = f"gather(input_{j}, tensor, i, size, reduced_{j}, inner_{j})"
        return gathered if kind else "real(0.0)"

    def _scalar(self, name: str) -> str:
        if self.kinds[name] is float:
            return f"real({name})"
        return f"real(tl.load({name} + tensor * stride_of_{name}))"

    def _output(self, j: int, kind: torch.dtype | str) -> str:
        value = f"results[{j}].to(REAL)"
        if kind == "store":
            return self._store(int(self.program.stage.outputs[j].where or 0), value)
        if isinstance(kind, torch.dtype):
            address = self._row(f"output_{j}", kind)
            return f"write({address}, i, size, nearest({value}, {_TRITON_TYPES[kind]}), WHOLE)"
        return f"tl.store(output_{j} + tl.program_id(0), tile_{kind}({value}, i, size))"

    def _store(self, slot: int, value: str) -> str:
        form = self.program.formats[slot]
        assert form is not None
        data = self._listed(f"data_{slot}")
        noisy = f"{value}, random_bits(tl.load(keys + tensor), {slot}, i)"
        if form.dtype is torch.int8:
            scales = f"tl.load(extra_{slot} + tensor)"
            return f"write_codes({data}, {scales}, start, i, size, {noisy}, WHOLE)"
        stored = _TRITON_TYPES[form.dtype]
        if form.kahan:
            extra = self._listed(f"extra_{slot}")
            return f"write_kahan({data}, {extra}, i, size, {noisy}, {stored}, WHOLE)"
        rounded = f"dithered({noisy}" if form.dither else f"nearest({value}"
        return f"write({data}, i, size, {rounded}, {stored}), WHOLE)"


def _entry_text(program: Program) -> str:
    tile, names = _TileText(program), [name for name, _ in program.arguments]
    typed = (name + _ANNOTATIONS.get(kind, "") for name, kind in program.arguments)
    passed = ", ".join(["tensor", "start", "size", *tile.addresses, *names])
    body = "\n    ".join
    return f"""
@jit
def tile({passed}, WHOLE: tl.constexpr):
    {body(tile.lines)}

@entry(do_not_specialize={names})
def kernel({", ".join(typed)}):
    if {"tl.load(skip)" if "skip" in names else "False"}:
        return
    tensor = owner(firsts, count, tl.program_id(0))
    start = (tl.program_id(0) - tl.load(firsts + tensor)) * TILE
    size = tl.load(sizes + tensor)
    {body(f"{name} = {value}" for name, value in tile.addresses.items())}
    if (start + TILE <= size) & ((({" | ".join(tile.addresses) or "0"}) & 15) == 0):
        tile({passed}, True)
    else:
        tile({passed}, False)
"""


@functools.cache
def triton_kernel(program: Program, interpreted: bool) -> Any:
    """The program as a function of Triton's, which compiles at its first launch."""
    text = "\n".join(
        [
            TRITON_INTERPRETED if interpreted else TRITON_COMPILED,
            f"REAL = tl.constexpr({_TRITON_TYPES[program.dtype]})",
            f"TILE = tl.constexpr({TRITON_TILE})",
            TRITON_MATH,
            TRITON_TILES,
            program.source,
            _entry_text(program),
        ]
    )
    file = f"<optgen_triton_{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton compiles a function from its source, which it asks `inspect` for.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "optgen_triton"}
    exec(compile(text, file, "exec"), namespace)  # noqa: S102
    return namespace["kernel"]
