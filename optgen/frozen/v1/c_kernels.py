"""Stages as C: one call for a whole batch, over a table of pointers.

The planner has checked the size, dtype, device and layout of every tensor that gets
here. A stage's tensors are the operands, then its results, then its inputs.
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
from .c_driver import C_DRIVER, C_QUANTIZATION
from .c_sources import C_FORMATS, C_MATH, C_PRELUDE
from .jobs import Job, Operand
from .rule import Stage
from .staged import Launch, Window, result_dtype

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


def _driver(job: Job) -> Any:
    """Only the parts that this job needs, as each adds to the first step's wait."""
    source = _header(job.batch.dtype) + "#define WINDOWS\n" * job.batch.rule.shaped
    if any(operand.format.dtype is torch.int8 for _, operand in job.present):
        source += "#define QUANTIZED\n" + C_QUANTIZATION
    run = load_library(compiler_command(), source + C_DRIVER).run
    run.argtypes = [ctypes.c_void_p]
    return run


def _modes(stage: Stage, job: Job) -> list[int]:
    """How a stage uses each operand; 0 for one that it does not."""
    stores = [output.where for output in stage.outputs if output.action == "store"]
    modes = [
        (slot in stage.reads) * _READ | (slot in stores) * _WRITE
        for slot in range(len(job.operands))
    ]
    return [
        (
            mode | operand.format.dither * _DITHER | operand.format.kahan * _KAHAN
            if mode and operand
            else 0
        )
        for mode, operand in zip(modes, job.operands, strict=True)
    ]


def _entry_point(name: str, stage: Stage, job: Job, inputs: torch.dtype) -> str:
    """What the driver calls: the stage, on one element at a time, between the loads and
    stores of its operands' formats. The compiler makes one vector loop of it all."""
    dtypes = [
        (
            operand.format.dtype
            if operand and operand.format.dtype is not torch.int8
            else job.batch.dtype
        )
        for operand in job.operands
    ]
    modes = _modes(stage, job)
    for output in stage.outputs if stage.outputs[0].action != "store" else ():
        wanted = output.wanted is None or job.scalars.switches[output.wanted]
        dtypes.append(result_dtype(output, job))
        modes.append(_WRITE if wanted else 0)
    loads, stores = [], []
    for k, (dtype, mode) in enumerate(zip(dtypes, modes, strict=True)):
        access = f"at[{k}], i, {_FORMAT_CODES[dtype]}, {mode}"
        loads.append(f"x[{k}] = load({access});" if mode & _READ else f"x[{k}] = 0;")
        stores += [f"store({access}, x[{k}]);"] if mode & _WRITE else []
    count = f"STAGE_{stage.index}_VALUES"
    return f"""
void {name}(int64_t n, const Place *restrict at, const real *restrict scalars) {{
    INDEPENDENT for (int32_t i = 0; i < (int32_t)n; i++) {{
        real x[{count}];
        {" ".join(loads)}
        for (int k = {len(modes)}; k < {count}; k++) x[k] = load(at[k], i, {_FORMAT_CODES[inputs]}, READ);
        stage_{stage.index}(x, scalars);
        {" ".join(stores)}
    }}
}}
"""


class _Build:
    """The entry points for one set of formats, by stage and by the dtype of the inputs."""

    def __init__(self, source: str, job: Job) -> None:
        stages = job.batch.rule.stages
        dtypes = dict.fromkeys(
            [
                job.batch.dtype,
                *(result_dtype(o, job) for s in stages for o in s.outputs),
            ]
        )
        names = {
            (s, dtype): f"entry_{s.index}_{_FORMAT_CODES[dtype]}"
            for s in stages
            for dtype in dtypes
        }
        source += "".join(
            _entry_point(name, s, job, dtype) for (s, dtype), name in names.items()
        )
        library = load_library(compiler_command(), source)
        self.entries = {
            key: ctypes.cast(library[name], ctypes.c_void_p).value or 0
            for key, name in names.items()
        }
        self.modes = [_modes(stage, job) for stage in stages]
        self.run = _driver(job)

    def input_dtype(self, launch: Launch) -> torch.dtype:
        given = {(w.rows.dtype, w.reduced) for w in launch.inputs if w}
        narrow = (
            given == {(torch.bfloat16, 1)}
            and (launch.stage, torch.bfloat16) in self.entries
        )
        return torch.bfloat16 if narrow else launch.job.batch.dtype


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


