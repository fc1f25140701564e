"""Stages as torch code on flat tensors, run eagerly or by `torch.compile`.

A kernel sees only 1-D tensors and a tensor of scalars, so neither the model, the
schedule nor the step count can make it compile again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compiled import CompiledKernel
from .jobs import CPU_PIECE, DEVICE_PIECE
from .noise import counter_start
from .packs import Pack, packs_of
from .precision import decode, encode
from .rule import Output, Stage
from .staged import Launch, Window
from .torch_private import mark_length_dynamic


class Variant(NamedTuple):
    """All that a kernel is specialised on."""

    stage: Stage
    switches: tuple[bool, ...]
    formats: tuple[Any, ...]
    """Each operand's `Format`, or None."""
    outputs: tuple[Output | None, ...]
    dtype: torch.dtype
    packed: bool
    """Whether scalars come per element, and reductions are left to the caller."""


def _kernel_for(variant: Variant) -> Callable[..., list[Tensor]]:
    stage, switches, formats, outputs, dtype, packed = variant
    function, reads = stage.function, stage.reads

    def kernel(
        data: Any, extras: Any, inputs: Any, scalars: Any, counters: Any, skip: Any
    ) -> list[Tensor]:
        zero = data[0].new_zeros((), dtype=dtype)
        values = [
            zero if data[i] is None else decode(data[i], extras[i], formats[i], dtype)
            for i in reads
        ]
        if (
            torch.is_grad_enabled()
        ):  # Autograd needs the values that the stores overwrite.
            values = [value.clone() for value in values]
        given = [zero if x is None else x for x in inputs]
        numbers = scalars.unbind() if isinstance(scalars, Tensor) else scalars
        results, stores = [], []
        for output, value in zip(
            outputs, function(zero, *values, *given, *numbers, *switches), strict=True
        ):
            if output is None:
                continue
            if any(value is old for old in values):
                value = value.clone()
            value = value.expand(data[0].shape)
            if output.action == "store":
                slot = int(output.where or 0)
                stored, extra = encode(
                    value, formats[slot], 0 if counters is None else counters[slot]
                )
                stores += [(data[slot], stored)] + (
                    [] if extra is None else [(extras[slot], extra)]
                )
            elif output.action == "keep" or output.where is not None or packed:
                results.append(value)
            else:  # Inductor would compile a float32 sum again past 4,096 elements.
                results.append(
                    value.amax()
                    if output.action == "amax"
                    else value.sum(dtype=torch.float64 if value.is_cpu else dtype)
                )
        for target, value in stores:
            target.copy_(value if skip is None else torch.where(skip, target, value))
        return results

    return kernel


_eager_kernel = functools.cache(_kernel_for)


@functools.cache
def _compiled_kernel(variant: Variant, *_: Any) -> CompiledKernel:
    return CompiledKernel(_kernel_for(variant), variant.stage.function.__name__)


def _expanded(window: Window, members: slice, dtype: torch.dtype) -> Tensor:
    rows = window.rows[members].to(dtype).view(-1, 1, window.inner)
    return rows.expand(-1, window.reduced, -1).reshape(-1).contiguous()


class TorchKernels:
    """Launches stages. With `pack`, small tensors share a call."""

    def __init__(self, compiled: bool, pack: bool) -> None:
        self.compiled, self.pack = compiled, pack

    def __call__(self, launch: Launch) -> None:
        _Calls(launch, self.compiled, self.pack).run()


