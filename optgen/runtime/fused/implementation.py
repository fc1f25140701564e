"""Picks the compiled form of each launch.

A graph sees only flat tensors and a tensor of scalars, so neither the model, the
schedule nor the step count can make it compile again.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.job import Job
from ..core.operands import GRAD, PARAM, on_cpu, piece_size
from ..core.rule import Rule
from ..core.strides import has_memory
from ..core.terms import Steps
from ..stages.kernel_function import Variant, kernel_function
from ..stages.launch import Launch
from ..stages.packs import Packs
from ..stages.running import Stages
from ..stages.torch_kernels import TorchKernels
from .compiled import compiled_function, warn_uncompiled
from .slots import SlotKernels
from .torch_private import (
    compile_errors,
    compiler_stance,
    inductor_compile,
    inductor_cpp_obstacle,
    mark_length_dynamic,
)

_unbuilt_kernels: set[Callable[..., Any]] = set()


class Fused:
    name = "fused"

    def obstacle(self, device: torch.device) -> str | None:
        return _compile_obstacle(device.type)

    def capacity(self, rule: Rule, device: torch.device) -> float:
        capacity: float = rule.stages.capacity(rule, device)
        return capacity

    def prepare(self, job: Job) -> None:
        """Compiles the slots of an elementwise step. Other graphs are known only from
        the values that reach them, so one that fails to compile runs as it is."""
        prepared, stages = job.batch.memo(_prepared_switches), job.rule.stages
        if type(stages) is Stages and job.scalars.switches not in prepared:
            if job.batch.traits.storages in job.batch.kernel_storages:
                stages.run_with(_compile_slots, job)
            prepared[:] = [job.scalars.switches]

    def run(self, job: Job) -> Steps | None:
        steps: Steps | None = job.rule.stages.run_with(_launch_compiled, job)
        return steps


@functools.cache
def _compile_obstacle(device_type: str) -> str | None:
    if device_type == "cpu":
        return inductor_cpp_obstacle()
    if device_type in ("cuda", "xpu") and importlib.util.find_spec("triton") is None:
        return "torch.compile needs Triton on this device, and it is not installed"
    return None


def _prepared_switches(batch: Batch) -> list[Any]:
    return []


def _kernels_for(launch: Launch) -> TorchKernels:
    job = launch.job
    rounds = any(operand.storage.stochastic for operand in job.present)
    if not (job.batch.fingerprint or has_memory(job.operand(PARAM).data[0])):
        job.note_stages("the tensors have no memory")
        return TorchKernels(launch, packed=True)
    # The other stances let a first call run eagerly, and so give no graph to keep.
    direct = compiler_stance() in ("default", "force_eager", "fail_on_recompile")
    if launch.stage.stores and on_cpu(job.batch.device) and direct and not rounds:
        return SlotKernels(launch, packed=False)
    return GuardedKernels(launch, packed=True)


def _compile_slots(launch: Launch) -> None:
    if isinstance(kernels := _kernels_for(launch), SlotKernels):
        kernels.compile()


def _launch_compiled(launch: Launch) -> None:
    _kernels_for(launch).run()


@functools.cache
def _guarded_kernel(variant: Variant, *_: Any) -> Callable[..., Any]:
    """The other arguments are what else would make Dynamo compile again."""
    name = variant.stage.function.__name__
    return compiled_function(kernel_function(variant), name, inductor_compile)


class GuardedKernels(TorchKernels):
    """A call of `torch.compile`'s function for each tensor, or pack of small ones."""

    def packs(self) -> Packs:
        return self.job.batch.memo(Packs)

    def piece_limit(self) -> int | None:
        """Compiled code has no temporaries, unless it rounds."""
        return 2 * piece_size(self.job.batch.device) if self.stochastic else None

    @functools.cached_property
    def _table(self) -> Tensor:
        return self.launch.scalar_table(self.variant.dtype)

    def scalars_of(self, member: int) -> Any:
        return self._table[member % len(self._table)].detach()

    def call(
        self, variant: Variant, data: Any, extras: Any, inputs: Any, *rest: Any
    ) -> list[Tensor]:
        # Dynamo would compile again for one element, or for a single block of codes.
        if any(x is not None and x.numel() == 1 for x in (data[PARAM], *extras)):
            return super().call(variant, data, extras, inputs, *rest)
        # Inductor assumes that no two inputs share memory, as a gradient and a state may.
        addresses = [x.data_ptr() for x in data if x is not None]
        if len(set(addresses)) < len(addresses):
            data[GRAD] = data[GRAD].clone()
        # Dynamo would specialise on the shape of a view's base.
        lists = [
            [x if x is None else x.detach() for x in xs]
            for xs in (data, extras, inputs)
        ]
        scalars, skip = rest[0], self.job.skip
        for tensors in (*lists, scalars if type(scalars) is list else ()):
            for tensor in tensors:
                if tensor is not None:
                    mark_length_dynamic(tensor)
        absent = tuple(x is None for x in (skip, *inputs))
        kernel = _guarded_kernel(variant, self.job.batch.device, absent)
        if kernel not in _unbuilt_kernels:
            try:
                results: list[Tensor] = kernel(*lists, *rest, skip)
                return results
            except compile_errors() as error:
                _unbuilt_kernels.add(kernel)
                warn_uncompiled(error)
        self.job.note_stages("torch.compile failed")
        return super().call(variant, data, extras, inputs, *rest)
