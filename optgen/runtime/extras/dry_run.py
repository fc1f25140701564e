"""One parameter's next step, taken on the side."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.admission import check_gradient, check_memory, check_parameter
from ..core.collectives import Collectives
from ..core.engine import requests_of
from ..core.operands import CPU_PIECE, GRAD, PARAM, on_cpu
from ..core.optimizer import CoreOptimizer, engine_of, rule_of
from ..core.options import with_numbers
from ..core.rule import Rule, Sparse
from ..core.scalars import Value, both, widest_dtype
from ..core.shared import shared_numbers
from ..core.states import ParamStates
from ..core.storage import Storage
from ..core.strides import real_view
from ..core.terms import Group, StateInfo, Steps, facts_of
from ..core.torch_private import is_zero_tensor
from .watching import NonFinite, NonFiniteKind, Watcher, holds_anywhere, nonfinite_in
from .working_copies import working_copies

Totals = dict[int, Tensor]
"""By site, the sums over parameters that one parameter's step gets."""


def dry_piece(device: torch.device) -> int:
    """Elements at a time. A dry run keeps each value of a piece, unlike a step."""
    return CPU_PIECE if on_cpu(device) else 16 * CPU_PIECE


class Change(NamedTuple):
    """What a step does to the weights or to a state, or to a run of their elements."""

    key: str
    """The state's, or "" for the weights."""
    before: Value
    after: Value
    """As it would be read back from its storage."""
    overflow: NonFinite | None = None


