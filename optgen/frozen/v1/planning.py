"""Sorts a group's parameters into batches, and checks every tensor on the way.

This is the slow path. It changes nothing: new states wait in the plan until the whole
step is known to be possible.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .adapters import conforms, needs_row_major
from .choosing import eager
from .jobs import Batch, Implementation
from .layouts import (
    fits_its_storage,
    has_memory,
    is_dense,
    is_ordinary,
    overlaps_itself,
    sharing_memory,
)
from .packs import SMALL_TENSOR, packed_copies
from .precision import FLOATS, Format, compute_dtype
from .rule import Entry, Group, Rule
from .scalars import Value
from .shards import Sharding, is_sharded, local, placed_like
from .states import (
    COMPENSATION,
    complete,
    existing,
    facts_of,
    param_format,
    real_view,
    scale_key,
    state_format,
    step_storage,
    working_shape,
)
from .torch_private import same_metadata

_COPIED_CAPACITY = 1 << 19
_CELLS: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}


class Request(NamedTuple):
    """The parameters of one group that have a gradient."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    positions: Sequence[int]


@dataclass
class Plan:
    settings: tuple[Any, ...]
    positions: Sequence[int]
    batches: list[Batch] = field(default_factory=list)
    changes: list[Entry] = field(default_factory=list)
    """For each parameter, what its entry gains once the step goes ahead."""
    repeated: list[int] = field(default_factory=list)
    """Parameters that are listed again, and take another step afterwards."""


def settings_of(group: Group) -> tuple[Any, ...]:
    dtypes = group.get("state_dtype")
    return (
        group.get("capturable"),
        group.get("rounding"),
        dict(dtypes) if type(dtypes) is dict else dtypes,
    )


class _Traits(NamedTuple):
    """What the parameters of a batch have in common."""

    implementation: Implementation
    device: torch.device
    dtype: torch.dtype
    step_count: float | None
    new: frozenset[str]
    shape: Any
    keys: tuple[str, ...]
    operands: tuple[tuple[int, int | None, Format] | None, ...]
    mesh: Any
    ordinary: bool
    note: str
    apart: int | None
    """Set, to its own index, for a parameter that must have a batch to itself."""


def check_parameter(rule: Rule, p: Tensor, group: Group) -> None:
    if p.layout is not torch.strided:
        raise RuntimeError(f"{rule.name} requires dense parameter tensors")
    if p.is_complex() and not rule.complex:
        raise RuntimeError(f"{rule.name} does not support complex parameters")
    if p.dtype.to_real() not in FLOATS:
        raise RuntimeError(f"{rule.name} does not support {p.dtype} parameters")
    if overlaps_itself(local(p)):
        raise RuntimeError(
            "several elements of a parameter share one place in memory; clone it"
        )
    if rule.decomposes and group.get("capturable"):
        raise ValueError(
            f"{rule.name} cannot be capturable: its decompositions read values back to the host"
        )


def _check_gradient(rule: Rule, p: Tensor, grad: Tensor) -> None:
    sparse = grad.layout is not torch.strided
    if sparse and not (rule.sparse and grad.is_sparse):
        kind = "sparse" if grad.is_sparse else str(grad.layout)
        raise RuntimeError(f"{rule.name} does not support {kind} gradients")
    if not sparse and rule.sparse == "only":
        raise RuntimeError(f"{rule.name} does not support dense gradients")
    fits = grad.is_complex() == p.is_complex() and grad.dtype.to_real() in FLOATS
    if (
        grad.shape != p.shape
        or grad.device != p.device
        or not fits
        or is_sharded(grad) != is_sharded(p)
    ):
        raise RuntimeError(
            f"a {grad.dtype} gradient of shape {tuple(grad.shape)} on {grad.device} does not "
            f"fit its {p.dtype} parameter of shape {tuple(p.shape)} on {p.device}"
        )


