"""What a parameter's entry in `optimizer.state` must hold, and making it so."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .counting import mended_step
from .options import holds_tensor
from .rule import Rule
from .scalars import widest_dtype
from .storage import Storage, compute_dtype
from .strides import overlaps_itself, real_view
from .terms import (
    HELD_BY,
    Entry,
    Facts,
    Group,
    StateInfo,
    StateShape,
    Unsteppable,
    facts_of,
)
from .torch_private import is_fake

_REDUCED_AXIS = {StateShape.ROW: -1, StateShape.COLUMN: -2}


class ParamStates:
    """The states of one parameter, under a group that went through `with_numbers`."""

    def __init__(
        self, rule: Rule, p: Tensor, group: Group, facts: Facts | None = None
    ) -> None:
        self.rule, self.p, self.group = rule, p, group
        self.placement = rule.placement(p)
        self.storage = rule.formats.for_parameter(p, group)
        self.facts = (facts or facts_of(p))._replace(dtype=self.storage.resolution)
        self.layout = rule.layout(group, self.facts)
        self.existing = {
            info: sizes
            for info, sizes in zip(rule.states, self.layout, strict=True)
            if sizes and info.shape is not StateShape.SHARED
        }
        """The states that the group's settings call for, with their part of `layout`."""

    def working_shape(self, info: StateInfo) -> tuple[int, ...]:
        """A state's shape in the equations, where a row or a column keeps its size of 1."""
        if info.shape is StateShape.OWN:
            try:
                return tuple(map(int, self.existing[info]))
            except (ValueError, OverflowError):
                raise Unsteppable(
                    f"the state {info.key!r} would have the sizes {self.existing[info]} "
                    f"for a parameter of shape {tuple(self.p.shape)}"
                ) from None
        if info.shape is StateShape.SCALAR:
            return ()
        axis, sizes = _REDUCED_AXIS.get(info.shape), self.p.shape
        return tuple(1 if d == axis else n for d, n in enumerate(sizes, -len(sizes)))

    def stored_shape(self, info: StateInfo) -> tuple[int, ...]:
        sizes = self.working_shape(info)
        dropped = None if info.keepdim else _REDUCED_AXIS[info.shape]
        return tuple(n for d, n in enumerate(sizes, -len(sizes)) if d != dropped)

    def missing(
        self, entry: Entry, grad: Tensor | None
    ) -> tuple[Entry, frozenset[str]]:
        """What must be put into `entry` before a step, and which states of that are new."""
        changes = mended_step(self.rule, entry.get("step"), self.p, self.group)
        # ZeroRedundancyOptimizer puts saved entries straight into `state`.
        changes |= self.rule.formats.unpacked(self.rule.like_param, entry)
        entry = entry | changes
        new = frozenset(i.key for i in self.existing if entry.get(i.key) is None)
        for info in self.existing:
            if info.key in new:
                changes |= self._stored(info, self._initial_values(info, grad))
            elif not self.is_elsewhere(info.key, entry):
                changes |= self._mended(info, entry)
        for info in self.rule.formats.companions:
            if info.key != self.storage.extra_key(""):
                continue
            dtype = self._wanted_storage(info).dtype
            if entry.get(info.key) is None:
                changes[info.key] = torch.zeros_like(self.p, dtype=dtype)
            elif self._mended(info, entry) or entry[info.key].dtype != dtype:
                changes |= self.copied(info, entry)
        return changes, new

    def is_elsewhere(self, key: str, entry: Entry) -> bool:
        """Whether another rank holds this state. Here it is a stack of no such tensors."""
        return (
            HELD_BY in entry
            and getattr(entry.get(key), "shape", ())[:1] == (0,)
            and any(
                info.key == key and info.shape is StateShape.OWN
                for info in self.rule.small
            )
        )

    def checked(self, info: StateInfo, entry: Entry) -> tuple[Tensor, Storage]:
        """A state from the user or from a checkpoint, and the storage that it is in. No
        kernel sees one that fails here."""
        value, p = entry[info.key], self.p
        known = info in self.existing or info.shape is not StateShape.OWN
        shape = self.stored_shape(info) if known else None
        if isinstance(value, int | float) and shape == ():
            value = torch.tensor(value, dtype=torch.float64)
        if not isinstance(value, Tensor):
            raise Unsteppable(
                f"state {info.key!r} is a {type(value).__name__}, not a tensor"
            )
        if known and value.shape != shape:
            raise Unsteppable(
                f"state {info.key!r} has shape {tuple(value.shape)}, but its parameter "
                f"of shape {tuple(p.shape)} needs {shape}"
            )
        storage = self.rule.formats.of_tensor(info, value, self.group)
        if not storage or value.is_complex() != (p.is_complex() and info.like_param):
            raise Unsteppable(
                f"state {info.key!r} is {value.dtype}, which does not fit a {p.dtype} parameter"
            )
        return value, storage

    def copied(self, info: StateInfo, entry: Entry) -> Entry:
        """The items of a copy of a state, in the storage and placement that it should have."""
        value, storage = self.checked(info, entry)
        at = self.rule.placement(value)
        values = storage.values(info.key, entry | {info.key: value.to_dense()}, at)
        if not (info.like_param and at.sharded and self.placement.sharded):
            values = at.whole(values).to(self._device_for(info, values))
        if not info.like_param:
            dtype = self._wanted_storage(info).dtype
            return {info.key: values.to(dtype, copy=True)}
        part = self.placement.local(self.placement.place(values))
        return self._stored(info, real_view(part.resolve_conj()))

    def _mended(self, info: StateInfo, entry: Entry) -> Entry:
        value, storage = self.checked(info, entry)
        if info.like_param and value.device != self.p.device:
            raise RuntimeError(
                f"state {info.key!r} is on {value.device}, but its parameter is on {self.p.device}"
            )
        usable = (
            value is entry[info.key]
            and value.layout is torch.strided
            and value.device == self._device_for(info, value)
            and not overlaps_itself(value)
            and (not info.like_param or self.placement.holds(value))
            and storage.blockwise == self._wanted_storage(info).blockwise
            and storage.is_ready(info.key, entry, self.placement)
        )
        return {} if usable else self.copied(info, entry)

    def _device_for(self, info: StateInfo, values: Tensor | None) -> torch.device:
        """A scalar that follows from Python numbers alone stays on the host, as the step
        count does. Parameters that agree on it can then share their launches."""
        rule, group, p = self.rule, self.group, self.p
        on_host = (
            info.shape is StateShape.SCALAR
            and rule.elementwise
            and not (rule.totals or any(x in rule.small for x in rule.shared))
            and not (group.get("capturable") or group.get("differentiable"))
            and not holds_tensor(tuple(map(group.get, rule.defaults)))
            and not (
                is_fake(self.placement.local(p))
                or values is not None
                and values.is_meta
            )
        )
        return torch.device("cpu") if on_host else p.device

    def _wanted_storage(self, info: StateInfo) -> Storage:
        if info in self.rule.formats.companions and info not in self.rule.states:
            return Storage(torch.int16 if info.dtype == "int16" else self.p.dtype)
        return self.rule.formats.for_state(info, self.p, self.group)

    def _stored(self, info: StateInfo, values: Tensor) -> Entry:
        storage, p = self._wanted_storage(info), self.p
        if info.like_param:
            return storage.allocate(info.key, values.to(p.device), p, self.placement)
        sizes = self.working_shape(info)
        device = self._device_for(info, values)
        stored = torch.empty(sizes, dtype=storage.dtype, device=device)
        return {info.key: stored.copy_(values).reshape(self.stored_shape(info))}

    def _initial_values(self, info: StateInfo, grad: Tensor | None) -> Tensor:
        value, p, local, facts = info.init, self.p, self.placement.local, self.facts
        scattered = self.rule.draws and not self.placement.is_one_run()
        if callable(value):
            if scattered:  # Random numbers go by the index in the whole tensor.
                local = self.placement.whole
            elif self.rule.draws:
                facts = facts._replace(place=(facts.place[0], self.placement.offset()))
            weights = real_view(local(p)).to(compute_dtype(p.dtype))
            grad = torch.zeros_like(p) if grad is None else grad
            grad = real_view(local(grad).to_dense().resolve_conj()).to(weights.dtype)
            shape = weights.shape if info.like_param else self.working_shape(info)
            try:
                scaled = grad * self.facts.grad_factor
                value = _within(value(weights, scaled, self.group, facts), shape)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise Unsteppable(
                    f"shapes do not fit in the `init` of {info.key!r}: {error}"
                ) from error
            if scattered and info.like_param and isinstance(value, Tensor):
                value = self.placement.place(value.expand(shape).contiguous())
                value = self.placement.local(value)
        if isinstance(value, Tensor):
            return value
        device = self._device_for(info, None)
        return torch.full((), value, dtype=widest_dtype(device), device=device)


def _within(value: Any, shape: Sequence[int]) -> Any:
    """`value` with no more dimensions than `shape`, to which it must broadcast."""
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    room = (1,) * (value.ndim - len(shape)) + tuple(shape)
    sizes = enumerate(value.shape, -value.ndim)
    if any(size not in (1, room[axis]) for axis, size in sizes):
        raise RuntimeError(f"{tuple(value.shape)} does not broadcast to {tuple(shape)}")
    return value.reshape(value.shape[len(room) - len(shape) :])
