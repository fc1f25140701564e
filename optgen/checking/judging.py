"""Holds what an optimizer did to what the reference did, one call at a time.

An error is measured against the step: the largest change that the call makes to that
tensor. One above the tolerance is excused only if rounding does as much to the reference
itself. If it is excused and large, that comparison shows nothing, and does not count.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from optgen.checking.coverage import Event
from optgen.checking.recording import (
    SHARED,
    Call,
    Key,
    Recording,
    Snapshot,
    arithmetic_dtype,
)
from optgen.checking.reference import Probe
from optgen.checking.rounding import Rounding
from optgen.checking.signs import Factors, WithSigns
from optgen.errors import described

LARGE = 1e-2
"""No comparison counts in which rounding hides, or excuses, this share of a step."""
_DRAWS = (2, 4, 8, 16, 32)
"""Rounding is tried a few times, and more often before an error is called a fault."""
_ALL_ROUNDING = 0.5
"""Where rounding moves an element by this share of a step, any result may be right."""
_ELEMENT_MARGIN, _LENGTH_MARGIN = 8, 3


def tolerance(dtype: torch.dtype) -> float:
    """The share of a step that needs no excuse."""
    return 1e-11 if dtype is torch.float64 else 1e-5


@dataclass
class Finding:
    """What comparisons have shown of one optimizer, in one dtype."""

    error: float = 0.0
    """The largest in the comparisons that count, or that of the fault."""
    fault: str = ""
    """The first tensor, step and settings that differ."""
    compared: int = 0
    """Calls, counted once for each parameter."""
    left_out: int = 0
    why_left_out: str = ""
    changed_gradient: bool = False
    reached: set[Event] = field(default_factory=set, repr=False)
    confirmed: set[Event] = field(default_factory=set, repr=False)
    """The events of the comparisons that count."""
    saw_a_step: bool = False
    """Whether a parameter has moved in one of those."""

    @property
    def agrees(self) -> bool:
        return not self.fault

    def fail(self, fault: str, error: float = math.inf) -> None:
        if self.agrees:
            self.fault, self.error = fault, error


class Outcome(NamedTuple):
    """What an optimizer holds after a call, and the singular vectors that it was given."""

    tensors: Snapshot
    factors: list[Factors]
    changed_gradient: bool


class _Yardstick:
    """A call's expected values in one row, with the step and the rounding for each."""

    def __init__(
        self, recording: Recording, call: Call, after: Snapshot, keys: list[Key]
    ) -> None:
        self.keys, self.sizes = keys, [after[key].numel() for key in keys]
        ends = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        self.parts = {key: slice(*x) for key, x in zip(keys, ends, strict=True)}
        self.expected = self.row(after)
        before = self.row({k: call.start(k) for k in keys})
        self.change = (self.expected - before).nan_to_num(0, 0, 0)
        owner = torch.arange(len(keys)).repeat_interleave(torch.tensor(self.sizes))
        steps = torch.zeros(len(keys), dtype=torch.float64)
        self.step = steps.scatter_reduce(0, owner, self.change.abs(), "amax")[owner]

        arithmetic = torch.finfo(arithmetic_dtype(recording.dtype)).eps
        formats = [torch.finfo(recording.stored_dtype(key)) for key in keys]
        eps, tiny, largest = torch.tensor(
            [(f.eps, f.smallest_normal, f.max) for f in formats], dtype=torch.float64
        )[owner].T
        size, old_size = (x.nan_to_num(0, 0, 0).abs() for x in (self.expected, before))
        self.rounding = eps / 2 * size.maximum(tiny) + 2 * arithmetic * size.maximum(
            old_size
        )
        self.stored = self.expected.where(size <= largest, self.expected * math.inf)
        clear = self.rounding < LARGE * self.change.abs()
        self.shows = {key: bool(clear[part].any()) for key, part in self.parts.items()}
        """Whether an error of `LARGE` would stand out from the rounding of a store."""

    def row(self, snapshot: Snapshot) -> Tensor:
        return torch.cat([snapshot[key].flatten() for key in self.keys])

    def excess(self, values: Tensor) -> Tensor:
        """How far each element is off, beyond the rounding of its last places."""
        same = (values == self.stored) | values.isnan() & self.stored.isnan()
        distance = (values - self.expected).abs().nan_to_num(math.inf, math.inf)
        return (distance - self.rounding).clamp_min(0).masked_fill(same, 0)