class DryRun:
    """It raises as the step would. Unless `strict`, it keeps to the checks that it cannot
    do without, and its values are copies that may be handed out."""

    skipped = False

    def __init__(
        self,
        optimizer: CoreOptimizer,
        p: Tensor,
        group: Group,
        position: int,
        strict: bool,
    ) -> None:
        assert p.grad is not None
        self.rule = rule = rule_of(optimizer)
        group = group | shared_numbers(rule, optimizer.param_groups[0], group, p.device)
        self.group = group = with_numbers(rule, group | {"capturable": False}, p.device)
        grad, entry = p.grad, optimizer.state.get(p, {})
        check_parameter(rule, p, group)
        if strict:
            check_gradient(rule, p, grad)
        if is_zero_tensor(rule.placement(grad).local(grad)):
            grad = torch.zeros_like(p, dtype=grad.dtype)
        check_memory(rule, (p, grad, *entry.values()))
        if dealer := engine_of(optimizer).dealer:
            entry = dealer.whole(p, entry)
        factor = -1.0 if group.get("maximize") else 1.0
        facts = facts_of(p)._replace(
            sparse=grad.is_sparse, grad_factor=factor, place=(position, 0)
        )
        if strict and rule.check_parameter:
            rule.check_parameter(group, facts)
        states = ParamStates(rule, p, group, facts)
        grad = states.placement.place(grad)
        changes, new = states.missing(entry, grad)
        entry = entry | changes
        step = float(entry.get("step", 0)) + 1
        self.facts = states.facts._replace(step=step, new=new)
        if rule.check_step and (strict or rule.inputs):
            rule.check_step(group, self.facts)
        if rule.check_shapes and strict:
            rule.check_shapes(group, self.facts)

        whole = states.placement.whole
        self.weights, values = working_copies(states, entry, whole, copy=not strict)
        self.states = dict(zip(rule.like_param + rule.small, values, strict=True))
        self.grad = real_view(whole(grad).to_dense().resolve_conj())
        self.grad = self.grad.to(self.weights.dtype, copy=not strict)
        self.inputs = {
            key: rule.inputs.whole(key, group, position, p)
            for key in (rule.inputs.tensors if rule.inputs else ())
        }
        self.storages = {"": states.storage} | {
            info.key: states.checked(info, entry)[1] for info in states.existing
        }
        only_rows = rule.sparse is Sparse.ONLY and grad.is_sparse
        self._rows = tuple(grad.coalesce().indices()) if only_rows else None

    def found_nonfinite(self) -> NonFinite | None:
        """The first among the values that the step starts from."""
        old, new = (
            {x: y for x, y in self.states.items() if (x.key in self.facts.new) is fresh}
            for fresh in (False, True)
        )
        scalars = self.rule.inputs.scalars if self.rule.inputs else ()
        inputs = self.inputs | {key: self.group.get(f"<{key}>") for key in scalars}
        settings = {key: self.group.get(key) for key in self.rule.defaults}
        return (
            first_among("hyperparameter", settings, unbounded=True)
            or first_among("weights", {"": self.weights})
            or first_among_states(old)
            or first_among("gradient", {"": self.grad})
            or first_among("input", inputs)
            or first_among_states(new)
        )

    def next_share(self, totals: Totals) -> Any:
        """Its part of the first sum over parameters that `totals` lacks, if it has one."""
        given = self._touched(self._operands())
        return self._trace(Watcher(), totals, given)[0]

    def changes(
        self, watcher: Watcher, totals: Totals, whole: bool = False
    ) -> Iterator[Change]:
        """Runs the equations: piece by piece where they allow that, unless `whole`."""
        rule, operands = self.rule, self._operands()
        count, size = self.weights.numel(), dry_piece(self.weights.device)
        cut = rule.elementwise and not (whole or rule.totals) and self._rows is None
        if not cut or count <= size:
            yield from self._changes(watcher, totals, operands, 0)
            return
        flat = self._each_like_param(operands, lambda x: x.reshape(-1))
        for start in range(0, count, size):
            part = functools.partial(_elements, start=start, stop=start + size)
            given = self._each_like_param(flat, part)
            yield from self._changes(watcher, totals, given, start)

    def _operands(self) -> list[Value]:
        return [self.weights, self.grad, *self.states.values(), *self.inputs.values()]

    def _each_like_param(
        self, operands: list[Value], change: Callable[[Tensor], Tensor]
    ) -> list[Value]:
        first = GRAD + 1 + len(self.rule.like_param)
        small = range(first, first + len(self.rule.small))
        return [
            x if x is None or index in small else change(x)
            for index, x in enumerate(operands)
        ]

    def _touched(self, operands: list[Value]) -> list[Value]:
        if (rows := self._rows) is None:
            return operands
        return self._each_like_param(operands, lambda x: x[rows])

    def _trace(
        self, watcher: Watcher, totals: Totals, given: list[Value], start: int = 0
    ) -> tuple[Any, Sequence[Value] | None]:
        """The share at which it stops for want of a total; or else the new values, of
        which a step that is skipped or has no elements has none."""
        if not given[PARAM].numel():
            return None, None
        watcher.begin()
        facts = self.facts._replace(place=(self.facts.place[0], start))
        run = self.rule.trace(watcher, self.group, facts, *given)
        if not self.rule.totals:
            return None, run
        answer = None
        while True:
            try:
                share, equation = run.send(answer)
            except StopIteration as end:
                return None, end.value
            if share.site not in _summing_sites(self.rule):
                answer = share.values
                if holds_anywhere(both(share.active, answer != 0)):
                    self.skipped = True
                    return None, None
            elif (answer := totals.get(share.site)) is None:
                return share, None
            else:
                watcher.total(equation, share.values, share.active, answer)

    def _changes(
        self, watcher: Watcher, totals: Totals, operands: list[Value], start: int
    ) -> Iterator[Change]:
        given = self._touched(operands)
        results = self._trace(watcher, totals, given, start)[1]
        infos = [None, *self.states]
        indices = [PARAM, *range(GRAD + 1, GRAD + len(infos))]
        for number, (info, index) in enumerate(zip(infos, indices, strict=True)):
            key, before = info.key if info else "", operands[index]
            like_param = info is None or info.like_param
            absent = key not in self.storages and info not in self.rule.shared
            if absent or start and not like_param:
                continue
            if results is None or (value := results[number]) is given[index]:
                yield Change(key, before, before)
                continue
            if key not in self.storages:
                yield Change(key, before, value)
                continue
            if like_param and self._rows is not None:
                value, rows = before.clone(), value
                value[self._rows] = rows
            after = self._stored(key, index if like_param else None, value, start)
            overflow = None
            is_suspect = after is not value and nonfinite_in(after)
            if is_suspect and (bad := nonfinite_in(after, abs(value) < math.inf)):
                dtype = str(self.storages[key].dtype).removeprefix("torch.")
                overflow = NonFinite("storing", bad, key, dtype=dtype)
            yield Change(key, before, after, overflow)

    def _stored(
        self, key: str, operand: int | None, value: Value, start: int
    ) -> Tensor:
        """`value` as it comes back from its storage, rounded by the step's own bits.
        A small state is no `operand`, and is only cast."""
        storage, device = self.storages[key], self.weights.device
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=widest_dtype(device), device=device)
        if operand is None or type(storage) is Storage:
            cast: Tensor = value.to(storage.dtype).to(value.dtype)
            return cast
        keys = self.rule.formats.random_keys(
            self.group, self.facts.step, self.facts.place[0], 0
        )
        counter, size = storage.first_counter(keys, operand) + start, dry_piece(device)
        after = torch.empty(value.numel(), dtype=value.dtype, device=device)
        for number, part in enumerate(value.reshape(-1).split(size)):
            data, extra = storage.encode(part, counter + number * size)
            part = storage.decode(data.to(storage.dtype), extra, value.dtype)
            after[number * size : (number + 1) * size] = part
        return after.view(value.shape)


