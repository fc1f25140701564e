"""Stages as C: one call for a whole batch, over tables of addresses.

The planner has checked the size, dtype, device and layout of every tensor that gets
here, and the batch's fingerprint has shown that they are still the same.
"""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.job import Job, Unbuildable
from ..core.operands import GRAD, Operand
from ..core.storage import Storage
from ..stages.launch import Action, Launch, Stage, Window
from .building import BuildError, compiler_command, load_library
from .interface import CFormat, CLaunch, CMode, COperand, CRounding
from .threads import ThreadPool

_C_FORMATS = {getattr(torch, x.name.lower()): x for x in CFormat if x != CFormat.ABSENT}
_RESULT_MODES = {
    Action.KEEP: CMode.WRITE,
    Action.SUM: CMode.SUM,
    Action.MEAN: CMode.SUM,
    Action.AMAX: CMode.MAX,
}
_probe_failures: dict[tuple[str, ...], str] = {}


def c_obstacle() -> str | None:
    try:
        command = compiler_command()
    except BuildError as error:
        return str(error)
    if command not in _probe_failures:
        try:
            load_library(command, "int probe(void) { return 0; }")
        except BuildError as error:
            _probe_failures[command] = str(error)
    return _probe_failures.get(command)


def _c_rounding(storage: Storage) -> CRounding:
    return CRounding[storage.rounding.upper()]


def _built(source: str, macros: dict[str, int]) -> ctypes.CDLL:
    flags = (f"-D{name}={int(value)}" for name, value in macros.items())
    return load_library((*compiler_command(), *flags), source)


class CKernels:
    """Launches the stages of one batch."""

    def __init__(self, source: str, driver: str) -> None:
        self._source, self._driver = source, driver
        self._prepared: Any = None
        self._calls: dict[Stage, _Call] = {}

    def prepare(self, job: Job) -> None:
        # An input may come in another dtype at each step.
        needed = job.scalars.switches, job.batch.kernel_storages
        if needed != self._prepared:
            names = [f"stage_{stage.index}" for stage in job.rule.stages.each]
            for storages in job.batch.kernel_storages:
                try:
                    stages, driver = self._libraries(job, storages)
                except BuildError as error:
                    raise Unbuildable(str(error)) from error
                if not (
                    hasattr(driver, "run") and all(hasattr(stages, x) for x in names)
                ):
                    raise Unbuildable("the C compiler's output exports no kernel")
            self._prepared, self._calls = needed, {}

    def launch(self, launch: Launch) -> None:
        job, stage = launch.job, launch.stage
        if job.skip is not None and stage.stores and job.skip.item():
            return
        call = None if job.adapted else self._calls.get(stage)
        if call and job.batch.fingerprint:
            call.set_gradients(job.batch.fingerprint.gradient_addresses)
        else:
            storages = [x.storage if x else None for x in job.operands]
            call = _Call(*self._libraries(job, storages), launch)
            if not job.adapted:
                self._calls[stage] = call
        if stage.stores:
            job.mark_written()
        call.run(launch)

    def _libraries(
        self, job: Job, storages: Sequence[Storage | None]
    ) -> tuple[ctypes.CDLL, ctypes.CDLL]:
        """The stages, built for these storages and the job's switches, and the driver."""
        common = {"DOUBLE": job.batch.dtype is torch.float64}
        macros = {
            f"SWITCH_{i}": int(bool(x)) for i, x in enumerate(job.scalars.switches)
        }
        for index, storage in enumerate(storages):
            macros[f"FORMAT_{index}"] = _C_FORMATS[storage.dtype] if storage else 0
            macros[f"ROUNDING_{index}"] = _c_rounding(storage) if storage else 0
        dtypes = {storage.dtype for storage in storages if storage}
        macros["NO_FLOAT16"] = torch.float16 not in dtypes
        macros["NO_BFLOAT16"] = torch.bfloat16 not in dtypes
        # The driver gets only the parts that it needs, as each adds to the first wait.
        parts = {
            "WINDOWS": job.rule.shaped,
            "QUANTIZED": any(storage and storage.blockwise for storage in storages),
        }
        return (
            _built(self._source, {**common, **macros}),
            _built(self._driver, {**common, **parts}),
        )


