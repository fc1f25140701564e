"""Runs a step as stages: kernels over the elements, with torch code between them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .jobs import Job
from .rule import Output, Rule, Stage, Steps
from .scalars import FLOAT32_MAX, Value, widest_dtype
from .shards import Exchange
from .stacks import Stack, reduced_axes, upload

STACK_CAPACITY = 1 << 20
"""Elements in a batch whose stages pass whole tensors to torch."""


class Window(NamedTuple):
    """A contiguous tensor with a row for each parameter.

    Element `i` of a parameter meets place `i // (reduced * inner) * inner + i % inner`
    of its row. A reduction of everything has one place, and `reduced` 0.
    """

    rows: Tensor
    reduced: int
    inner: int


class Launch(NamedTuple):
    """One stage of one job. A kernel adds its reductions into the `results`."""

    job: Job
    stage: Stage
    scalars: Sequence[Value]
    inputs: Sequence[Window | None]
    results: Sequence[Window | None]
    """For each output; None for a store, and for what is not wanted."""

    def wanted(self, output: Output) -> bool:
        return output.wanted is None or bool(self.job.scalars.switches[output.wanted])

    def scalar_table(self, dtype: torch.dtype) -> Tensor:
        """The scalars on the device: one row for all parameters, or a row for each."""
        device = self.job.batch.device
        if not self.job.group.get("capturable"):
            floats = [0.0 if isinstance(x, Tensor) else x for x in self.scalars]
            table = upload([floats], dtype, device)
        else:  # A captured graph cannot copy from the host.
            table = torch.empty(1, len(self.scalars), dtype=dtype, device=device)
            for column, value in enumerate(self.scalars):
                if not isinstance(value, Tensor):
                    fits = dtype is torch.float64 or abs(value) <= FLOAT32_MAX
                    table[:, column].fill_(value if fits else value * math.inf)
        tensors = [(i, x) for i, x in enumerate(self.scalars) if isinstance(x, Tensor)]
        if any(value.numel() > 1 for _, value in tensors):
            table = table.repeat(len(self.job.sizes), 1)
        for column, value in tensors:
            table[:, column] = value.reshape(-1)
        return table


Kernels = Callable[[Launch], None]


def staged_capacity(rule: Rule, device: torch.device) -> float:
    if not rule.shaped:
        return math.inf
    return STACK_CAPACITY if device.type == "cpu" else 16 * STACK_CAPACITY


def run_staged(job: Job, kernels: Kernels) -> Steps:
    rule, everyone = job.batch.rule, slice(None)
    stack = job.stack(len(job.sizes))

    def run(
        stage: Stage, scalars: Sequence[Value], inputs: Sequence[Tensor | None] = ()
    ) -> Steps:
        if stage.outputs[0].action == "store" and not inputs:
            kernels(Launch(job, stage, scalars, (), (None,) * len(stage.outputs)))
            return ()
        return (
            yield from _run_stage(
                Launch(job, stage, scalars, (), ()), inputs, stack, kernels
            )
        )

    if not rule.small:
        yield from rule.staged(job.scalars, stack, run)
        return
    old = job.small_values(stack, everyone)
    new = yield from rule.staged(job.scalars, stack, run, *old)
    job.shared = job.shared | job.store_small(stack, everyone, old, new)


def _run_stage(
    launch: Launch, inputs: Sequence[Tensor | None], stack: Stack, kernels: Kernels
) -> Steps:
    job, outputs = launch.job, launch.stage.outputs
    shape = tuple(job.params[0].shape)
    windows = [None if x is None else _input_window(x, job, shape) for x in inputs]
    made = [o if o.action != "store" and launch.wanted(o) else None for o in outputs]
    results = [output and _result_window(output, job, shape) for output in made]
    kernels(launch._replace(inputs=windows, results=results))
    values: list[Value] = [0.0] * len(outputs)
    for index, (output, window) in enumerate(zip(made, results, strict=True)):
        if output and window:
            values[index] = _whole_result(output, window, job, stack, shape)
    if job.sharding and any(made):
        sums = [
            x for x, o in zip(values, made, strict=True) if o and o.action != "amax"
        ]
        maxima = [
            x for x, o in zip(values, made, strict=True) if o and o.action == "amax"
        ]
        yield Exchange(job.sharding.groups, sums, maxima)
    return values


def _axes(output: Output, ndim: int) -> list[int]:
    if output.action == "keep":
        return []
    return [axis for axis in reduced_axes(output.where, ndim) if -axis <= ndim]


def _pattern(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, int]:
    """`reduced` and `inner` for a run of adjacent axes."""
    if not axes:
        return 1, 1
    return math.prod(shape[axis] for axis in axes), math.prod(
        shape[len(shape) + max(axes) + 1 :]
    )


def _input_window(value: Tensor, job: Job, shape: tuple[int, ...]) -> Window:
    count = len(job.sizes)
    if job.sharding:
        value = job.sharding.part(value)
    padding = (1,) * (value.ndim - 1 - len(shape))
    full = value.expand(count, *padding, *shape)
    axes = [
        axis
        for axis in range(-len(shape), 0)
        if value.shape[axis] == 1 and shape[axis] != 1
    ]
    if axes and any(value.shape[axis] != 1 for axis in range(axes[0], axes[-1])):
        value, axes = full, []
    # Squeezed, as torch copies a transposed matrix in blocks only if it is 2-D.
    rows = value.expand(count, *value.shape[1:]).squeeze().contiguous()
    rows = rows.view(count, math.prod(value.shape[1:]))
    return Window(rows, *_pattern(shape, axes))


def result_dtype(output: Output, job: Job) -> torch.dtype:
    """A kernel writes bfloat16 itself, where the glue would only cast to it."""
    return torch.bfloat16 if output.where == "bfloat16" else job.batch.dtype


def _result_window(output: Output, job: Job, shape: tuple[int, ...]) -> Window:
    batch, count = job.batch, len(job.sizes)
    fill = -math.inf if output.action == "amax" else 0.0
    if output.action != "keep" and output.where is None:
        return Window(
            torch.full(
                (count, 1), fill, dtype=widest_dtype(batch.device), device=batch.device
            ),
            0,
            1,
        )
    axes = _axes(output, len(shape))
    length = math.prod(
        n for axis, n in enumerate(shape, -len(shape)) if axis not in axes
    )
    rows = torch.empty(
        count, length, dtype=result_dtype(output, job), device=batch.device
    )
    return Window(
        rows if output.action == "keep" else rows.fill_(fill), *_pattern(shape, axes)
    )


def _whole_result(
    output: Output, window: Window, job: Job, stack: Stack, shape: tuple[int, ...]
) -> Tensor:
    """A kernel's result as this rank's share of the value for the whole parameter."""
    batch, rows = job.batch, window.rows
    if output.action != "keep" and output.where is None:
        if output.action == "mean":
            sizes = batch.whole_sizes if job.sharding else job.sizes
            if batch.cache.get("counted") != sizes:
                batch.cache["counted"] = sizes
                batch.cache["counts"] = upload(sizes, rows.dtype, batch.device).view(
                    -1, 1
                )
            rows = rows / batch.cache["counts"]
        return stack.shaped(rows, ())
    axes = _axes(output, len(shape))
    value = stack.shaped(
        rows, [1 if axis in axes else n for axis, n in enumerate(shape, -len(shape))]
    )
    count = math.prod(batch.facts.shape[axis] for axis in axes)
    if output.action == "mean" and count != 1:
        value = value.div_(count)
    if job.sharding:
        value = job.sharding.embed(
            value, -math.inf if output.action == "amax" else 0.0, axes
        )
    return value