class Planner:
    def __init__(
        self,
        rule: Rule,
        request: Request,
        choose: Callable[[torch.device], Implementation],
        grad_factor: Value,
    ) -> None:
        self.rule, self.request, self.choose, self.grad_factor = (
            rule,
            request,
            choose,
            grad_factor,
        )
        self.step = step_storage(rule, request.group)

    def plan(self, entries: Sequence[Entry], group: Group) -> tuple[Plan, list[Entry]]:
        """The plan, and the entries as they will be. `group` has readable numbers."""
        rule, (_, params, grads, positions) = self.rule, self.request
        plan = Plan(settings_of(group), positions)
        first_at: dict[int, int] = {}
        news: dict[int, frozenset[str]] = {}
        for index, (p, grad, entry) in enumerate(
            zip(params, grads, entries, strict=True)
        ):
            changes: Entry = {}
            if first_at.setdefault(id(p), index) != index:
                plan.repeated.append(index)
            else:
                _check_gradient(rule, p, grad)
                check_parameter(rule, p, group)
                facts = facts_of(p)._replace(
                    sparse=grad.is_sparse, grad_factor=self.grad_factor
                )
                rule.check("parameter", group, facts)
                if is_sharded(p):
                    grad = grads[index] = placed_like(grad, p)
                changes, news[index] = complete(rule, entry, p, grad, group, facts)
            plan.changes.append(changes)
        merged = [
            entry | changes if changes else entry
            for entry, changes in zip(entries, plan.changes, strict=True)
        ]
        owned = [
            (
                [params[i], *(x for x in merged[i].values() if isinstance(x, Tensor))]
                if i in news
                else []
            )
            for i in range(len(params))
        ]
        entangled = sharing_memory(owned)
        sorted_out: dict[_Traits, list[int]] = {}
        implementations = {
            device: self.choose(device) for device in {p.device for p in params}
        }
        for index, new in news.items():
            traits = self._traits(
                index, merged[index], new, group, index in entangled, implementations
            )
            sorted_out.setdefault(traits, []).append(index)
        turn = positions[0]
        for traits, members in sorted_out.items():
            for part in self._within_capacity(traits, members):
                if traits.implementation.name == "fused" and not traits.note:
                    _pack_new_states(part, plan.changes, merged, rule)
                plan.batches.append(self._batch(traits, part, group))
                plan.batches[-1].cache["turn"] = turn
                turn += len(part)
        return plan, merged

    def _traits(
        self,
        index: int,
        entry: Entry,
        new: frozenset[str],
        group: Group,
        entangled: bool,
        implementations: dict[torch.device, Implementation],
    ) -> _Traits:
        rule, grad = self.rule, self.request.grads[index]
        p: Any = self.request.params[index]
        facts = facts_of(p)
        present = [info for info, _ in existing(rule, rule.layout(group, facts))]
        keys: list[str] = []

        def column(key: str) -> int:
            keys.append(key)
            return len(keys) + 1

        form = param_format(p, group)
        operands: list[Any] = [(0, column(COMPENSATION) if form.kahan else None, form)]
        operands.append((1, None, Format(grad.dtype.to_real())))
        for info in rule.like_param:
            if info not in present:
                operands.append(None)
                continue
            form = state_format(info, entry[info.key], group)
            operands.append(
                (
                    column(info.key),
                    column(scale_key(info.key)) if form.dtype is torch.int8 else None,
                    form,
                )
            )
        elements = [
            p,
            *([] if grad.is_sparse else [grad]),
            *(entry[k] for k in keys if entry[k].shape == p.shape),
        ]
        keys += [info.key for info in present if info.shape != "param"] + ["step"] * (
            self.step == "tensor"
        )
        tensors = [local(x) for x in (*elements, *map(entry.__getitem__, keys))]
        if not all(fits_its_storage(x) for x in tensors if has_memory(x)):
            raise RuntimeError(
                "a parameter, gradient or state has had its memory freed"
            )

        implementation, note = implementations[p.device], ""
        ordinary = all(map(is_ordinary, tensors))
        row_major = needs_row_major(
            rule, [operand[2] for operand in operands if operand]
        )
        reals = [real_view(local(x).resolve_conj()) for x in elements]
        if not ordinary:
            implementation, note = eager(rule, "single"), "a tensor subclass"
        elif grad.is_sparse:
            note = "a sparse gradient"
        elif entangled:
            implementation, note = (
                eager(rule, "single"),
                "shares memory with another tensor",
            )
        elif not is_sharded(p) and not all(
            conforms(x, reals[0], row_major) for x in reals
        ):
            note = "copied, as its strides differ or leave gaps"
        if implementation.name == "native" and not all(map(has_memory, tensors)):
            implementation = eager(rule, "foreach")
        crossing = rule.reach != "element"
        return _Traits(
            implementation,
            p.device,
            p.dtype,
            float(entry["step"]) if self.step and not group.get("capturable") else None,
            new,
            (
                {"shape": facts.shape, "ndim": len(facts.shape), None: None}[rule.facts]
                if p.numel()
                else facts.shape
            ),
            tuple(keys),
            tuple(operands),
            is_sharded(p)
            and ((p.device_mesh, p.placements) if crossing else p.device_mesh),
            ordinary,
            note,
            index if entangled or grad.is_sparse or not ordinary else None,
        )

    def _within_capacity(
        self, traits: _Traits, members: list[int]
    ) -> Iterator[list[int]]:
        capacity = traits.implementation.capacity(self.rule, traits.device)
        if traits.note:
            capacity = min(capacity, _COPIED_CAPACITY)
        part: list[int] = []
        total = 0
        for index in members:
            size = self.request.params[index].numel()
            if part and total + size > capacity:
                yield part
                part, total = [], 0
            part.append(index)
            total += size
        yield part

    def _batch(self, traits: _Traits, members: list[int], group: Group) -> Batch:
        rule, params = self.rule, [self.request.params[i] for i in members]
        first = params[0]
        facts = facts_of(first)._replace(
            new=traits.new, sparse=self.request.grads[members[0]].is_sparse
        )
        layout = rule.layout(group, facts)
        sizes = dict(zip(rule.states, layout, strict=True))
        width = 2 if first.is_complex() else 1
        return Batch(
            rule,
            traits.implementation,
            members,
            [self.request.positions[i] for i in members],
            traits.device,
            compute_dtype(traits.dtype),
            facts,
            layout,
            list(traits.keys),
            list(traits.operands),
            [
                (
                    (
                        traits.keys.index(info.key) + 2,
                        working_shape(info, first, sizes[info]),
                    )
                    if info.shape != "shared" and sizes[info]
                    else None
                )
                for info in rule.small
            ],
            self.step,
            [local(p).numel() * width for p in params],
            [p.numel() * width for p in params],
            first.is_complex(),
            traits.ordinary,
            bool(traits.note) and traits.ordinary,
            Sharding(first) if traits.mesh else None,
            traits.note,
        )


