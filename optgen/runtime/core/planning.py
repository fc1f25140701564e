"""Sorts a group's parameters into batches, and checks every tensor on the way.

This is the slow path. It changes nothing: new states wait in the plan until the whole
step is known to be possible.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .adapters import conforms, needs_row_major, with_conforming_strides
from .admission import check_gradient, check_memory, check_parameter
from .batch import Batch, BatchTraits, GroupRequest
from .choosing import eager_implementation
from .counting import step_count_kind
from .job import GroupStep, Implementation, Job
from .operands import GRAD, PARAM
from .placement import Placement
from .rule import Reach, Rule, ShapeUse, Sparse, StepCount
from .states import ParamStates
from .storage import Storage
from .strides import (
    has_memory,
    is_ordinary,
    real_view,
    sharing_memory,
)
from .terms import Entry, StateShape, facts_of
from .torch_private import fake_mode, is_zero_tensor

_LARGE_FACTORS = 1 << 15
_SLOW_CAPACITY = 1 << 19
"""Elements in a batch that goes a slower way, as its tensors may be copied."""


def plan_settings(rule: Rule, step: GroupStep) -> Hashable:
    """What a plan depends on, besides the tensors and which states exist."""
    group = step.group
    return group.get("capturable"), step.on_device, rule.formats.settings(group)


@dataclass
class _Member:
    """One parameter, while it is being planned."""

    index: int
    states: ParamStates
    grad: Tensor
    entry: Entry
    """As it will be, with the plan's changes."""
    new: frozenset[str]
    conforms: bool = True


class Plan:
    def __init__(
        self,
        rule: Rule,
        request: GroupRequest,
        entries: list[Entry],
        step: GroupStep,
        choose: Callable[[torch.device], Implementation],
    ) -> None:
        self.rule, self.positions = rule, request.positions
        self.settings = plan_settings(rule, step)
        self.changes: dict[int, Entry] = {}
        """By index, what a parameter's entry gains once the step goes ahead."""
        self._dealer = step.dealer
        self.repeated: list[int] = []
        """Parameters that are listed again, and take another step afterwards."""
        members = list(self._members(request, entries, step))
        self.allocates = any(x.new or x.entry and not entries[x.index] for x in members)
        self.batches = list(self._batches(members, request, functools.cache(choose)))

    def first_jobs(
        self, request: GroupRequest, entries: list[Entry], step: GroupStep
    ) -> list[Job]:
        """The jobs for the very tensors that were planned."""
        entries = [entry | self.changes.get(i, {}) for i, entry in enumerate(entries)]
        jobs = []
        for batch in self.batches:
            params, grads, own = batch.select(request.params, request.grads, entries)
            tensors = batch.tensors(params, grads, own)
            batch.take_fingerprint(tensors)
            jobs.append(Job(batch, step, params, own, tensors))
        return jobs

    def jobs_again(
        self, request: GroupRequest, entries: list[Entry], step: GroupStep
    ) -> list[Job] | None:
        """The jobs for the tensors as they are now; None if the plan no longer fits."""
        if (
            self.positions != request.positions
            or plan_settings(self.rule, step) != self.settings
            or fake_mode()
        ):
            return None
        jobs = []
        for batch in self.batches:
            params, grads, own = batch.select(request.params, request.grads, entries)
            try:
                tensors = batch.tensors(params, grads, own)
            except KeyError:
                return None
            if not batch.fits(tensors, own, step.group):
                return None
            if batch.placement.sharded and not batch.placement.agree(params, grads):
                return None
            jobs.append(Job(batch, step, params, own, tensors))
        return jobs

    @property
    def is_reusable(self) -> bool:
        return not self.repeated and all(
            batch.fingerprint and not batch.facts.new for batch in self.batches
        )

    def _members(
        self, request: GroupRequest, entries: list[Entry], step: GroupStep
    ) -> Iterator[_Member]:
        rule, seen = self.rule, set()
        keys = ["step", *(x.key for x in (*rule.states, *rule.formats.companions))]
        keys += [extra for key in keys for extra in rule.formats.extra_keys(key)]
        pairs = zip(request.params, request.grads, strict=True)
        for index, (p, grad) in enumerate(pairs):
            if id(p) in seen:
                self.repeated.append(index)
                continue
            seen.add(id(p))
            check_gradient(rule, p, grad)
            check_parameter(rule, p, step.group)
            if is_zero_tensor(rule.placement(grad).local(grad)):
                grad = torch.zeros_like(p, dtype=grad.dtype)
            check_memory(rule, (p, grad, *map(entries[index].get, keys)))
            facts = facts_of(p)._replace(
                sparse=grad.is_sparse,
                grad_factor=step.grad_factor,
                place=(request.positions[index], 0),
            )
            if rule.check_parameter:
                rule.check_parameter(step.group, facts)
            states = ParamStates(rule, p, step.group, facts)
            grad = request.grads[index] = states.placement.place(grad)
            changes, new = states.missing(entries[index], grad)
            if step.dealer and not _is_scattered(rule, states.placement):
                position = request.positions[index]
                changes |= step.dealer.kept(states, entries[index] | changes, position)
            if changes:
                self.changes[index] = changes
            yield _Member(index, states, grad, entries[index] | changes, new)

    def _batches(
        self,
        members: list[_Member],
        request: GroupRequest,
        choose: Callable[[torch.device], Implementation],
    ) -> Iterator[Batch]:
        entangled = sharing_memory(
            [(member.states.p, *member.entry.values()) for member in members]
        )
        alike: dict[BatchTraits, list[_Member]] = {}
        for number, member in enumerate(members):
            preferred = choose(member.states.p.device)
            traits = _traits(member, preferred, number in entangled)
            alike.setdefault(traits, []).append(member)
        turn = request.positions[0]
        for traits, found in alike.items():
            placement = found[0].states.placement
            is_dealt = bool(self._dealer and self._dealer.ranks(placement))
            together = is_dealt or placement.sharded
            for part in _within_capacity(self.rule, traits, found, together):
                indices = [member.index for member in part]
                batch = Batch(traits, part[0].states, indices, request, turn)
                batch.is_dealt = is_dealt and not _is_scattered(self.rule, placement)
                batch.run = _with_adapters(batch, all(each.conforms for each in part))
                turn += len(part)
                yield batch


