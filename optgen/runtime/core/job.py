"""One step of one batch: what an implementation is given."""

import copy
import functools
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .batch import Batch
from .operands import GRAD, PARAM, Operand, piece_size
from .rule import Rule, StepCount
from .scalars import Value, widest_dtype
from .storage import Storage
from .strides import real_view
from .terms import Entry, Facts, Group, Steps
from .torch_private import count_versions


class Unbuildable(RuntimeError):
    """A kernel could not be built or loaded."""


class Implementation(Protocol):
    """The seam for ways to carry out the equations."""

    name: str

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run on `device`, if it cannot."""

    def capacity(self, rule: Rule, device: torch.device) -> float:
        """The most elements in a batch of more than one parameter."""

    def prepare(self, job: "Job") -> None:
        """Does whatever might fail, before any tensor changes. After `Unbuildable`,
        an implementation that the user did not name gives way to the next."""

    def run(self, job: "Job") -> Steps | None:
        """Takes the step; or returns the steps to it, if they may wait for others."""


class GroupStep(NamedTuple):
    """What all the jobs of one group share in one step."""

    number: int
    group: Group
    """As `with_numbers` gives it."""
    grad_factor: Value
    on_device: bool
    """Whether some hoisted scalars are tensors, which must not be read."""
    skip: Tensor | None
    """True, on the device, where a GradScaler found an overflow."""
    shared: dict[str, Value]
    """The shared numbers as they were before the step."""
    new_shared: dict[tuple[str, int | None], Value]
    """Those after it, for all groups: by key, and by the group's number if it has its own."""
    dealer: Any = None
    """What divides a matrix method's work among ranks."""