def _pack_new_states(
    members: list[int], changes: list[Entry], merged: list[Entry], rule: Rule
) -> None:
    """Lays small new states side by side, so that fused need not copy them each step."""
    for info in rule.like_param:
        fresh = [(i, changes[i][info.key]) for i in members if info.key in changes[i]]
        small = {
            i: x
            for i, x in fresh
            if has_memory(x) and x.numel() < SMALL_TENSOR and is_dense(x)
        }
        for index, packed in zip(
            small, packed_copies(list(small.values())) if small else (), strict=True
        ):
            changes[index][info.key] = merged[index][info.key] = packed


def remember(batch: Batch, columns: list[list[Tensor]]) -> None:
    """Takes the fingerprint by which later steps know that the batch still holds."""
    tensors = [tensor for column in columns for tensor in column]
    if batch.sharding and not batch.facts.sparse:
        # Decided here, for the whole batch, so that every rank has the same batches.
        row_major = needs_row_major(batch.rule, [o[2] for o in batch.operands if o])
        slots = [
            i
            for o in batch.operands
            if o
            for i in (o[:2] if o[2].kahan else o[:1])
            if i is not None
        ]
        pairs = (
            pair for i in slots for pair in zip(columns[i], columns[0], strict=True)
        )
        batch.copied = not all(conforms(x, p, row_major) for x, p in pairs)
    if all(map(has_memory, tensors)):
        batch.unchanged = same_metadata(tensors)
        batch.pointers = [list(map(Tensor.data_ptr, column)) for column in columns]
        numbers = [
            place[0]
            for info, place in zip(batch.rule.small, batch.small, strict=True)
            if place and info.shape == "scalar"
        ]
        for index in numbers + [len(columns) - 1] * (batch.step == "tensor"):
            if all(
                x.is_cpu and x.dtype in _CELLS and not x.is_neg()
                for x in columns[index]
            ):
                batch.cells[index] = [
                    _CELLS[x.dtype].from_address(x.data_ptr()) for x in columns[index]
                ]


def is_void(batch: Batch) -> bool:
    return not math.prod(batch.facts.shape)