class Judge:
    """Judges any number of optimizers against one recording."""

    def __init__(
        self, recording: Recording, is_judged: Callable[[Key], bool] = lambda _: True
    ) -> None:
        self.recording, self.is_judged = recording, is_judged
        self._yardsticks: dict[int, _Yardstick] = {}
        self._reruns: dict[torch.dtype, dict[object, Callable[[int], Snapshot]]] = {}

    def _disturbed(
        self,
        precision: torch.dtype,
        draw: int | None,
        only: int | None,
        seen: list[list[Factors]],
    ) -> Callable[[int], Snapshot]:
        """The reference under one draw of rounding, with the signs that each call saw."""

        def probe_for(index: int) -> Probe:
            probe = Probe()
            if draw is not None:
                probe = Rounding(precision, draw + _DRAWS[-1] * index)
            return WithSigns(probe, seen[index]) if seen else probe

        return self.recording.again(probe_for, only)

    def _measured(self, index: int, after: Snapshot) -> _Yardstick:
        keys = [key for key in after if key[1] != "step" and self.is_judged(key)]
        return _Yardstick(self.recording, self.recording.calls[index], after, keys)

    def judge(
        self,
        outcomes: Iterable[Outcome],
        finding: Finding,
        precision: torch.dtype | None = None,
    ) -> None:
        """`precision` is that of the optimizer's arithmetic, if it is less than usual."""
        recording, seen = self.recording, list[list[Factors]]()
        precision = precision or arithmetic_dtype(recording.dtype)
        # Signs are the optimizer's own. Without them, all optimizers share the reruns.
        reruns = {} if recording.has_svd else self._reruns.setdefault(precision, {})

        def rerun(
            index: int, draw: int | None = None, only: int | None = None
        ) -> Snapshot:
            only = None if recording.ties_parameters or only == SHARED else only
            if (draw, only) not in reruns:
                reruns[draw, only] = self._disturbed(precision, draw, only, seen)
            return reruns[draw, only](index)

        for index, outcome in enumerate(outcomes):
            call = recording.calls[index]
            finding.changed_gradient |= outcome.changed_gradient
            if recording.has_svd:
                seen.append(outcome.factors)
                yardstick = self._measured(index, rerun(index))
            else:
                if index not in self._yardsticks:
                    self._yardsticks[index] = self._measured(index, call.after)
                yardstick = self._yardsticks[index]
            draws = functools.partial(rerun, index)
            self._call(call, outcome.tensors, yardstick, draws, finding)
            if not finding.agrees:
                return

    def place(self, key: Key, call: Call) -> str:
        index, name = key
        case = self.recording.case
        tensor = f"the shared {name!r}"
        if index != SHARED:
            tensor = f"the parameter of shape {tuple(case.shapes[index])}"
            tensor = f"the state {name!r} of {tensor}" if name else tensor
        edit = described(case.edit_at(call.index))
        later = f", and {edit} for this step" if edit else ""
        return f"{tensor} {call}, with {case.description}{later}"

    def _call(
        self,
        call: Call,
        actual: Snapshot,
        yardstick: _Yardstick,
        draws: Callable[[int, int], Snapshot],
        finding: Finding,
    ) -> None:
        for key, size in zip(yardstick.keys, yardstick.sizes, strict=True):
            if key not in actual or actual[key].numel() != size:
                return finding.fail(
                    f"{self.place(key, call)}: it is missing, or of another size"
                )
        values = yardstick.row(actual)
        relative = (yardstick.excess(values) / yardstick.step).nan_to_num(0, math.inf)
        limit, hidden = tolerance(self.recording.dtype), dict[int, str]()
        if float(relative.max()) <= limit:
            finding.error = max(finding.error, float(relative.max()))
        else:
            for key, part in yardstick.parts.items():
                error = float(relative[part].max())
                if error > limit and not _is_excused(
                    values, yardstick, key, draws, limit
                ):
                    return finding.fail(self.place(key, call), error)
                if error > LARGE:
                    hidden[key[0]] = (
                        f"rounding alone can move {self.place(key, call)}, by more than {LARGE:.0%} of a step"
                    )
                else:
                    finding.error = max(finding.error, error)
        self._count(call, yardstick, hidden, finding)

    def _count(
        self,
        call: Call,
        yardstick: _Yardstick,
        hidden: dict[int, str],
        finding: Finding,
    ) -> None:
        for key in yardstick.keys:
            index = key[0]
            if key[1] or not call.events[index]:
                continue
            finding.compared += 1
            finding.reached |= call.events[index]
            why = hidden.get(index) or hidden.get(SHARED)
            if why:
                finding.left_out += 1
                finding.why_left_out = finding.why_left_out or why
            elif yardstick.shows[key] or torch.equal(call.before[key], call.after[key]):
                finding.confirmed |= call.events[index]
                finding.saw_a_step |= yardstick.shows[key]


def _is_excused(
    values: Tensor,
    yardstick: _Yardstick,
    key: Key,
    draws: Callable[[int, int], Snapshot],
    limit: float,
) -> bool:
    """Whether rounding moves each element as far, and changes the step's length as much.

    Noise in many elements mostly cancels in the length, where a wrong factor adds up.
    """
    part = yardstick.parts[key]
    excess, expected = yardstick.excess(values)[part], yardstick.expected[part]
    step, change = float(yardstick.step[part.start]), yardstick.change[part]
    allowed = limit * step
    error = (values[part] - expected).nan_to_num(0, 0, 0)
    slack = (yardstick.rounding[part] + allowed) @ change.abs()
    for count in _DRAWS:
        noisy = torch.stack(
            [draws(draw, key[0])[key].flatten() for draw in range(count)]
        )
        moved = (noisy - expected).nan_to_num(0, 0, 0)
        if (
            step
            and moved.abs().max() > _ALL_ROUNDING * step
            and excess.max() > LARGE * step
        ):
            return True
        # Rounding may decide whether an element is finite at all.
        unsteady = (noisy.isfinite() != expected.isfinite()).any(0)
        near = (excess <= allowed + _ELEMENT_MARGIN * moved.abs().amax(0)) | unsteady
        along = (error.masked_fill(unsteady, 0) @ change).abs()
        if (
            near.all()
            and along <= slack + _LENGTH_MARGIN * (moved @ change).abs().max()
        ):
            return True
    return False
