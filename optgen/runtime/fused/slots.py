"""A stage that stores, on the CPU: one graph steps several tensors where they lie.

Each of the graph's slots has a length of its own, so no model compiles it again.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.job import Unbuildable
from ..core.operands import GRAD, PARAM
from ..core.strides import flat
from ..stages.kernel_function import Variant, kernel_function
from ..stages.torch_kernels import TorchKernels
from .compiled import DirectGraph, warn_uncompiled
from .torch_private import compile_errors, compiler_stance, mark_length_dynamic

SLOTS = 4
"""More slots would save little time in a step, and each adds a second to compiling."""
_TRACED_LENGTHS = ((1024, 1025, 1026, 1027), (3, 4099, 37, 2))
_tracing = threading.Lock()


class _SlotKernel:
    """A slot's arguments are its length, its scalars, its operands, the parameter's
    extra tensor, and its inputs."""

    def __init__(
        self,
        variant: Variant,
        extra: torch.dtype | None,
        inputs: tuple[bool, ...],
        scalars: int,
    ) -> None:
        self._dtype, self._scalars = variant.dtype, scalars
        self._dtypes = [*(x and x.dtype for x in variant.storages), extra]
        self._dtypes += [variant.dtype if given else None for given in inputs]
        with torch.inference_mode(False):
            self.padding = self._slot(0)
        kernel, count = kernel_function(variant), len(variant.storages)
        width = len(self.padding)

        def slots(arguments: Sequence[Any]) -> None:
            for start in range(0, SLOTS * width, width):
                scalars, *tensors = arguments[start + 1 : start + width]
                extras = [tensors[count], *[None] * (count - 1)]
                kernel(
                    tensors[:count], extras, tensors[count + 1 :], scalars, None, None
                )

        self.eager = slots
        self._direct = DirectGraph(slots, variant.stage.function.__name__)

    def _slot(self, length: int) -> list[Any]:
        scalars = torch.ones(self._scalars, dtype=self._dtype, device="cpu")
        tensors = (x and scalars.new_ones(length, dtype=x) for x in self._dtypes)
        return [length, scalars, *tensors]

    def _example(self, lengths: Sequence[int]) -> list[Any]:
        slots = list(map(self._slot, lengths))
        for tensor in chain.from_iterable(slot[2:] for slot in slots):
            if tensor is not None:
                mark_length_dynamic(tensor)
        return list(chain.from_iterable(slots))

    def function(self) -> Callable[[Sequence[Any]], object]:
        if compiler_stance() == "force_eager":
            return self.eager
        with _tracing:
            try:
                if self._direct.graph is None:
                    self._direct.trace(*map(self._example, _TRACED_LENGTHS))
            except compile_errors() as error:
                raise Unbuildable(f"torch.compile failed: {error}") from error
        return self._direct.graph or self.eager


_slot_kernel = functools.cache(_SlotKernel)


class _BatchSlots:
    """What the steps of one batch reuse."""

    def __init__(self, batch: Batch) -> None:
        self.unbuilt: set[_SlotKernel] = set()
        self._row_major: bool | None = None
        self._aliases: dict[Hashable, list[Tensor]] = {}
        self._gradient_addresses: list[int] = []

    def flat_gradients(self, grads: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """Aliases for gradients that lie where the last step's did; else new views."""
        if addresses == self._gradient_addresses:
            return self.aliases(GRAD, grads)
        self._gradient_addresses = addresses
        self._aliases.pop(GRAD, None)
        if self._row_major is None:
            self._row_major = all(x.is_contiguous() for x in grads)
        return list(map(torch.flatten if self._row_major else flat, grads))

    def aliases(self, key: Hashable, tensors: list[Tensor]) -> list[Tensor]:
        """Flat tensors over the same memory. A view takes as long to make as a small
        tensor to step, and one that was kept would keep its memory alive. These own none,
        and are valid while the batch's fingerprint matches."""
        if key not in self._aliases:
            with torch.inference_mode(False):
                self._aliases[key] = list(map(_alias, tensors))
        return self._aliases[key]


def _alias(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(0)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


class SlotKernels(TorchKernels):
    def _kernel(self) -> _SlotKernel:
        launch, extra = self.launch, self.job.operand(PARAM).extra
        given = tuple(window is not None for window in launch.inputs)
        extra_dtype = extra[0].dtype if extra else None
        return _slot_kernel(self.variant, extra_dtype, given, len(launch.scalars))

    def compile(self) -> None:
        self._kernel().function()

    def run(self) -> None:
        job, launch, kernel = self.job, self.launch, self._kernel()
        if job.skip is not None and job.skip.item():
            return
        unbuilt = job.batch.memo(_BatchSlots).unbuilt
        try:
            function = kernel.eager if kernel in unbuilt else kernel.function()
        except Unbuildable as error:
            function = kernel.eager
            unbuilt.add(kernel)
            warn_uncompiled(error)

        job.mark_written()
        count, table = len(job.sizes), launch.scalar_table(self.variant.dtype)
        scalars = table.unbind() if self.varying else [table[0]] * count
        columns = [
            self._flat(i, x.data if x else None) for i, x in enumerate(self.operands)
        ]
        columns.append(self._flat("extra", job.operand(PARAM).extra))
        if launch.inputs:
            inputs = (self.inputs_of(slice(i, i + 1)) for i in range(count))
            columns += zip(*inputs, strict=True)
        slots = zip(job.sizes, scalars, *columns, strict=True)
        arguments = [*chain.from_iterable(slots), *kernel.padding * (-count % SLOTS)]
        width = SLOTS * len(kernel.padding)
        for start in range(0, len(arguments), width):
            function(arguments[start : start + width])

    def _flat(self, key: Hashable, tensors: list[Tensor] | None) -> Sequence[Any]:
        job, kept = self.job, self.job.batch.memo(_BatchSlots)
        if tensors is None:
            return [None] * len(job.sizes)
        if key != GRAD:
            return (
                list(map(flat, tensors)) if job.adapted else kept.aliases(key, tensors)
            )
        # Inductor assumes that no two inputs share memory, as a gradient and a state may.
        fingerprint = job.batch.fingerprint
        if not fingerprint or fingerprint.gradient_is_state:
            return [flat(x.clone()) for x in tensors]
        if job.adapted:
            return list(map(flat, tensors))
        return kept.flat_gradients(tensors, fingerprint.gradient_addresses)
