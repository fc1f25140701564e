"""Parameters that can be stepped together, and the check that they still can."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .counting import LAST_FLOAT32_STEP, step_count_kind
from .fingerprint import Fingerprint, cells_of
from .states import ParamStates
from .storage import Storage, compute_dtype
from .strides import has_memory
from .terms import Entry, Group, StateShape
from .uploads import upload

_Kept = TypeVar("_Kept")


class GroupRequest(NamedTuple):
    """The parameters of one group that have a gradient."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    positions: Sequence[int]
    """Their indices among all of the optimizer's parameters."""

    def subset(self, members: Sequence[int]) -> "GroupRequest":
        return GroupRequest(
            self.group,
            [self.params[i] for i in members],
            [self.grads[i] for i in members],
            [self.positions[i] for i in members],
        )

    def by_device(self) -> list["GroupRequest"]:
        members: dict[torch.device, list[int]] = {}
        for index, p in enumerate(self.params):
            members.setdefault(p.device, []).append(index)
        return list(map(self.subset, members.values()))


class BatchTraits(NamedTuple):
    """What the parameters of a batch have in common."""

    implementation: Any
    reason: str
    """Why they go a slower way, if they do."""
    ordinary: bool
    """False for tensor subclasses, which are flattened only for a storage's sake."""
    device: torch.device
    dtype: torch.dtype
    storages: tuple[Storage | None, ...]
    """Of the parameter, its gradient and each state like them; None where it is absent."""
    keys: tuple[str, ...]
    """The tensors of an entry that a step uses."""
    new: frozenset[str]
    step_count: float | None
    host_scalars: tuple[float, ...]
    """The scalar states that the host keeps for parameters on a device."""
    shape: Hashable
    """As much of the shape as the equations read."""
    placement: Hashable
    apart: int | None
    """Set, to its own index, for a parameter that must have a batch to itself."""


class Batch:
    """It holds no parameter, gradient or state, so that it keeps no memory alive."""

    run: Callable[[Any], Any]
    """The implementation's `run`, inside the adapters that the batch needs."""
    detour: tuple[str, str] | None = None
    """What last ran in place of the implementation's own code, and why."""
    is_dealt = False
    """Whether ranks divide its matrices among them."""

    def __init__(
        self,
        traits: BatchTraits,
        first: ParamStates,
        members: list[int],
        request: GroupRequest,
        turn: int,
    ) -> None:
        """`members` are indices into `request`, and `first` is the first of them."""
        self.rule = rule = first.rule
        self.traits, self.members = traits, members
        self.implementation, self.device = traits.implementation, traits.device
        self.dtype = compute_dtype(traits.dtype)
        """That of the arithmetic."""
        self.facts = first.facts._replace(new=traits.new, grad_factor=1.0)
        self.layout, self.placement = first.layout, first.placement
        self.step_kind = step_count_kind(rule, first.group)
        self.small_shapes = {
            info.key: first.working_shape(info)
            for info in rule.small
            if info in first.existing
        }
        self.turn = turn
        """A running number for its first parameter, by which ranks share out the work."""

        _, params, _, self.positions = request.subset(members)
        width = 2 if traits.dtype.is_complex else 1
        self.whole_sizes = [p.numel() * width for p in params]
        self.sizes = [self.placement.local(p).numel() * width for p in params]
        """Each parameter's number of real elements, here on this rank."""
        self.operand_keys = (
            len(traits.keys) - len(self.small_shapes) - ("step" in traits.keys)
        )
        """How many of the keys are those of operands, which come first."""
        self._shardings = list(
            map(rule.placement, params if self.placement.sharded else ())
        )
        self._getters = list(map(itemgetter, traits.keys))

        self.kernel_storages = [traits.storages]
        """The operands' storages in each form of job that the implementation may get."""
        self.fingerprint: Fingerprint | None = None
        self.cells: dict[str, list[Any]] = {}
        """By key, the memory of the step counts and the scalar states."""
        self._float32_counts: list[Any] = []
        self._memos: dict[Any, Any] = {}

    def memo(self, make: Callable[["Batch"], _Kept]) -> _Kept:
        """`make(self)`, made once: what an implementation keeps from step to step."""
        if make not in self._memos:
            self._memos[make] = make(self)
        kept: _Kept = self._memos[make]
        return kept

    @functools.cached_property
    def positions_and_offsets(self) -> tuple[Tensor, Tensor | int]:
        """On the device: what, with the seed and the step, decides the random bits."""
        offsets = [placement.offset() for placement in self._shardings]
        return (
            upload(self.positions, torch.int64, self.device),
            upload(offsets, torch.int64, self.device) if any(offsets) else 0,
        )

    def select(self, *lists: list[Any]) -> Sequence[list[Any]]:
        """The members' items, from lists with one for each parameter of the request."""
        if len(lists[0]) == len(self.members):
            return lists
        return [[items[index] for index in self.members] for items in lists]

    def tensors(
        self, params: list[Tensor], grads: list[Tensor], entries: list[Entry]
    ) -> list[Tensor]:
        """The members' parameters, their gradients, and then their states, key by key."""
        tensors = params + grads
        for getter in self._getters:
            tensors += map(getter, entries)
        if self.placement.sharded:
            return list(map(self.placement.local, tensors))
        return tensors

    def column(self, tensors: list[Tensor], key: str) -> list[Tensor]:
        """The members' states under `key`, from a list that `tensors` made."""
        count = len(tensors) // (2 + len(self._getters))
        start = (2 + self.traits.keys.index(key)) * count
        return tensors[start : start + count]

    def take_fingerprint(self, tensors: list[Tensor]) -> None:
        if all(map(has_memory, tensors)):
            self.fingerprint = Fingerprint(tensors, len(self.members))
            scalars = [s.key for s in self.rule.small if s.shape is StateShape.SCALAR]
            for key in set(self.traits.keys).intersection([*scalars, "step"]):
                self.cells[key] = cells_of(self.column(tensors, key))
            counts = self.cells.get("step", ())
            self._float32_counts = [x for x in counts if type(x) is ctypes.c_float]

    def fits(self, tensors: list[Tensor], entries: list[Entry], group: Group) -> bool:
        """Whether planning again would come to this very batch."""
        if self.fingerprint is None or not self.fingerprint.matches(tensors):
            return False
        if self.traits.step_count is not None:
            if cells := self.cells.get("step"):
                counts = {cell.value for cell in cells}
            elif all(type(entry.get("step")) is int for entry in entries):
                counts = {entry["step"] for entry in entries}
            else:
                return False
            if len(counts) > 1:
                return False
            if self._float32_counts and counts.pop() >= LAST_FLOAT32_STEP:
                return False
        else:
            for cell in self._float32_counts:
                if cell.value >= LAST_FLOAT32_STEP:
                    return False
        return self.rule.layout(group, self.facts) == self.layout
