"""The short way for the commonest step: last step's C calls again, with new numbers.

On a small model, the engine's generality costs more than the arithmetic. This makes
the same checks as the engine, for the one case of an elementwise rule in which each
group is a batch, and leaves every other case, and every error, to the engine.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from .engine import State, entries_of, readable, step_counters
from .jobs import Job
from .planning import settings_of
from .rule import Facts, Group
from .states import LAST_FLOAT32_STEP

_gradient, _address = attrgetter("grad"), Tensor.data_ptr


class _GroupReplay:
    """It holds addresses and no tensor, and trusts them only after comparing them."""

    def __init__(self, job: Job) -> None:
        self.batch = batch = job.batch
        self.call = batch.cache["call"]
        self.settings, self.switches = settings_of(job.group), job.scalars.switches
        self.getters = list(map(itemgetter, batch.keys))
        self.counters = step_counters(batch)
        self.pointers = list(chain.from_iterable(batch.pointers))
        self.cells = [batch.cells[place[0]] if place else [] for place in batch.small]
        self.step = 1.0
        self.small: Sequence[float] = ()

    def _stage(self, stage: Any, scalars: Sequence[float]) -> tuple[()]:
        self.call.set_scalars(scalars)
        return ()

    def fits(self, group: Group, state: State) -> bool:
        """Whether the call holds for the group as it is now; if so, it is made ready."""
        batch, params = self.batch, group["params"]
        rule, count = batch.rule, len(batch.members)
        if (
            len(params) != count
            or settings_of(group) != self.settings
            or readable(rule, group) is not group
        ):
            return False
        tensors = [*params, *map(_gradient, params)]
        entries = entries_of(state, params)
        try:
            for getter in self.getters:
                tensors += map(getter, entries)
        except KeyError:
            return False
        if not batch.unchanged or not batch.unchanged(*tensors):
            return False
        pointers = list(map(_address, tensors))
        gradients = self.pointers[count : 2 * count] = pointers[count : 2 * count]
        if pointers != self.pointers or 0 in gradients:
            return False
        if self.counters:
            counts = {counter.value for counter in self.counters}
            self.step = counts.pop() + 1
            if counts or self.step == LAST_FLOAT32_STEP + 1:
                return False
        known = batch.facts
        facts = Facts(
            self.step,
            known.shape,
            known.dtype,
            known.new,
            False,
            -1.0 if group.get("maximize") else 1.0,
        )
        scalars = rule.scalars(group, facts)
        if (
            scalars.switches != self.switches
            or rule.layout(group, facts) != batch.layout
        ):
            return False
        rule.check("step", group, facts)
        small = [{cell.value for cell in cells} or {0.0} for cells in self.cells]
        if any(len(values) > 1 for values in small):
            return False
        try:
            next(rule.staged(scalars, None, self._stage, *map(set.pop, small)))
        except StopIteration as finished:
            self.small = finished.value or ()
        self.call.set_gradients(gradients)
        return True

    def run(self, params: list[Tensor]) -> None:
        self.call.run()
        torch.autograd.graph.increment_version(params)
        for counter in self.counters:
            counter.value = self.step
        for cells, value in zip(self.cells, self.small, strict=True):
            for cell in cells:
                cell.value = value


def replays_of(jobs: Sequence[Job], groups: Sequence[Group]) -> list[_GroupReplay]:
    """One for each group, after a step that allows it; else none."""
    simple = len(jobs) == len(groups) and all(
        "call" in job.batch.cache
        and job.group is group
        and job.owners is group["params"]
        and not job.facts.new
        for job, group in zip(jobs, groups, strict=True)
    )
    return list(map(_GroupReplay, jobs)) if simple else []


def replayed(
    replays: Sequence[_GroupReplay], groups: Sequence[Group], state: State
) -> bool:
    """Takes the step and returns True, or changes nothing."""
    if len(replays) != len(groups):
        return False
    for index, replay in enumerate(replays):
        if not replay.fits(groups[index], state):
            return False
    for index, replay in enumerate(replays):
        replay.run(groups[index]["params"])
    return True
