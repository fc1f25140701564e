"""One step: plan, or check the last plan; build; run; count."""

import functools
import warnings
from collections.abc import MutableMapping, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from .batch import Batch, GroupRequest
from .capturing import check_capture, warn_not_warmed_up
from .choosing import Preference, choose
from .collectives import Collectives
from .job import GroupStep, Job, Unbuildable
from .options import holds_tensor, with_numbers
from .planning import Plan
from .rule import Rule
from .scalars import Value
from .shared import shared_numbers, store_shared
from .terms import Entry, Group
from .uploads import graph_module, moved

State = MutableMapping[Any, Any]
_NO_ENTRY: Entry = {}
_grad = attrgetter("grad")


class Engine:
    def __init__(
        self,
        rule: Rule,
        preference: Preference,
        process_group: Any = None,
        dealer: Any = None,
    ) -> None:
        self.dealer = dealer
        self.rule, self.preference, self.process_group = rule, preference, process_group
        self.plans: dict[int, Plan] = {}
        """By the position of a request's first parameter."""
        self.routes: dict[int, Batch] = {}
        """By a parameter's position, the batch that last stepped it."""
        self._unbuilt: set[str] = set()
        accelerator = torch.accelerator.current_accelerator()
        self._graphs = graph_module(accelerator.type if accelerator else "cpu")

    def step(
        self,
        groups: Sequence[Group],
        requests: Sequence[GroupRequest],
        state: State,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        *,
        rehearsal: bool = False,
    ) -> None:
        """Steps the `requests` together. Everything that may fail comes before any change.

        `grad_scale` and `found_inf` are what a GradScaler leaves for the step to do.
        A `rehearsal` stops before the first change.
        """
        rule, skip, plans, graphs = self.rule, None, self.plans, self._graphs
        capturing = graphs.is_initialized() and graphs.is_current_stream_capturing()
        if capturing:
            check_capture(rule, groups)
            # Plans of its own put all scratch into the graph's memory. That of other
            # steps may be freed before a replay, and its own is unfilled until one.
            plans = {}
        if found_inf is not None:
            if not isinstance(found_inf, Tensor):  # The sum of no gradient's flags.
                found_inf = torch.tensor(found_inf)
            if all(group.get("capturable") for group in groups):
                skip = found_inf.reshape(()) != 0
            elif found_inf.item():
                return
        new_shared: dict[tuple[str, int | None], Value] = {}
        jobs: list[Job] = []
        fresh: list[tuple[GroupRequest, Plan, list[Job]]] = []
        numbered = list(enumerate(requests))
        for number, request in numbered:
            if not request.params:
                continue
            device = request.params[0].device
            settings = self._settings(request.group, device, grad_scale)
            step = GroupStep(number, *settings, skip, {}, new_shared, self.dealer)
            if rule.shared:
                step.shared.update(
                    shared_numbers(rule, groups[0], request.group, device)
                )
            entries = _entries_of(state, request.params)
            plan = plans.get(request.positions[0])
            found = plan.jobs_again(request, entries, step) if plan else None
            if found is None:
                # Each device needs its own copy of the tensors among the settings.
                if len(parts := request.by_device()) > 1:
                    numbered += [(number, part) for part in parts]
                    continue
                chooser = functools.partial(
                    choose, rule, self.preference, self._unbuilt, step.group
                )
                plan = Plan(rule, request, entries, step, chooser)
                if capturing and plan.changes:
                    warn_not_warmed_up(rule)
                found = plan.first_jobs(request, entries, step)
                fresh.append((request, plan, found))
            jobs += found
        if rule.shared_inputs:
            by_number = {job.step.number: job.step.group for job in jobs}
            rule.check_groups_agree(list(by_number.values()))
        # A skipped step must leave no new state, so a first one reads the flag back.
        readable = skip is not None and not skip.is_meta
        if readable and any(plan.allocates for _, plan, _ in fresh) and bool(skip):
            return
        try:
            for job in jobs:
                job.batch.implementation.prepare(job)
        except Unbuildable as error:
            if self.preference.name:
                raise
            self._give_up(job, error)
            return self.step(
                groups, requests, state, grad_scale, found_inf, rehearsal=rehearsal
            )
        if rehearsal:
            return

        before: dict[Tensor, Entry] = {}
        for request, plan, found in fresh:
            for p in request.subset(list(plan.changes)).params if rule.skips else ():
                before[p] = dict(state.get(p, ()))
            self._adopt(request, plan, found, state)
            if plan.is_reusable:
                plans[request.positions[0]] = plan
            else:
                plans.pop(request.positions[0], None)
        self._run(jobs, groups)
        if rule.skips:
            jobs = _without_skipped(jobs, state, before)
        for job in jobs:
            job.count()
        if rule.shared:
            store_shared(rule, groups, jobs)
        for request, plan, _ in fresh:
            if plan.repeated:
                self.step(
                    groups,
                    [request.subset(plan.repeated)],
                    state,
                    grad_scale,
                    found_inf,
                )

    def _give_up(self, job: Job, error: Unbuildable) -> None:
        """Leaves the job's implementation out of all further plans."""
        self._unbuilt.add(job.batch.implementation.name)
        self.plans.clear()
        fallback = choose(
            self.rule, self.preference, self._unbuilt, job.step.group, job.batch.device
        )
        warnings.warn(
            f"using the slower {fallback.name} implementation: {error}", stacklevel=2
        )

    def _settings(
        self, given: Group, device: torch.device, grad_scale: Tensor | None
    ) -> tuple[Group, Value, bool]:
        """The `group`, `grad_factor` and `on_device` of a `GroupStep`."""
        group = with_numbers(self.rule, given, device)
        capturable = bool(group.get("capturable"))
        factor: Value = -1.0 if group.get("maximize") else 1.0
        if grad_scale is not None:
            scale = grad_scale.reshape(())
            factor = factor / (moved(scale, device) if capturable else scale.item())
        on_device = capturable or torch.is_grad_enabled()
        if group is not given and not on_device:
            on_device = holds_tensor(tuple(map(group.get, self.rule.defaults)))
        return group, factor, on_device

    def _adopt(
        self, request: GroupRequest, plan: Plan, jobs: list[Job], state: State
    ) -> None:
        for index, changes in plan.changes.items():
            state[request.params[index]].update(changes)
        plan.changes = {}
        for job in jobs:
            job.entries = _entries_of(state, job.params)
            self.routes.update(dict.fromkeys(job.batch.positions, job.batch))

    def _run(self, jobs: list[Job], groups: Sequence[Group]) -> None:
        collectives = Collectives() if self.rule.totals else None
        for job in jobs:
            if (steps := job.batch.run(job)) is not None:
                collectives = collectives or Collectives()
                collectives.start(job.step.number, steps)
        if collectives:
            collectives.finish(self.rule, groups, self.process_group)