def _traits(member: _Member, preferred: Implementation, entangled: bool) -> BatchTraits:
    states, grad, entry = member.states, member.grad, member.entry
    rule, p, group, local = states.rule, states.p, states.group, states.placement.local
    storages, keys, elementwise_keys = _storages(member)
    step_kind = step_count_kind(rule, group)
    keys += [info.key for info in states.existing if not info.like_param]
    if step_kind is StepCount.TENSOR:
        keys.append("step")

    dense = [p] if grad.is_sparse else [p, grad]
    tensors = [local(x) for x in (*dense, *map(entry.__getitem__, keys))]
    ordinary = all(map(is_ordinary, tensors))
    # A subclass is stepped as it is, unless a storage must walk its memory.
    if ordinary or any(x and type(x) is not Storage for x in storages):
        walked = (*dense, *map(entry.__getitem__, elementwise_keys))
        reals = [real_view(local(x).resolve_conj()) for x in walked]
        row_major = needs_row_major(rule, storages)
        member.conforms = all(conforms(x, reals[0], row_major) for x in reals)

    implementation, reason = preferred, ""
    if not ordinary or entangled and not grad.is_sparse:
        implementation = eager_implementation(rule, "single")
        reason = (
            "shares memory with another tensor" if ordinary else "a tensor subclass"
        )
    elif grad.is_sparse:
        reason = "a sparse gradient"
    # Shards' strides may differ by rank, and every rank must make the same batches.
    elif not member.conforms and not states.placement.sharded:
        reason = "copied, as its strides differ or leave gaps"
    if implementation.name == "native" and not all(map(has_memory, tensors)):
        implementation = eager_implementation(rule, "foreach")

    shape = states.facts.shape
    read = {ShapeUse.SIZES: shape, ShapeUse.NDIM: len(shape), None: None}
    alone = entangled or grad.is_sparse or not ordinary or rule.skips_singly
    alone = alone or _is_scattered(rule, states.placement)
    counted_here = step_kind and not group.get("capturable")
    return BatchTraits(
        implementation=implementation,
        reason=reason,
        ordinary=ordinary,
        device=p.device,
        dtype=p.dtype,
        storages=storages,
        keys=tuple(keys),
        new=member.new,
        step_count=float(entry["step"]) if counted_here else None,
        host_scalars=() if p.is_cpu else _host_scalars(member),
        shape=read[rule.shape_use] if p.numel() else shape,
        placement=states.placement.batch_key(rule.elementwise),
        apart=member.index if alone else None,
    )


