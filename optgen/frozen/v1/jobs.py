"""A batch is a plan for parameters that can be stepped together; a job is one step of it."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from .layouts import flat
from .noise import counter_start, parameter_keys
from .precision import Format, decode, encode
from .quantization import block_count
from .rule import Facts, Group, Rule, Steps
from .scalars import Value, where, widest_dtype
from .shards import Sharding
from .stacks import Alone, Stack, upload

CPU_PIECE = 1 << 18
"""Elements that eager code works on at a time, so that its temporaries stay in cache."""
DEVICE_PIECE = 1 << 26


class Implementation(Protocol):
    name: str

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run on `device`, if it cannot."""

    def capacity(self, rule: Rule, device: torch.device) -> float:
        """The most elements in a batch of more than one parameter."""

    def prepare(self, job: "Job") -> None:
        """Does whatever might fail, before any tensor changes."""

    def run(self, job: "Job") -> Steps: ...


@dataclass(eq=False)
class Batch:
    """It holds no tensor, and is used again only after a check against the real ones."""

    rule: Rule
    implementation: Implementation
    members: list[int]
    """Indices among the group's parameters that have a gradient."""
    positions: list[int]
    """Indices among all of the optimizer's parameters."""
    device: torch.device
    dtype: torch.dtype
    """The dtype of the arithmetic."""
    facts: Facts
    layout: tuple[Any, ...]
    keys: list[str]
    """The entries' tensors, which follow the parameters and gradients as columns."""
    operands: list[tuple[int, int | None, Format] | None]
    """For each operand that exists: its column, its extra column, and its format."""
    small: list[tuple[int, tuple[int, ...]] | None]
    """For each small state that exists: its column and its working shape."""
    step: str | None
    sizes: list[int]
    """Each parameter's number of elements, here on this rank."""
    whole_sizes: list[int]
    complex: bool = False
    ordinary: bool = True
    """False for tensor subclasses, which are neither flattened nor copied."""
    copied: bool = False
    """Whether some operands must be copied into the order of the others."""
    sharding: Sharding | None = None
    note: str = ""
    unchanged: Callable[..., bool] | None = None
    pointers: list[list[int]] = field(default_factory=list)
    cells: dict[int, list[ctypes.c_float | ctypes.c_double]] = field(
        default_factory=dict
    )
    """By column, the memory of the step counts and scalar states, on the CPU. It is
    valid while `pointers` is, and ten times as quick as a tensor to read and write."""
    cache: dict[Any, Any] = field(default_factory=dict)