def requests_of(groups: Sequence[Group]) -> list[GroupRequest]:
    requests, position = [], 0
    for group in groups:
        params = group["params"]
        grads = list(map(_grad, params))
        positions = range(position, position + len(params))
        position += len(params)
        request = GroupRequest(group, params, grads, positions)
        if type(None) in map(type, grads):
            request = request.subset([i for i, g in enumerate(grads) if g is not None])
        requests.append(request)
    return requests


def in_turns(requests: list[GroupRequest]) -> list[list[GroupRequest]]:
    """All groups at once; or one after another, where two of them share a parameter."""
    if len(requests) > 1:
        members = [set(map(id, request.params)) for request in requests]
        if len(set().union(*members)) < sum(map(len, members)):
            return [
                [each if each is turn else each.subset([]) for each in requests]
                for turn in requests
            ]
    return [requests]


def _entries_of(state: State, params: list[Tensor]) -> list[Entry]:
    # To hash a tensor is a Python call, which a state in the parameters' order saves.
    if len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return [state.get(p, _NO_ENTRY) for p in params]


def _without_skipped(
    jobs: list[Job], state: State, before: dict[Tensor, Entry]
) -> list[Job]:
    """Also takes back the states that were allocated for the skipped ones."""
    # Parameters with no elements run no equation, and go along with all the others.
    others = [job for job in jobs if job.facts.shape.numel()]
    for job in (job for job in jobs if others and not job.facts.shape.numel()):
        job.skipped = all(other.skipped for other in others)
        if job.step.group.get("capturable") and not job.rule.skips_singly:
            job.skip = moved(others[0].skip, job.batch.device)
    for p in (p for job in jobs if job.skipped for p in job.params if p in before):
        state[p].clear()
        state[p].update(before[p])
        if not before[p]:
            del state[p]
    return [job for job in jobs if not job.skipped]
