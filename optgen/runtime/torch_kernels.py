"""Stages as torch code on flat tensors, run eagerly or by `torch.compile`.

A kernel sees only 1-D tensors and a tensor of scalars, so neither the model, the
schedule nor the step count can make it compile again.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .jobs import CPU_PIECE, DEVICE_PIECE, Job, Operand, pieces
from .layouts import as_one, flat, has_memory
from .noise import counter_start
from .precision import decode, encode
from .rule import Output, Stage
from .stacks import reduce_segments, upload
from .staged import Launch, Window
from .torch_private import mark_length_dynamic

SMALL_TENSOR = 1 << 16
"""Tensors with fewer elements cost less to copy together than to call for."""
PACK_SIZE = 1 << 19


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
            else:
                results.append(value.amax() if output.action == "amax" else value.sum())
        for target, value in stores:
            target.copy_(value if skip is None else torch.where(skip, target, value))
        return results

    return kernel


_eager_kernel = functools.cache(_kernel_for)


@functools.cache
def _compiled_kernel(variant: Variant, *_: Any) -> Callable[..., list[Tensor]]:
    kernel: Any = _kernel_for(variant)
    # Dynamo counts recompilations, and remembers sizes, by code object and by name.
    name = f"{variant.stage.function.__name__}_{_compiled_kernel.cache_info().currsize}"
    own = types.FunctionType(
        kernel.__code__.replace(co_name=name),
        kernel.__globals__,
        closure=kernel.__closure__,
    )
    # Without dynamic threads, a small first tensor would fix the kernel at one thread.
    return torch.compile(own, fullgraph=True, options={"cpp.dynamic_threads": True})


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
        self.pack = pack and not self.dithers and not (self.cpu and self.per_parameter)
        self.pack &= job.batch.ordinary and not (
            self.per_parameter and job.group.get("capturable")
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
        self.kernels: dict[tuple[bool, bool], Callable[..., list[Tensor]]] = {}

    def run(self) -> None:
        sizes = self.job.sizes
        small = (
            [i for i, n in enumerate(sizes) if 0 < n < SMALL_TENSOR]
            if self.pack
            else []
        )
        if self.job.batch.rule.shaped or len(small) < 2:
            small = small if len(small) == len(sizes) > 1 else []
        for members, _, _ in pieces(
            [sizes[i] for i in small], PACK_SIZE if self.cpu else DEVICE_PIECE
        ):
            self._packed(small[members])
        # Compiled code has no temporaries, unless it rounds; eager code has many.
        cut = (
            self.stored
            and not self.launch.inputs
            and (self.dithers or not self.compiled)
        )
        limit = (
            (CPU_PIECE << 2 * self.compiled if self.cpu else DEVICE_PIECE)
            if cut and self.job.batch.ordinary
            else 1 << 62
        )
        for index in sorted(set(range(len(sizes))).difference(small)):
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
            len(x) > 1 for x in (data[0], *extras) if x is not None
        )
        if compiled:
            data, extras, inputs = (
                [x if x is None else x.detach() for x in xs]
                for xs in (data, extras, inputs)
            )
            if data[1] is not None and any(
                x is not None and x.data_ptr() == data[1].data_ptr()
                for x in (data[0], *data[2:])
            ):
                data[1] = data[1].clone()
        if (compiled, packed) not in self.kernels:
            variant = self.variant._replace(packed=packed)
            others = (
                self.job.batch.device,
                self.job.skip is None,
                tuple(x is None for x in inputs),
            )
            self.kernels[compiled, packed] = (
                _compiled_kernel(variant, *others)
                if compiled
                else _eager_kernel(variant)
            )
            if compiled:
                for tensor in (
                    *data,
                    *extras,
                    *inputs,
                    *(scalars if isinstance(scalars, list) else ()),
                ):
                    if tensor is not None:
                        mark_length_dynamic(tensor)
        return self.kernels[compiled, packed](
            data, extras, inputs, scalars, counters, self.job.skip
        )

    def _scalars(self, index: int) -> Any:
        if self.table is not None:
            return self.table[index % len(self.table)].detach()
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
        self._collect(
            self._call(
                data, extras, self._inputs(members), self._scalars(index), counters
            ),
            [index],
        )

    def _packed(self, members: list[int]) -> None:
        sizes = [self.job.sizes[i] for i in members]
        data: list[Tensor | None] = []
        copies = []
        for slot, operand in enumerate(self.operands):
            joined, parts = (
                self._joined(slot, operand, members) if operand else (None, None)
            )
            data.append(joined)
            if operand and parts and slot in self.stored:
                copies.append(([operand.data[i] for i in members], parts))
        scalars = self._scalars(members[0])
        if self.table is not None and len(self.table) > 1:
            rows, counts = (
                upload(x, torch.int64, self.table.device) for x in (members, sizes)
            )
            scalars = [
                c.contiguous()
                for c in self.table[rows].T.repeat_interleave(
                    counts, dim=1, output_size=sum(sizes)
                )
            ]
        inputs = self._inputs(slice(members[0], members[-1] + 1))
        results = self._call(
            data, [None] * len(data), inputs, scalars, None, self.per_parameter
        )
        for targets, parts in copies:
            torch._foreach_copy_(targets, parts)
        self._collect(results, members)

    def _joined(
        self, slot: int, operand: Operand, members: list[int]
    ) -> tuple[Tensor, list[Tensor] | None]:
        """Small tensors as one; and, if that is a copy, its part for each of them."""
        tensors = [operand.data[i] for i in members]
        if slot > 1 and operand.pointers and has_memory(tensors[0]):
            view = as_one(tensors, [operand.pointers[i] for i in members])
            if view is not None:
                return view, None
        joined, parts = _scratch(self.job, slot, members, tensors)
        torch._foreach_copy_(parts, tensors)
        return joined, parts

    def _collect(self, results: Sequence[Tensor], members: list[int]) -> None:
        wanted = [
            (o, w)
            for o, w in zip(self.outputs, self.launch.results, strict=True)
            if o and w
        ]
        for (output, window), value in zip(wanted, results, strict=True):
            action = "amax" if output.action == "amax" else "sum"
            if window.reduced:
                value = getattr(
                    value.reshape(-1, window.reduced, window.inner), action
                )(1)
            elif value.ndim:
                value = reduce_segments(
                    value, [self.job.sizes[i] for i in members], action
                )
            adjacent = members[-1] - members[0] == len(members) - 1
            rows = (
                slice(members[0], members[-1] + 1)
                if adjacent
                else upload(members, torch.int64, value.device)
            )
            window.rows[rows] = value.view(len(members), -1).to(window.rows.dtype)


def _scratch(
    job: Job, slot: int, members: list[int], tensors: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Memory for a pack, and views of it like the tensors. Views are slow to make, so a
    batch keeps them; its packs share the memory, which holds nothing between calls."""
    cache, total = job.batch.cache, sum(job.sizes[i] for i in members)
    key = ("pack", slot, members[0], len(members), total)
    if key not in cache or job.batch.copied:
        if len(cache.get(("scratch", slot), ())) < total:
            room = min(sum(n for n in job.sizes if n < SMALL_TENSOR), PACK_SIZE)
            cache["scratch", slot] = tensors[0].new_empty(max(total, room))
        joined = cache["scratch", slot][:total]
        parts = joined.split([job.sizes[i] for i in members])
        cache[key] = joined, [
            part.as_strided(t.shape, t.stride())
            for part, t in zip(parts, tensors, strict=True)
        ]
    found: tuple[Tensor, list[Tensor]] = cache[key]
    return found


def packed_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of dense tensors of one dtype that lie side by side, as a pack needs them."""
    joined = torch.cat([flat(tensor) for tensor in tensors])
    parts = joined.split([tensor.numel() for tensor in tensors])
    # Not views: they would share a version counter, and could not be changed apart.
    return [
        joined.new_empty(0).set_(
            joined.untyped_storage(), part.storage_offset(), t.shape, t.stride()
        )
        for part, t in zip(parts, tensors, strict=True)
    ]