class Operand:
    """The tensors of one role: all the parameters, gradients, or first moments."""

    __slots__ = ("data", "extra", "format", "pointers")

    def __init__(
        self,
        data: list[Tensor],
        extra: list[Tensor] | None,
        form: Format,
        pointers: list[int] | None = None,
    ) -> None:
        self.data, self.extra, self.format, self.pointers = data, extra, form, pointers

    def addresses(self) -> list[int]:
        return self.pointers or list(map(Tensor.data_ptr, self.data))

    def slice(self, index: int, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Elements of one tensor, with their part of its extra tensor."""
        data = flat(self.data[index])
        extra = None if self.extra is None else flat(self.extra[index])
        if stop - start == data.numel():
            return data, extra
        if extra is not None:
            extra = (
                extra[start:stop]
                if self.format.kahan
                else extra[block_count(start) : block_count(stop)]
            )
        return data[start:stop], extra


@dataclass(eq=False)
class Job:
    batch: Batch
    group: Group
    owners: list[Tensor]
    """The parameters as the optimizer knows them."""
    columns: list[list[Tensor]]
    operands: list[Operand | None]
    facts: Facts
    scalars: Any
    on_device: bool
    """Whether some scalars are tensors, which must not be read."""
    skip: Tensor | None
    """True, on the device, where a GradScaler found an overflow."""
    sizes: list[int]
    sharding: Sharding | None
    shared: dict[str, Value]
    """The shared numbers: as they were before the step, and then after it."""

    @property
    def params(self) -> list[Tensor]:
        return self.present[0][1].data

    @property
    def present(self) -> list[tuple[int, Operand]]:
        return [
            (slot, operand) for slot, operand in enumerate(self.operands) if operand
        ]

    def stack(self, count: int) -> Stack:
        batch = self.batch
        rank = max(len(batch.facts.shape), batch.rule.rank) if batch.rule.shaped else 0
        return Stack(count, rank, batch.facts.shape, batch.dtype, batch.device)

    def alone(self) -> Alone:
        return Alone(self.batch.facts.shape, self.batch.dtype, self.batch.device)

    @functools.cached_property
    def keys(self) -> Tensor:
        """Each parameter's key for stochastic rounding."""
        batch = self.batch
        if "positions" not in batch.cache:
            batch.cache["positions"] = upload(
                batch.positions, torch.int64, batch.device
            )
        return parameter_keys(
            self.group.get("rounding_seed") or 0,
            self.facts.step,
            batch.cache["positions"],
        )

    def small_values(self, stack: Alone, members: slice) -> list[Value]:
        """The small states of some members, as the generated code takes them."""
        values: list[Value] = []
        for info, place in zip(self.batch.rule.small, self.batch.small, strict=True):
            if info.shape == "shared":
                values.append(self.shared[info.key])
            elif place is None:
                values.append(0.0 if info.shape == "scalar" else None)
            elif (common := self._common_value(place[0], members)) is not None:
                values.append(common)
            else:
                tensors = self.columns[place[0]][members]
                if not info.keepdim:
                    tensors = [tensor.view(place[1]) for tensor in tensors]
                dtype = (
                    widest_dtype(stack.device)
                    if info.shape == "scalar"
                    else stack.dtype
                )
                values.append(stack.of(tensors if stack.lead else tensors[0], dtype))
        return values

    def _cells(self, column: int, members: slice) -> Sequence[Any]:
        whole = len(self.columns[0]) == len(self.batch.members)
        return (
            self.batch.cells.get(column, [])[members]
            if whole and not self.on_device
            else []
        )

    def _common_value(self, column: int, members: slice) -> float | None:
        """A scalar state as one float, where all the members agree on it."""
        values = [cell.value for cell in self._cells(column, members)]
        return values[0] if values and values.count(values[0]) == len(values) else None

    def store_small(
        self, stack: Alone, members: slice, old: Sequence[Value], new: Sequence[Value]
    ) -> dict[str, Value]:
        """Stores what the generated code returned, and returns its shared numbers."""
        shared: dict[str, Value] = {}
        for info, place, before, value in zip(
            self.batch.rule.small, self.batch.small, old, new, strict=True
        ):
            if value is before:
                continue
            if self.skip is not None and (place or info.shape == "shared"):
                value = where(self.skip, before, value)
            if info.shape == "shared":
                # Shared tensors are overwritten in place, one after another.
                taken = any(value is x for x in (*old, *shared.values()))
                if taken and isinstance(value, Tensor):
                    value = value.clone()
                shared[info.key] = value
            elif (
                place
                and type(value) is float
                and (cells := self._cells(place[0], members))
            ):
                for cell in cells:
                    cell.value = value
            elif place is not None:
                tensors = self.columns[place[0]][members]
                if isinstance(stack, Stack):
                    parts = stack.unstack(value, place[1])
                elif isinstance(value, Tensor):
                    parts = [
                        value.expand((1,) * (value.ndim - len(place[1])) + place[1])
                    ]
                else:
                    parts = [torch.full_like(tensors[0], value)]
                if parts[0].shape != tensors[0].shape:
                    parts = [part.reshape(tensors[0].shape) for part in parts]
                if torch.is_grad_enabled():
                    for tensor, part in zip(tensors, parts, strict=True):
                        tensor.copy_(part)
                else:
                    torch._foreach_copy_(tensors, list(parts))
        return shared

    def load(self, slot: int, index: int, start: int, stop: int) -> Tensor:
        """Elements of an operand in the dtype of the arithmetic; a view where possible."""
        operand = dict(self.present)[slot]
        return decode(
            *operand.slice(index, start, stop), operand.format, self.batch.dtype
        )

    def store(self, slot: int, index: int, start: int, value: Tensor) -> None:
        """The inverse of `load`, in pieces, as rounding makes many temporaries."""
        operand = dict(self.present)[slot]
        form = operand.format
        counter = counter_start(self.keys[index], slot) if form.dither else 0
        piece = CPU_PIECE if self.batch.device.type == "cpu" else DEVICE_PIECE
        for offset in range(0, len(value), piece):
            part, first = value[offset : offset + piece], start + offset
            targets = operand.slice(index, first, first + len(part))
            for target, result in zip(
                targets, encode(part, form, counter + first), strict=True
            ):
                if target is not None and result is not None:
                    target.copy_(
                        result
                        if self.skip is None
                        else torch.where(self.skip, target, result)
                    )

    @contextmanager
    def replaced(
        self, operands: list[Operand | None], sizes: list[int] | None = None
    ) -> Iterator[None]:
        """Lets an implementation see stand-ins for the operands."""
        before = self.operands, self.sizes
        self.operands, self.sizes = operands, sizes or self.sizes
        yield
        self.operands, self.sizes = before

    @contextmanager
    def as_floats(self) -> Iterator[None]:
        """Stand-ins in the dtype of the arithmetic, which are rounded once, at the end."""
        plain = Format(self.batch.dtype)
        operands = list(self.operands)
        changed = [
            (slot, operand) for slot, operand in self.present if operand.format != plain
        ]
        for slot, _ in changed:
            values = [
                self.load(slot, index, 0, p.numel()).as_strided(p.shape, p.stride())
                for index, p in enumerate(self.params)
            ]
            operands[slot] = Operand(values, None, plain)
        with self.replaced(operands):
            yield
        for slot, _ in changed:
            for index, value in enumerate(
                getattr(operands[slot], "data", ()) if slot != 1 else ()
            ):
                self.store(slot, index, 0, flat(value))


def pieces(
    sizes: Sequence[int], limit: int, most: int = 1 << 30
) -> Iterator[tuple[slice, int, int]]:
    """Runs of up to `most` small tensors, and parts of large ones, of `limit` elements.

    A part comes with its range; a run has the range (0, 0).
    """
    first, total = 0, 0
    for index, size in enumerate(sizes):
        if index > first and (total + size > limit or index - first == most):
            yield slice(first, index), 0, 0
            first, total = index, 0
        if size > limit:
            for start in range(0, size, limit):
                yield slice(index, index + 1), start, min(start + limit, size)
            first = index + 1
        else:
            total += size
    if first < len(sizes):
        yield slice(first, len(sizes)), 0, 0