def _elements(flat: Tensor, start: int, stop: int) -> Tensor:
    return flat[start:stop]


def first_among(
    kind: NonFiniteKind, values: Mapping[str, Value], unbounded: bool = False
) -> NonFinite | None:
    for key, value in values.items():
        if bad := nonfinite_in(value, unbounded=unbounded):
            return NonFinite(kind, bad, key)
    return None


def first_among_states(states: Mapping[StateInfo, Value]) -> NonFinite | None:
    """A state that starts at infinity, as a running minimum does, may still be there."""
    found = (
        first_among("state", {info.key: value}, info.init in (math.inf, -math.inf))
        for info, value in states.items()
    )
    return next(filter(None, found), None)


def _summing_sites(rule: Rule) -> list[int]:
    """The other sites are those of `skip()`."""
    return [site for site, x in enumerate(rule.totals) if x.over != "parameter"]


class DryStep:
    """The dry runs of an optimizer's parameters that have a gradient. One that is listed
    twice takes only the first of its steps."""

    def __init__(
        self, optimizer: CoreOptimizer, inputs: Mapping[str, Any], strict: bool
    ) -> None:
        self._optimizer, self._strict = optimizer, strict
        rule, groups = rule_of(optimizer), optimizer.param_groups
        if unknown := inputs.keys() - (rule.inputs.keys if rule.inputs else ()):
            raise TypeError(f"{rule.name} has no input {min(unknown)!r}")
        self._requests = requests_of(groups)
        if inputs:
            self._requests = rule.inputs.added_to(self._requests, groups, inputs)
        self._places: dict[Tensor, tuple[int, int]] = {}
        for number, request in enumerate(self._requests):
            for p, position in zip(request.params, request.positions, strict=True):
                self._places.setdefault(p, (number, position))
        self.totals: dict[Tensor, Totals] = {p: {} for p in self._places}
        self.refusals: dict[Tensor, str] = {}
        """If `strict`: what the step would raise, for the parameters at fault."""
        self._disagreement = self._groups_disagree() if strict else ""
        if _summing_sites(rule):
            collectives = Collectives()
            for p, (number, _) in self._places.items():
                collectives.start(number, self._summing(p))
            collectives.finish(rule, groups, engine_of(optimizer).process_group)

    def run_of(self, p: Tensor) -> DryRun | None:
        """None for one that is refused."""
        if self._disagreement:
            self.refusals[p] = self._disagreement
        if p in self.refusals:
            return None
        number, position = self._places[p]
        group = self._requests[number].group
        try:
            return DryRun(self._optimizer, p, group, position, self._strict)
        except (ValueError, RuntimeError) as error:
            if not self._strict or isinstance(error, torch.OutOfMemoryError):
                raise
            self.refusals[p] = str(error)
            return None

    def _groups_disagree(self) -> str:
        rule = rule_of(self._optimizer)
        groups = [with_numbers(rule, x.group) for x in self._requests if x.params]
        try:
            rule.check_groups_agree(groups)
        except ValueError as error:
            return str(error)
        return ""

    def _summing(self, p: Tensor) -> Steps:
        """Starts afresh for each sum. To wait with its values would take as much memory
        as several copies of the model."""
        last, totals = _summing_sites(rule_of(self._optimizer))[-1], self.totals[p]
        while last not in totals and (share := self._next_share(p)):
            totals[share.site] = yield share

    def _next_share(self, p: Tensor) -> Any:
        run = self.run_of(p)
        return run and run.next_share(self.totals[p])
