"""Stages with torch code between them, which takes their results and gives them inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.job import Job
from ..core.operands import GRAD, PARAM
from ..core.rule import Rule
from ..core.scalars import Value, widest_dtype
from ..core.terms import Steps
from ..core.uploads import upload
from ..sharded.exchange import Exchange
from ..sharded.placement import Sharding
from ..stages.launch import Action, Kernels, Launch, Output, Stage, Window
from ..stages.running import Stages
from .small_states import load_small, store_small
from .stacks import STACK_CAPACITY, Stack, reduced_axes, stack_for


class StackedStages(Stages):
    """`glue` is a generator. It also takes a stack and the small states, and returns
    their new values."""

    def capacity(self, rule: Rule, device: torch.device) -> float:
        if not rule.shaped:
            return math.inf
        return STACK_CAPACITY if device.type == "cpu" else 16 * STACK_CAPACITY

    def run_with(self, kernels: Kernels, job: Job, products: Any = None) -> Steps:
        stack, everyone = stack_for(job.batch, len(job.sizes)), slice(None)
        stack.products = products
        if job.rule.draws:
            stack.place = job.place

        def launch(
            index: int,
            scalars: Sequence[Value],
            inputs: Sequence[Tensor | None] = (),
            dims: Mapping[int, int] | None = None,
            **what_travels: object,
        ) -> Steps:
            if isinstance(job.placement, Sharding):
                inputs = [x if x is None else job.placement.part(x) for x in inputs]
            made = run_stage(kernels, job, self.each[index], scalars, inputs, dims)
            return finished(made, job, stack)

        old = load_small(job, stack, everyone)
        new = yield from self.glue(job.scalars, launch, stack, *old)
        if old:
            store_small(job, stack, everyone, old, new)


def run_stage(
    kernels: Kernels,
    job: Job,
    stage: Stage,
    scalars: Sequence[Value],
    inputs: Sequence[Tensor | None],
    dims: Mapping[int, int] | None,
) -> list[tuple[Output, Window | None]]:
    """The outputs for the glue, from `inputs` for this rank's elements."""
    windows = [None if x is None else _input_window(x, job) for x in inputs]
    if stage.stores:
        kernels(Launch(job, stage, scalars, windows))
        return []
    outputs = list(stage.outputs)
    for place, dim in dims.items() if dims else ():
        outputs[place] = outputs[place]._replace(dim=dim)
    if stage.copies_gradient and _gradient_will_do(job):
        return [(outputs[0], Window(job.operand(GRAD).data[0].view(1, -1), 1, 1))]
    results = [_result_window(output, job) for output in outputs]
    kernels(Launch(job, stage, scalars, windows, results))
    return list(zip(outputs, results, strict=True))


def _gradient_will_do(job: Job) -> bool:
    """Whether the glue may read the gradient where it lies. No stage writes it."""
    grads, factor = job.operand(GRAD).data, job.step.grad_factor
    return (
        len(grads) == 1
        and grads[0].dtype is job.batch.dtype
        and type(factor) is float
        and factor == 1.0
        and not job.batch.traits.reason
    )


def local_shape(job: Job) -> tuple[int, ...]:
    return tuple(job.operand(PARAM).data[0].shape)


def _reduces_all(output: Output) -> bool:
    return output.action is not Action.KEEP and output.dim is None


def _neutral(output: Output) -> float:
    return -math.inf if output.action is Action.AMAX else 0.0


def _axes(output: Output, ndim: int) -> list[int]:
    if output.action is Action.KEEP:
        return []
    return [axis for axis in reduced_axes(output.dim, ndim) if -axis <= ndim]


def _window_of(rows: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Window:
    """For values that are constant along a run of adjacent axes."""
    if not axes:
        return Window(rows, 1, 1)
    after = shape[len(shape) + max(axes) + 1 :]
    return Window(rows, math.prod(shape[axis] for axis in axes), math.prod(after))


def _input_window(value: Tensor, job: Job) -> Window:
    count, shape = len(job.sizes), local_shape(job)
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
    return _window_of(rows.view(count, math.prod(value.shape[1:])), shape, axes)


def _result_window(output: Output, job: Job) -> Window | None:
    if not output.is_wanted(job.scalars.switches):
        return None
    device, count, shape = job.batch.device, len(job.sizes), local_shape(job)
    if _reduces_all(output):
        rows = torch.empty(count, 1, dtype=widest_dtype(device), device=device)
        return Window(rows.fill_(_neutral(output)), 0, 1)
    axes = _axes(output, len(shape))
    kept = (n for axis, n in enumerate(shape, -len(shape)) if axis not in axes)
    dtype = output.dtype or job.batch.dtype
    rows = torch.empty(count, math.prod(kept), dtype=dtype, device=device)
    if output.action is not Action.KEEP:
        rows.fill_(_neutral(output))
    return _window_of(rows, shape, axes)


def finished(
    made: Sequence[tuple[Output, Window | None]], job: Job, stack: Stack
) -> Steps:
    """A stage's results as values for the whole parameters; 0.0 where none was made."""
    values: list[Value] = []
    sums, maxima = list[Tensor](), list[Tensor]()
    for output, window in made:
        values.append(_own_share(output, window.rows, job, stack) if window else 0.0)
        if window:
            (maxima if output.action is Action.AMAX else sums).append(values[-1])
    if isinstance(job.placement, Sharding) and (sums or maxima):
        yield Exchange(job.placement.groups, sums, maxima)
    return values


def _own_share(output: Output, rows: Tensor, job: Job, stack: Stack) -> Tensor:
    """What this rank's elements add to the value for each whole parameter."""
    batch, shape = job.batch, local_shape(job)
    if _reduces_all(output):
        if output.action is Action.MEAN:
            sizes = batch.whole_sizes if job.placement.sharded else job.sizes
            rows = rows / upload(sizes, rows.dtype, batch.device).view(-1, 1)
        return stack.shaped(rows, ())
    axes = _axes(output, len(shape))
    sizes = [1 if axis in axes else n for axis, n in enumerate(shape, -len(shape))]
    value = stack.shaped(rows, sizes)
    count = math.prod(batch.facts.shape[axis] for axis in axes)
    if output.action is Action.MEAN and count != 1:
        value = value.div_(count)
    if isinstance(job.placement, Sharding):
        value = job.placement.embed(value, _neutral(output), axes)
    return value