def _host_scalars(member: _Member) -> tuple[float, ...]:
    small = (member.entry[x.key] for x in member.states.existing if not x.like_param)
    return tuple(float(state) for state in small if state.is_cpu)


def _storages(
    member: _Member,
) -> tuple[tuple[Storage | None, ...], list[str], list[str]]:
    """The operands' storages, the keys of their tensors in the entry, and those of these
    keys whose tensors have a value for each element."""
    states, formats = member.states, member.states.rule.formats
    by_key = {"": states.storage} | {
        info.key: formats.of_tensor(info, member.entry[info.key], states.group)
        for info in states.existing
        if info.like_param
    }
    elementwise = [key for key in by_key if key]
    blockwise: list[str] = []
    for key, storage in by_key.items():
        if storage and (extra := storage.extra_key(key)):
            (blockwise if storage.blockwise else elementwise).append(extra)
    storages = (
        states.storage,
        Storage(member.grad.dtype.to_real()),
        *(by_key.get(info.key) for info in states.rule.like_param),
    )
    return storages, elementwise + blockwise, elementwise


def _within_capacity(
    rule: Rule, traits: BatchTraits, members: list[_Member], together: bool
) -> Iterator[list[_Member]]:
    """Ranks that step `together` need the same batches, even if one has had to fall back."""
    alike = together and traits.implementation.name != "single"
    capacity = (rule.stages if alike else traits.implementation).capacity(
        rule, traits.device
    )
    if traits.reason:
        capacity = min(capacity, _SLOW_CAPACITY)
    if traits.device.type == "cpu" and _has_large_factors(members[0].states):
        capacity = 0
    part: list[_Member] = []
    total = 0
    for member in members:
        size = member.states.p.numel()
        if part and total + size > capacity:
            yield part
            part, total = [], 0
        part.append(member)
        total += size
    yield part


def _has_large_factors(states: ParamStates) -> bool:
    """A lone parameter's are read where they lie. Copies into a stack and back would
    cost more than the calls that it saves."""
    own = (info for info in states.existing if info.shape is StateShape.OWN)
    return sum(math.prod(states.working_shape(x)) for x in own) >= _LARGE_FACTORS


def _is_scattered(rule: Rule, placement: Placement) -> bool:
    """Kernels number the elements for their draws only within one run of a tensor."""
    return rule.draws and not placement.is_one_run()


def _with_adapters(batch: Batch, conforming: bool) -> Callable[[Job], object]:
    run, skips = _with_stand_ins(batch, conforming), batch.rule.skips
    return functools.partial(skips, run) if skips else run


def _with_stand_ins(batch: Batch, conforming: bool) -> Callable[[Job], object]:
    """Also notes in the batch which storages the adapters' stand-ins will have."""
    rule, run, own = batch.rule, batch.implementation.run, batch.traits.storages
    plain = tuple(storage and Storage(batch.dtype) for storage in own)
    if not batch.facts.shape.numel():
        batch.kernel_storages = []
        return lambda job: None
    if batch.facts.sparse and rule.sparse_adapter:
        if rule.sparse is Sparse.ONLY and any(x and x.blockwise for x in own):
            batch.kernel_storages.append((plain[PARAM], own[GRAD], *plain[GRAD + 1 :]))
        return functools.partial(rule.sparse_adapter, run)
    undealt = rule.reach is Reach.MATRIX and not batch.is_dealt
    if (undealt or _is_scattered(rule, batch.placement)) and (
        gather := batch.placement.matrix_adapter()
    ):
        run, batch.kernel_storages = functools.partial(gather, run), [plain]
    return run if conforming else functools.partial(with_conforming_strides, run)