class CCall:
    """The driver's `Launch` structure, and the arrays that it points into."""

    def __init__(self, build: _Build, launch: Launch) -> None:
        job, stage = launch.job, launch.stage
        self._run, self._alive = build.run, list[Any]()
        self._gradients = array("q", getattr(job.operands[1], "addresses", list)())
        self._input_dtype = build.input_dtype(launch)
        described: list[int] = []
        for slot, (operand, mode) in enumerate(
            zip(job.operands, build.modes[stage.index], strict=True)
        ):
            described += (
                self._operand(slot, operand, mode) if operand and mode else _ABSENT
            )
        if stage.outputs[0].action != "store":
            for output, result in zip(stage.outputs, launch.results, strict=True):
                described += (
                    self._window(_ACTIONS[output.action], result) if result else _ABSENT
                )
        for given in launch.inputs:
            described += self._window(_READ, given) if given else (_ZERO, *_ABSENT[1:])
        dithers = any(
            mode & _DITHER and mode & _WRITE for mode in build.modes[stage.index]
        )
        count, stride = len(launch.scalars), 0
        if job.on_device or Tensor in map(type, launch.scalars):
            self._alive.append(table := launch.scalar_table(torch.float64))
            scalars, stride = table.data_ptr(), count * (len(table) > 1)
        else:
            self._scalars = array("d", launch.scalars)
            scalars = self._scalars.buffer_info()[0]
        head = [
            build.entries[stage, self._input_dtype], 0, 0, len(job.sizes), len(described) // len(_ABSENT),
            count, stride, scalars, job.keys.data_ptr() if dithers else 0, self._address(job.sizes),
        ]  # fmt: skip
        self._table = array("q", head + described)
        self.repeatable = (
            not dithers and Tensor not in map(type, launch.scalars) and _is_simple(job)
        )
        """Whether new gradients and scalars are all that the next step's call needs."""

    def _address(self, values: Sequence[int]) -> int:
        self._alive.append(numbers := array("q", values))
        return numbers.buffer_info()[0]

    def _operand(self, slot: int, operand: Operand, mode: int) -> tuple[int, ...]:
        data = (
            self._gradients.buffer_info()[0]
            if slot == 1
            else self._address(operand.addresses())
        )
        extra = (
            self._address(list(map(Tensor.data_ptr, operand.extra)))
            if operand.extra
            else 0
        )
        return mode, _FORMAT_CODES[operand.format.dtype], slot, 1, 1, data, extra

    def _window(self, mode: int, window: Window) -> tuple[int, ...]:
        rows = window.rows.to(self._input_dtype) if mode == _READ else window.rows
        self._alive.append(rows)
        first, stride = rows.data_ptr(), rows.shape[1] * rows.element_size()
        pointers = self._address([first + i * stride for i in range(len(rows))])
        return (
            mode,
            _FORMAT_CODES[rows.dtype],
            0,
            window.reduced,
            window.inner,
            pointers,
            0,
        )

    def set_gradients(self, pointers: list[int]) -> None:
        self._gradients[:] = array("q", pointers)

    def set_scalars(self, scalars: Sequence[float]) -> None:
        self._scalars[:] = array("d", scalars)

    def run(self) -> None:
        table = self._table
        table[1], table[2] = (
            0 if _Pool.forked else _Pool.entry()
        ), torch.get_num_threads()
        if self._run(table.buffer_info()[0]):
            raise MemoryError("no memory for the optimizer's work list")


def _is_simple(job: Job) -> bool:
    batch, rule = job.batch, job.batch.rule
    adapted = (
        batch.copied
        or batch.complex
        or batch.sharding
        or batch.facts.sparse
        or job.on_device
    )
    # Every entry but the operands must be a number that can be read by its address.
    counted = len(batch.cells) == sum(map(bool, batch.small)) + bool(batch.step)
    return (
        rule.reach == "element"
        and not rule.totals
        and all(info.shape == "scalar" for info in rule.small)
        and counted
        and not adapted
    )


class CKernels:
    """The stages of one optimizer, built for one dtype and one setting of the switches."""

    def __init__(self, source: str, job: Job) -> None:
        settings = "".join(
            f"#define SWITCH_{i} {int(bool(on))}\n"
            for i, on in enumerate(job.scalars.switches)
        )
        self.source = _header(job.batch.dtype) + C_MATH + C_FORMATS + settings + source
        self._builds: dict[tuple[Any, ...], _Build] = {}
        self._build_for(job)

    def _build_for(self, job: Job) -> _Build:
        formats = tuple([operand and operand.format for operand in job.operands])
        if formats not in self._builds:
            self._builds[formats] = _Build(self.source, job)
        return self._builds[formats]

    def __call__(self, launch: Launch) -> None:
        job, stage = launch.job, launch.stage
        if (
            job.skip is not None
            and stage.outputs[0].action == "store"
            and job.skip.item()
        ):
            return
        call = CCall(self._build_for(job), launch)
        call.run()
        for output in stage.outputs:
            if output.action == "store" and (
                operand := job.operands[int(output.where or 0)]
            ):
                torch.autograd.graph.increment_version(operand.data)
        if call.repeatable:
            job.batch.cache["call"] = call
        else:
            job.batch.cache.pop("call", None)
