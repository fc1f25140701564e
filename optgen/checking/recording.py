"""The reference interpreter's run of a case, kept so that any step can be taken again."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from optgen.checking.cases import Case, give_gradients
from optgen.checking.coverage import Event, Watcher
from optgen.checking.reference import NotGiven, Probe, Reference, shared_place
from optgen.ir.algorithm import lower
from optgen.ir.fragility import fragility
from optgen.language.printing import REDUCTIONS
from optgen.language.program import Program, Stored
from optgen.runtime.core.terms import StateInfo

Key = tuple[int, str]
"""A parameter's index and a state's key. The parameter itself has the key ""."""
SHARED = -1
"""The index under which the shared numbers stand."""
Snapshot = dict[Key, Tensor]


def _widening(
    program: Program, dtype: torch.dtype
) -> Callable[[Stored, dict[str, Any]], bool]:
    """The compiler says which states keep float32. Their values are checked as such."""
    algorithm = lower(program)
    infos = {
        slot.stored.key: StateInfo(
            slot.stored.key, **asdict(fragility(algorithm, slot))
        )
        for slot in algorithm.slots
    }
    return lambda state, group: not infos[state.key].bears(dtype, group, False)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass
class Call:
    """One step, or one call of a method."""

    method: str | None
    count: int
    """The step count after it, of a parameter that has missed no step."""
    jump: int
    """What is added to every step count first."""
    index: int
    """The number of steps before it."""
    grads: list[Tensor | None]
    before: Snapshot
    after: Snapshot
    events: dict[int, set[Event]]
    """What each parameter's equations did."""
    allocated: Snapshot = field(default_factory=dict)
    """The first values of the states that are new."""
    inputs: dict[str, Any] = field(default_factory=dict)

    def start(self, key: Key) -> Tensor:
        value = self.before.get(key, self.allocated.get(key))
        return torch.zeros((), dtype=torch.float64) if value is None else value

    def __str__(self) -> str:
        if self.method:
            return f"in {self.method}() after step {self.count}"
        return f"at step {self.count}"


