"""Measures rival optimizers on one set of parameters, and shows the results."""

import dataclasses
import functools
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from optgen.checking.feeding import made_up_inputs
from optgen.compiler import IMPLEMENTATIONS
from optgen.errors import OptgenError
from optgen.measuring.memory import peak_bytes, state_bytes
from optgen.measuring.timing import alternate, seconds

Maker = Callable[[list[Tensor]], Any]


@dataclasses.dataclass(frozen=True)
class Measurement:
    optimizer: str
    model: str
    implementation: str
    step_seconds: float
    ratio: float
    """To the first rival's step."""
    first_step_seconds: float
    state_bytes: int
    peak_bytes: int | None
    """Beyond the parameters, the gradients and the states."""


def ready(optimizer: Any) -> Any:
    """Schedule-free optimizers step only in training mode."""
    getattr(optimizer, "train", bool)()
    return optimizer


def stepper(optimizer: Any) -> Callable[[], Any]:
    """Its `step`, with whatever inputs that takes."""
    inputs = made_up_inputs(optimizer)
    return functools.partial(optimizer.step, **inputs) if inputs else optimizer.step


def _extra_bytes(make: Maker, params: list[Tensor]) -> int:
    """Over a new optimizer's first steps, so that scratch memory which it keeps counts."""
    optimizer = ready(make(params))
    before, step = state_bytes(optimizer), stepper(optimizer)
    peak = peak_bytes(lambda: [step() for _ in range(3)], params[0].device.type)
    return max(0, peak - (state_bytes(optimizer) - before))


def contest(
    optimizer: str,
    model: str,
    rivals: Mapping[str, Maker],
    params: list[Tensor],
    rounds: int = 9,
    memory: bool = True,
    progress: Callable[[], object] = bool,
) -> list[Measurement]:
    optimizers, first, peaks = {}, {}, {}
    for name, make in rivals.items():
        optimizers[name] = ready(make(params))
        first[name] = seconds(stepper(optimizers[name]))
        peaks[name] = _extra_bytes(make, params) if memory else None
        progress()
    times = alternate(
        {name: stepper(each) for name, each in optimizers.items()}, rounds
    )
    base = next(iter(times.values()))
    return [
        Measurement(
            optimizer,
            model,
            name,
            time,
            time / base,
            first[name],
            state_bytes(optimizers[name]),
            peaks[name],
        )
        for name, time in times.items()
    ]


def machine(device: str = "cpu") -> str:
    name = platform.processor() or platform.machine()
    if device == "cuda":
        name = torch.cuda.get_device_name()
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        found = re.search("^model name.*?: (.*)", cpuinfo.read_text(), re.MULTILINE)
        name = found[1] if found else name
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}, torch {torch.__version__}"


def _cells(m: Measurement) -> dict[str, str]:
    return {
        "optimizer": m.optimizer,
        "model": m.model,
        "implementation": m.implementation,
        "step ms": f"{m.step_seconds * 1e3:.3f}",
        "ratio": f"{m.ratio:.2f}",
        "first step s": f"{m.first_step_seconds:.2f}",
        "state MB": f"{m.state_bytes / 1e6:.2f}",
        "peak MB": "-" if m.peak_bytes is None else f"{m.peak_bytes / 1e6:.2f}",
    }


def table(measurements: Sequence[Measurement]) -> str:
    cells = list(map(_cells, measurements))
    return aligned([list(cells[0]), *(list(each.values()) for each in cells)], left=3)


def aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OptgenError("a plot needs matplotlib: pip install matplotlib") from None
    return Figure


def plot(
    measurements: Sequence[Measurement],
    file: Path | BinaryIO,
    title: str,
    file_format: str | None = None,
) -> None:
    """A panel of bars for each optimizer and model."""
    names = list(dict.fromkeys(m.optimizer for m in measurements))
    models = list(dict.fromkeys(m.model for m in measurements))
    rivals = list(dict.fromkeys(m.implementation for m in measurements))
    size = (2 + 2.6 * len(models), len(names) * (1.2 + 0.28 * len(rivals)))
    figure = figure_class()(figsize=size, layout="constrained")
    panels = figure.subplots(len(names), len(models), squeeze=False, sharey=True)
    for m in measurements:
        panel = panels[names.index(m.optimizer)][models.index(m.model)]
        ours = m.implementation.removeprefix("optgen ") in IMPLEMENTATIONS
        bars = panel.barh(
            rivals.index(m.implementation),
            m.step_seconds * 1e3,
            color="tab:blue" if ours else "tab:gray",
        )
        panel.bar_label(bars, fmt=" %.3g", fontsize=8)
        panel.set(title=f"{m.optimizer}, {m.model}", xlabel="ms per step", xmargin=0.25)
    panels[0][0].set_yticks(range(len(rivals)), rivals)
    panels[0][0].invert_yaxis()
    figure.suptitle(title, fontsize=9)
    figure.savefig(file, format=file_format, dpi=110)