class Job:
    skipped = False
    """Whether the spec's `skip()` has ended it."""

    def __init__(
        self,
        batch: Batch,
        step: GroupStep,
        params: list[Tensor],
        entries: list[Entry],
        tensors: list[Tensor],
    ) -> None:
        """`params` are as the optimizer knows them; `tensors` come from the batch."""
        self.batch, self.step, self.rule = batch, step, batch.rule
        self.params, self.entries, self.tensors = params, entries, tensors
        self.sizes, self.placement = batch.sizes, batch.placement
        self.adapted = batch.traits.dtype.is_complex
        """Whether the operands are stand-ins for the tensors that the batch has checked."""
        self.skip = None if step.skip is None else step.skip.to(batch.device)
        _, shape, dtype, new, sparse, _, _ = batch.facts
        facts = Facts(self._next_count(), shape, dtype, new, sparse, step.grad_factor)
        if self.rule.check_step:
            self.rule.check_step(step.group, facts)
        if self.rule.check_shapes:
            self.rule.check_shapes(step.group, facts)
        self.facts, self.scalars = facts, self.rule.scalars(step.group, facts)
        if self.rule.inputs:
            self.rule.inputs.attach(self)

    def _next_count(self) -> Value:
        batch = self.batch
        if batch.step_kind is None:
            return 1.0
        if self.step.group.get("capturable"):
            counts = torch.stack(self.column("step")).to(widest_dtype(batch.device))
            return counts.view(-1, *[1] * self.rule.stack_rank(batch.facts.shape)) + 1
        cells = batch.cells.get("step")
        return (cells[0].value if cells else float(self.entries[0]["step"])) + 1

    def count(self) -> None:
        """Adds the step to each parameter's count."""
        batch, count = self.batch, self.facts.step
        cells = batch.cells.get("step")
        if cells and type(count) is float:
            for cell in cells:
                cell.value = count
            count_versions(self.tensors[-len(cells) :])
        elif batch.step_kind is StepCount.INT:
            for entry in self.entries:
                entry["step"] += 1
        elif batch.step_kind and self.skip is None:
            torch._foreach_add_(self.column("step"), 1)
        elif batch.step_kind and self.skip is not None:
            counts = self.column("step")
            torch._foreach_add_(counts, [(~self.skip).float()] * len(counts))
        if batch.placement.sharded:  # Its shards have version counters of their own.
            keys = batch.traits.keys[: batch.operand_keys]
            count_versions(self.params + [x[key] for x in self.entries for key in keys])

    def note_stages(self, reason: str, name: str = "stages") -> None:
        """Has `routes()` say that the implementation's own code did not run."""
        self.batch.detour = name, f"the stages run uncompiled, as {reason}"

    def mark_written(self) -> None:
        """Tells autograd that a kernel writes the operands. It is quickest before the
        kernel, which drives the tensors' headers out of the cache."""
        count = len(self.sizes)
        stop = (2 + self.batch.operand_keys) * count
        count_versions(self.tensors[:count] + self.tensors[2 * count : stop])

    def column(self, key: str) -> list[Tensor]:
        """Each parameter's state under `key`."""
        return self.batch.column(self.tensors, key)

    @functools.cached_property
    def operands(self) -> list[Operand | None]:
        """The parameters, the gradients, and the states like them; None where absent."""
        count, traits = len(self.sizes), self.batch.traits
        own = {PARAM: self.tensors[:count], GRAD: self.tensors[count : 2 * count]}
        keys = ["", "", *(info.key for info in self.rule.like_param)]
        operands: list[Operand | None] = []
        for index, (key, storage) in enumerate(zip(keys, traits.storages, strict=True)):
            if storage is None:
                operands.append(None)
                continue
            data = self.column(key) if key else own[index]
            if traits.dtype.is_complex:
                data = [_as_real(x, readonly=index == GRAD) for x in data]
            extra_key = storage.extra_key(key)
            extra = self.column(extra_key) if extra_key else None
            operands.append(Operand(index, storage, data, extra))
        return operands

    @property
    def present(self) -> list[Operand]:
        return list(filter(None, self.operands))

    def operand(self, index: int) -> Operand:
        """One that is known to exist, as the parameter and the gradient do."""
        operand = self.operands[index]
        assert operand is not None
        return operand

    def adapted_to(self, stand_ins: list[Operand], **changes: Any) -> "Job":
        """This job with other tensors for some operands, and other attributes."""
        operands = list(self.operands)
        for operand in stand_ins:
            operands[operand.index] = operand
        job = copy.copy(self)
        vars(job).update(changes, operands=operands, adapted=True)
        return job

    @functools.cached_property
    def place(self) -> tuple[Tensor, Tensor | int]:
        """For a spec's random numbers; see `Facts.place`."""
        return self.batch.positions_and_offsets

    @functools.cached_property
    def random_keys(self) -> Tensor:
        """Each parameter's key for stochastic rounding."""
        keys: Tensor = self.rule.formats.random_keys(
            self.step.group, self.facts.step, *self.batch.positions_and_offsets
        )
        return keys

    @functools.cached_property
    def first_counters(self) -> Tensor:
        """By parameter and operand, where the random bits of its elements start."""
        storage = next(x.storage for x in self.present if x.storage.stochastic)
        indices = torch.arange(len(self.operands), device=self.batch.device)
        counters: Tensor = storage.first_counter(self.random_keys.view(-1, 1), indices)
        return counters

    def store(self, operand: Operand, member: int, start: int, value: Tensor) -> None:
        """The inverse of `Operand.load`, in pieces, as rounding makes many temporaries."""
        storage = operand.storage
        counter = (
            self.first_counters[member, operand.index] if storage.stochastic else 0
        )
        size = piece_size(self.batch.device, rounded=type(storage) is not Storage)
        for offset in range(0, len(value), size):
            part, first = value[offset : offset + size], start + offset
            targets = operand.flat_parts(member, first, first + len(part))
            results = storage.encode(part, counter + first)
            for target, result in zip(targets, results, strict=True):
                if target is not None and result is not None:
                    target.copy_(unless_skipped(self.skip, target, result))


def unless_skipped(skip: Tensor | None, old: Tensor, new: Tensor) -> Tensor:
    return new if skip is None else torch.where(skip, old, new)


def _as_real(tensor: Tensor, readonly: bool) -> Tensor:
    if tensor.is_sparse:
        return tensor
    return real_view(tensor.resolve_conj() if readonly else tensor)