class _Calls:
    """The calls of one launch."""

    def __init__(self, launch: Launch, compiled: bool, pack: bool) -> None:
        self.launch, self.job = launch, launch.job
        job, stage = launch.job, launch.stage
        self.compiled = compiled
        self.outputs = tuple(o if launch.wanted(o) else None for o in stage.outputs)
        self.stored = [
            int(o.where or 0) for o in self.outputs if o and o.action == "store"
        ]
        used = {0, *stage.reads, *self.stored}
        self.operands = [
            o if slot in used else None for slot, o in enumerate(job.operands)
        ]
        formats = tuple(operand and operand.format for operand in self.operands)
        self.dithers = any(form and form.dither for form in formats)
        self.cpu = job.batch.device.type == "cpu"
        varying = any(isinstance(x, Tensor) and x.numel() > 1 for x in launch.scalars)
        self.per_parameter = varying or any(w and not w.reduced for w in launch.results)
        # On the CPU, a second graph for scalars per element would cost more than it saves.
        self.pack = (
            pack
            and not self.dithers
            and not (self.cpu and self.per_parameter)
            and job.batch.ordinary
        )
        switches = tuple(bool(job.scalars.switches[i]) for i in stage.switches)
        self.variant = Variant(
            stage, switches, formats, self.outputs, job.batch.dtype, False
        )
        self.table = (
            launch.scalar_table(job.batch.dtype)
            if compiled or self.pack and varying
            else None
        )
        self.common_scalars = None if varying else self._scalars_of(0)
        self.repeats = self.cpu and bool(self.stored) and not self.dithers
        self.kernels: dict[tuple[bool, bool], Callable[..., list[Tensor]]] = {}

    def run(self) -> None:
        sizes = self.job.sizes
        packs, alone = packs_of(self.job) if self.pack else ([], range(len(sizes)))
        for pack in packs:
            self._packed(pack)
        limit = 1 << 62
        # Compiled code has no temporaries, unless it rounds; eager code has many.
        if (
            self.stored
            and not self.launch.inputs
            and self.job.batch.ordinary
            and (self.dithers or not self.compiled)
        ):
            limit = CPU_PIECE << self.compiled if self.cpu else DEVICE_PIECE
        for index in alone:
            for start in range(0, sizes[index], limit):
                self._single(index, start, min(start + limit, sizes[index]))

    def _call(
        self,
        data: list[Any],
        extras: list[Any],
        inputs: list[Any],
        scalars: Any,
        counters: Any,
        packed: bool = False,
    ) -> list[Tensor]:
        # Dynamo would compile again for one element, or for a single block of codes.
        compiled = self.compiled and all(
            x is None or x.numel() > 1 for x in (data[0], *extras)
        )
        pointers = [x.data_ptr() for x in data if x is not None] if compiled else []
        if len(set(pointers)) < len(
            pointers
        ):  # A gradient that is a state, or its parameter.
            data[1] = data[1].clone()
        kernel = self.kernels.get((compiled, packed))
        if self.repeats and isinstance(kernel, CompiledKernel) and kernel.repeatable:
            kernel.again(data, extras, inputs, scalars, counters, self.job.skip)
            return []
        if compiled:  # Dynamo would specialise on the shape of a view's base.
            data, extras, inputs = (
                [x if x is None else x.detach() for x in xs]
                for xs in (data, extras, inputs)
            )
        if kernel is None:
            variant = self.variant._replace(packed=packed)
            others = (
                self.job.batch.device,
                self.job.skip is None,
                tuple(x is None for x in inputs),
            )
            kernel = (
                _compiled_kernel(variant, *others)
                if compiled
                else _eager_kernel(variant)
            )
            self.kernels[compiled, packed] = kernel
            for tensor in (
                (*data, *extras, *inputs, *(scalars if type(scalars) is list else ()))
                if compiled
                else ()
            ):
                if tensor is not None:
                    mark_length_dynamic(tensor)
        return kernel(data, extras, inputs, scalars, counters, self.job.skip)

    def _scalars_of(self, index: int) -> Any:
        if self.table is not None:
            return self.table[index].detach()
        dtype = self.variant.dtype
        return [
            x.reshape(-1)[index % x.numel()].to(dtype) if isinstance(x, Tensor) else x
            for x in self.launch.scalars
        ]

    def _inputs(self, members: slice) -> list[Tensor | None]:
        return [
            w and _expanded(w, members, self.variant.dtype) for w in self.launch.inputs
        ]

    def _single(self, index: int, start: int, stop: int) -> None:
        slices = [
            o.slice(index, start, stop) if o else (None, None) for o in self.operands
        ]
        counters = None
        if self.dithers:
            slots = torch.arange(len(self.operands), device=self.job.batch.device)
            counters = counter_start(self.job.keys[index], slots) + start
        data, extras = map(list, zip(*slices, strict=True))
        members = slice(index, index + 1)
        scalars = (
            self._scalars_of(index)
            if self.common_scalars is None
            else self.common_scalars
        )
        for action, window, value in self._results(
            self._call(data, extras, self._inputs(members), scalars, counters)
        ):
            window.rows[members] = _reduced(value, action, window).view(1, -1)

    def _packed(self, pack: Pack) -> None:
        data = [
            operand and pack.gather(slot, operand)
            for slot, operand in enumerate(self.operands)
        ]
        scalars = self.common_scalars
        if self.table is not None and scalars is None:
            columns = self.table[pack.indices].T.repeat_interleave(
                pack.lengths, dim=1, output_size=pack.size
            )
            scalars = [column.contiguous().detach() for column in columns]
        inputs = self._inputs(slice(pack.members[0], pack.members[-1] + 1))
        results = self._call(
            data, [None] * len(data), inputs, scalars, None, self.per_parameter
        )
        for slot, operand in enumerate(self.operands):
            if operand and slot in self.stored:
                pack.scatter(slot, operand)
        for action, window, value in self._results(results):
            if not window.reduced:
                value = torch.segment_reduce(
                    value, action.removeprefix("a"), lengths=pack.lengths, unsafe=True
                )
            window.rows[pack.indices] = (
                _reduced(value, action, window)
                .view(len(pack.members), -1)
                .to(window.rows.dtype)
            )

    def _results(self, values: list[Tensor]) -> list[tuple[str, Window, Tensor]]:
        if not values:
            return []
        wanted = [
            (o, w)
            for o, w in zip(self.outputs, self.launch.results, strict=True)
            if o and w
        ]
        return [
            ("amax" if o.action == "amax" else "sum", w, x)
            for (o, w), x in zip(wanted, values, strict=True)
        ]


def _reduced(value: Tensor, action: str, window: Window) -> Tensor:
    """A kernel's summands reduced along a window. A whole reduction is done already."""
    if window.reduced > 1:
        value = getattr(value.reshape(-1, window.reduced, window.inner), action)(1)
    return value.contiguous()


# Kept for modules that import them from here.
from .packs import SMALL_TENSOR, packed_copies  # noqa