class _Call:
    """The driver's description of one stage, and the arrays that it points into."""

    def __init__(
        self, stages: ctypes.CDLL, driver: ctypes.CDLL, launch: Launch
    ) -> None:
        job, stage = launch.job, launch.stage
        self._arrays: list[array[int]] = []
        self._scalars = array("d", [0.0] * len(launch.scalars))
        self._gradients = array("q", map(Tensor.data_ptr, job.operand(GRAD).data))
        self._first_window = len(job.operands)
        count = self._first_window + len(launch.results) + len(launch.inputs)
        self._operands = (COperand * count)()
        written = stage.written(job.scalars.switches)
        self._draws = False
        for operand in job.present:
            mode = CMode.READ if operand.index in stage.reads else 0
            if operand.index in written:
                mode |= CMode.WRITE
                self._draws |= operand.storage.stochastic
            if mode:
                self._operands[operand.index] = self._described(operand, mode)
        name = f"stage_{stage.index}"
        self._narrow_entry = _address_of(getattr(stages, f"{name}_bfloat16", None))
        self._entry = _address_of(stages[name])
        self._launch = CLaunch(
            stage=self._entry,
            tensors=len(job.sizes),
            sizes=self._table(job.sizes),
            operands=count,
            operand=ctypes.addressof(self._operands),
            scalars=len(launch.scalars),
        )
        self._run, self._reference = driver.run, ctypes.byref(self._launch)

    def _table(self, values: Iterable[int]) -> int:
        self._arrays.append(table := array("q", values))
        return table.buffer_info()[0]

    def _described(self, operand: Operand, mode: int) -> COperand:
        storage, address = operand.storage, Tensor.data_ptr
        data = self._gradients.buffer_info()[0]
        if operand.index != GRAD:
            data = self._table(map(address, operand.data))
        extra = self._table(map(address, operand.extra)) if operand.extra else None
        form, rounding = _C_FORMATS[storage.dtype], _c_rounding(storage)
        return COperand(
            mode, form, rounding, reduced=1, inner=1, data=data, extra=extra
        )

    def set_gradients(self, addresses: list[int]) -> None:
        self._gradients[:] = array("q", addresses)

    def run(self, launch: Launch) -> None:
        described, job, alive = self._launch, launch.job, None
        if launch.inputs or launch.results:
            alive = self._set_windows(launch)
        if job.step.on_device or Tensor in map(type, launch.scalars):
            table = launch.scalar_table(torch.float64)
            described.scalar_table = table.data_ptr()
            described.scalar_stride = table.shape[1] if len(table) > 1 else 0
        else:
            self._scalars[:] = array("d", launch.scalars)
            described.scalar_table = self._scalars.buffer_info()[0]
            described.scalar_stride = 0
        if self._draws:
            described.keys = job.random_keys.data_ptr()
        described.parallel = None if ThreadPool.forked else ThreadPool.entry()
        described.threads = torch.get_num_threads()
        if self._run(self._reference):
            raise MemoryError("no memory for the optimizer's work list")
        del alive

    def _set_windows(self, launch: Launch) -> list[Any]:
        """Returns what must stay alive during the call."""
        given = {
            (window.rows.dtype, window.reduced) for window in launch.inputs if window
        }
        narrow = self._narrow_entry and given == {(torch.bfloat16, 1)}
        self._launch.stage = self._narrow_entry if narrow else self._entry
        dtype = torch.bfloat16 if narrow else launch.job.batch.dtype
        outputs = zip(launch.stage.outputs, launch.results, strict=False)
        windows: list[tuple[int, Window | None]] = [
            (_RESULT_MODES[output.action] if window else 0, window)
            for output, window in outputs
        ]
        windows += [
            (CMode.READ, w._replace(rows=w.rows.to(dtype))) if w else (CMode.ZERO, None)
            for w in launch.inputs
        ]
        alive: list[Any] = [windows]
        for index, (mode, window) in enumerate(windows, self._first_window):
            described = COperand(mode, reduced=1, inner=1)
            if window:
                rows, described.reduced, described.inner = window
                first, stride = rows.data_ptr(), rows.shape[1] * rows.element_size()
                alive.append(array("q", [first + i * stride for i in range(len(rows))]))
                described.format = _C_FORMATS[rows.dtype]
                described.data = alive[-1].buffer_info()[0]
            self._operands[index] = described
        return alive


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