class Recording:
    """With `lockstep`, each call starts from states as an optimizer in `dtype` stores them.
    Without it only the parameters are rounded, as a foreign class's states are its own.
    """

    def __init__(
        self, program: Program, case: Case, dtype: torch.dtype, lockstep: bool = True
    ) -> None:
        self.case, self.dtype, self.lockstep = case, dtype, lockstep
        self.params = [self._rounded(x) for x in case.weights()]
        self.reference = Reference(program, case.grouped(self.params), **case.settings)
        self.reference.nominal_dtype = dtype
        if dtype.itemsize < 4:
            self.reference.widens = _widening(program, dtype)
        self.rates = [group.get("lr") for group in self.reference.param_groups]
        self.watcher = Watcher()
        self.calls: list[Call] = []
        self._record()

    @functools.cached_property
    def has_svd(self) -> bool:
        return any(term.op == "svd" for term in self.reference.terms)

    @functools.cached_property
    def ties_parameters(self) -> bool:
        terms = self.reference.terms
        return any(term.op in REDUCTIONS and term.value[1] for term in terms)

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).double()

    def stored_dtype(self, key: Key) -> torch.dtype:
        if not key[1]:
            return self.dtype
        if key[0] == SHARED or key[1] == "step":
            return torch.float64
        reference, p = self.reference, self.params[key[0]]
        groups = (g for g in reference.param_groups if any(p is q for q in g["params"]))
        state = next(s for s in reference.states if s.key == key[1])
        return reference.stored_dtype(state, next(groups))

    def _carried(self, key: Key, x: Tensor) -> Tensor:
        """What the next call starts from, where this one has left `x`."""
        is_rounded = self.lockstep or not key[1]
        return x.to(self.stored_dtype(key)).double() if is_rounded else x

    def _record(self) -> None:
        gradients, count, index = self.case.gradients(), 0, 0
        before = self._snapshot()
        for entry in self.case.calls:
            call = Call(None, count, 0, index, [], before, {}, {})
            if isinstance(entry, str):
                call.method = entry
            else:
                call.count, call.jump = entry, entry - count - 1
                count, index = entry, index + 1
                call.grads = [
                    x if x is None else self._rounded(x) for x in next(gradients)
                ]
                call.inputs = self._inputs(call)
            call.after = self._run(call, call.before, self.watcher)
            call.events = {
                i: self.watcher.events.pop(p, set()) for i, p in enumerate(self.params)
            }
            call.allocated = {
                (index, key): x
                for index, p in enumerate(self.params)
                for key, x in self.reference.allocated.pop(p, {}).items()
            }
            self.calls.append(call)
            before = {key: self._carried(key, x) for key, x in call.after.items()}

    def _inputs(self, call: Call) -> dict[str, Any]:
        """At every third step, an input is left out if the equations can do without it."""
        inputs = {
            key: list(map(self._rounded, x)) if isinstance(x, list) else x
            for key, x in self.case.inputs(
                self.reference.program.inputs, call.index
            ).items()
        }
        for turn, key in enumerate(list(inputs)):
            if (call.index + turn) % 3 == 1:
                fewer = {name: x for name, x in inputs.items() if name != key}
                with contextlib.suppress(NotGiven):
                    self._run(replace(call, inputs=fewer), call.before, Probe())
                    inputs = fewer
                self.reference.allocated.clear()
        return inputs

    def _snapshot(self) -> Snapshot:
        found: dict[Key, Any] = {
            (SHARED, key): x for key, x in self.reference.shared.items()
        }
        for index, p in enumerate(self.params):
            found[index, ""] = p
            found |= {(index, key): x for key, x in self.reference.state[p].items()}
        # `_load` gives the reference copies, so its states need none here.
        return {
            key: torch.as_tensor(x, dtype=torch.float64) if key[1] else x.clone()
            for key, x in found.items()
        }

    def _load(self, snapshot: Snapshot, jump: int) -> None:
        reference = self.reference
        for p in self.params:
            reference.state[p] = {}
        for (index, key), x in snapshot.items():
            if index == SHARED:
                is_mode = isinstance(reference.shared[key], bool)
                reference.shared[key] = bool(x) if is_mode else x
            elif key:
                value = int(x) + jump if key == "step" else x.clone()
                reference.state[self.params[index]][key] = value
            else:
                self.params[index].copy_(x)

    def _run(
        self, call: Call, before: Snapshot, probe: Probe, only: int | None = None
    ) -> Snapshot:
        grads = [x if only in (None, i) else None for i, x in enumerate(call.grads)]
        self._load(
            {k: x for k, x in before.items() if only is None or k[0] in (only, SHARED)},
            call.jump,
        )
        self.reference.probe = probe
        self.case.schedule(self.reference.param_groups, self.rates, call.index)
        if call.method:
            self.reference.call(call.method)
        else:
            give_gradients(self.params, grads, self.case.data.sparse)
            self.reference.step(**call.inputs)
        return self._snapshot()

    def again(
        self, probe_for: Callable[[int], Probe], only: int | None = None
    ) -> Callable[[int], Snapshot]:
        """Gives the outcome of each call, by its index, under another probe.

        It may be of `only` one parameter, unless `ties_parameters`.
        """
        outcomes: dict[int, Snapshot] = {}

        def outcome(index: int) -> Snapshot:
            needed = [index] if self.lockstep else range(len(outcomes), index + 1)
            for missing in needed:
                if missing in outcomes:
                    continue
                call = self.calls[missing]
                states = {}
                if missing and not self.lockstep:
                    states = {k: x for k, x in outcomes[missing - 1].items() if k[1]}
                before = call.before | states
                outcomes[missing] = self._run(call, before, probe_for(missing), only)
            return outcomes[index]

        return outcome

    @staticmethod
    def _is_lively(call: Call, index: int) -> bool:
        """Where a weight, a gradient or a step is 0, it may hide what the equations did."""
        before, after = call.before[index, ""], call.after[index, ""]
        grad = None if call.method else call.grads[index]
        return grad is not None and all(x.any() for x in (before, grad, after - before))

    def events(self, only_finite: bool = True) -> set[Event]:
        """What the calls did, and what they moved, up to the first NaN or infinity; or
        without `only_finite`, for as long as some weight is finite."""
        found: set[Event] = set()
        for call in self.calls:
            values = (x for key, x in call.after.items() if only_finite or not key[1])
            finite = torch.cat([x.flatten() for x in values]).isfinite()
            if not (finite.all() if only_finite else finite.any()):
                break
            for index, events in call.events.items():
                found |= events
                if self._is_lively(call, index):
                    found.update(
                        Event(site, op, (seen, "lively")) for site, op, seen in events
                    )
            for key, x in call.after.items():
                moved = Event(
                    (), "moved", shared_place(key[1])[0] if key[0] == SHARED else key[1]
                )
                if moved not in found and not torch.equal(x, call.start(key)):
                    found.add(moved)
        return found
