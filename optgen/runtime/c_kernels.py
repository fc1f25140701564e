"""Stages as C: one call for a whole batch, over a table of pointers.

The planner has checked the size, dtype, device and layout of every tensor that gets
here. A stage's tensors are the operands, then its inputs, then its outputs.
"""

import ctypes
import functools
import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .c_build import BuildError, compiler_command, load_library
from .c_sources import C_DRIVER, C_MATH, C_PRELUDE
from .jobs import Job
from .staged import Launch, Window

_FORMAT_CODES = {
    torch.float64: 0,
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.int8: 4,
}
_READ, _WRITE, _SUM, _MAX, _DITHER, _KAHAN, _ZERO = 1, 2, 4, 8, 16, 32, 64
_ACTIONS = {"keep": _WRITE, "sum": _SUM, "mean": _SUM, "amax": _MAX}
_ABSENT = (0, 0, 0, 1, 1, 0, 0)


class _Pool:
    """torch's own OpenMP pool, entered as its compiled code enters it.

    So the C compiler needs no OpenMP, and no second pool fights torch's for the cores.
    """

    forked = False

    @staticmethod
    @functools.cache
    def entry() -> int:
        for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
            try:
                return (
                    ctypes.cast(
                        ctypes.CDLL(str(path)).GOMP_parallel, ctypes.c_void_p
                    ).value
                    or 0
                )
            except (OSError, AttributeError):
                continue
        return 0


if hasattr(os, "register_at_fork"):
    # The pool's threads do not follow a fork, and OpenMP would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: setattr(_Pool, "forked", True))


def _header(dtype: torch.dtype) -> str:
    return ("#define DOUBLE" if dtype is torch.float64 else "") + C_PRELUDE


def _driver(dtype: torch.dtype) -> Any:
    run = load_library(compiler_command(), _header(dtype) + C_DRIVER).run
    run.argtypes = [ctypes.c_void_p]
    return run


_failures: dict[tuple[str, ...], str] = {}


def c_obstacle() -> str | None:
    try:
        command = compiler_command()
    except BuildError as error:
        return str(error)
    if command not in _failures:
        try:
            load_library(command, "int probe(void) { return 0; }")
        except BuildError as error:
            _failures[command] = str(error)
    return _failures.get(command)


class CKernels:
    """The stages of one optimizer, built for one dtype and one setting of the switches."""

    def __init__(self, source: str, job: Job) -> None:
        dtype = job.batch.dtype
        settings = "".join(
            f"#define SWITCH_{i} {int(bool(on))}\n"
            for i, on in enumerate(job.scalars.switches)
        )
        library = load_library(
            compiler_command(), _header(dtype) + C_MATH + settings + source
        )
        self.run = _driver(dtype)
        self.stages = [
            ctypes.cast(library[f"stage_{stage.index}"], ctypes.c_void_p).value or 0
            for stage in job.batch.rule.stages
        ]

    def __call__(self, launch: Launch) -> None:
        job, stage = launch.job, launch.stage
        if (
            job.skip is not None
            and stage.outputs[0].action == "store"
            and job.skip.item()
        ):
            return
        alive: list[Any] = []  # What the table points into must outlive the call.

        def address(values: Sequence[int]) -> int:
            alive.append(numbers := array("q", values))
            return numbers.buffer_info()[0]

        def window(mode: int, of: Window) -> tuple[int, ...]:
            rows = of.rows if of.reduced <= 1 else of.rows.to(job.batch.dtype)
            alive.append(rows)
            first, stride = rows.data_ptr(), rows.shape[1] * rows.element_size()
            pointers = address([first + i * stride for i in range(len(rows))])
            return mode, _FORMAT_CODES[rows.dtype], 0, of.reduced, of.inner, pointers, 0

        stores = [o.where for o in stage.outputs if o.action == "store"]
        described: list[int] = []
        written: list[Tensor] = []
        keys = 0
        for slot, operand in enumerate(job.operands):
            mode = (slot in stage.reads) * _READ | (slot in stores) * _WRITE
            if operand is None or not mode:
                described += _ABSENT
                continue
            dtype, dither, kahan = operand.format
            extra = (
                address(list(map(Tensor.data_ptr, operand.extra)))
                if operand.extra
                else 0
            )
            mode |= dither * _DITHER | kahan * _KAHAN
            described += (
                mode,
                _FORMAT_CODES[dtype],
                slot,
                1,
                1,
                address(operand.addresses()),
                extra,
            )
            if mode & _WRITE:
                written += operand.data
                keys = job.keys.data_ptr() if dither else keys
        for given in launch.inputs:
            described += window(_READ, given) if given else (_ZERO, *_ABSENT[1:])
        if not stores:
            for output, result in zip(stage.outputs, launch.results, strict=True):
                described += (
                    window(_ACTIONS[output.action], result) if result else _ABSENT
                )

        count = len(launch.scalars)
        if job.on_device or Tensor in map(type, launch.scalars):
            table = launch.scalar_table(torch.float64)
            scalars, stride = table.data_ptr(), count * (len(table) > 1)
        else:
            numbers = array("d", launch.scalars)
            scalars, stride = numbers.buffer_info()[0], 0
        pool = 0 if _Pool.forked else _Pool.entry()
        head = [
            self.stages[stage.index], pool, torch.get_num_threads(), len(job.sizes),
            len(described) // len(_ABSENT), count, stride, scalars, keys, address(job.sizes),
        ]  # fmt: skip
        if self.run(address(head + described)):
            raise MemoryError("no memory for the optimizer's work list")
        torch.autograd.graph.increment_version(written)
