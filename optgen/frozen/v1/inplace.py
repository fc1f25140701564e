"""The single-tensor and foreach implementations: eager code that works in place."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .jobs import CPU_PIECE, DEVICE_PIECE, Job, pieces
from .layouts import flat
from .precision import Format
from .rule import Rule, Steps
from .scalars import FLOAT32_MAX
from .staged import STACK_CAPACITY, run_staged
from .torch_kernels import TorchKernels


class InPlace:
    """`function` takes one tensor for each operand ("single"), or a list ("foreach").

    In-place code branches on Python numbers and reduces whole tensors. Where scalars
    are tensors, or a reduction spans ranks, the stages run eagerly in its place.
    """

    def __init__(self, name: str, function: Callable[..., Any] | None) -> None:
        self.name, self.function, self.lists = name, function, name == "foreach"

    def obstacle(self, device: torch.device) -> str | None:
        return None

    def capacity(self, rule: Rule, device: torch.device) -> float:
        if rule.reach == "element" and not rule.totals:
            return math.inf
        if not self.lists:
            return 0
        if device.type != "cpu":
            return DEVICE_PIECE
        return STACK_CAPACITY if rule.reach == "matrix" else CPU_PIECE

    def prepare(self, job: Job) -> None:
        """There is nothing to build."""

    def run(self, job: Job) -> Steps:
        rule, batch = job.batch.rule, job.batch
        elementwise = rule.reach == "element" and not rule.totals
        if (
            self.function is None
            or job.on_device
            or job.sharding
            and rule.reach != "element"
        ):
            yield from run_staged(job, TorchKernels(compiled=False, pack=self.lists))
            return
        scalars = (
            _saturated(job.scalars) if batch.dtype is torch.float32 else job.scalars
        )
        cpu = batch.device.type == "cpu"
        cut = elementwise and batch.ordinary
        limit = (CPU_PIECE if cpu else DEVICE_PIECE) if cut else 1 << 62
        plain = Format(batch.dtype)
        converted = [slot for slot, operand in job.present if operand.format != plain]
        stack: Any = job.alone()
        shared = {}
        for members, start, stop in pieces(
            job.sizes, limit, 1 << 30 if self.lists else 1
        ):
            values = self._values(job, members, start, stop, converted)
            if self.lists:
                stack = job.stack(members.stop - members.start)
                stack.like = values[0] if batch.ordinary else ()
            old = job.small_values(stack, members) if rule.small else ()
            operands = (
                values if self.lists else [value and value[0] for value in values]
            )
            new = self.function(scalars, stack, *operands, *old)
            if rule.totals:
                new = yield from new
            for slot in converted:
                for index, value in enumerate(
                    values[slot] if slot != 1 else (), members.start
                ):
                    if batch.ordinary:
                        job.store(slot, index, start, flat(value))
                    else:
                        dict(job.present)[slot].data[index].copy_(value)
            if old and stop in (0, job.sizes[members.start]):
                shared = job.store_small(stack, members, old, new)
        job.shared = job.shared | shared

    @staticmethod
    def _values(
        job: Job, members: slice, start: int, stop: int, converted: list[int]
    ) -> list[Any]:
        """For each operand, its tensors of one piece, in the dtype of the arithmetic."""
        values: list[Any] = [
            operand and operand.data[members] for operand in job.operands
        ]
        if stop:
            for slot, _ in job.present:
                values[slot] = [job.load(slot, members.start, start, stop)]
            return values
        for slot in converted:
            tensors: list[Tensor] = values[slot]
            if dict(job.present)[slot].extra is None or not job.batch.ordinary:
                values[slot] = [
                    torch.empty_like(t, dtype=job.batch.dtype) for t in tensors
                ]
                torch._foreach_copy_(values[slot], tensors)
            else:
                values[slot] = [
                    job.load(slot, index, 0, t.numel()).as_strided(t.shape, t.stride())
                    for index, t in enumerate(tensors, members.start)
                ]
        return values


def _saturated(scalars: Any) -> Any:
    """torch raises on a scalar that overflows float32, where a kernel takes infinity."""
    if not any(type(x) is float and FLOAT32_MAX < abs(x) < math.inf for x in scalars):
        return scalars
    return type(scalars)(
        *(
            x * math.inf if type(x) is float and abs(x) > FLOAT32_MAX else x
            for x in scalars
        )
    )
