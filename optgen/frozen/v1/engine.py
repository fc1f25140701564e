"""One step: plan, or check last step's plan; then run it; then count it."""

import functools
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from .adapters import run_job
from .choosing import Choice, choose
from .jobs import Batch, Job, Operand
from .meeting import Meeting
from .planning import Plan, Planner, Request, is_void, remember, settings_of
from .rule import Entry, Facts, Group, Rule
from .scalars import Value, widest_dtype
from .shards import is_sharded, local, refuse_hidden_parameters
from .states import LAST_FLOAT32_STEP, real_view

State = MutableMapping[Any, Any]
_NO_ENTRY: Entry = {}
_CONSTANT_TYPES = frozenset([float, int, bool, str])
_GATHERED_AT_ONCE = 1 << 24
_value, _placements = attrgetter("value"), attrgetter("placements")


def _readable(
    rule: Rule, group: Group, device: torch.device | None, name: str, value: Any
) -> Any:
    if isinstance(value, Tensor):
        if group.get("capturable"):
            return value if device is None else value.to(device, non_blocking=True)
        tracked = value.requires_grad and torch.is_grad_enabled()
        return value.item() if value.is_cpu and not tracked else value
    if isinstance(value, tuple | list):
        return tuple(_readable(rule, group, device, name, part) for part in value)
    if (
        value is None
        and name not in rule.nullable
        and not isinstance(rule.defaults[name], bool)
    ):
        raise TypeError(f"{name} must be a number, not None")
    return value


def readable(rule: Rule, group: Group, device: torch.device | None = None) -> Group:
    """`group` with CPU tensors as floats, unless they must stay tensors."""
    result = group
    for name in rule.defaults:
        value = group[name]
        kind = type(value)
        if kind in _CONSTANT_TYPES or value is None and name in rule.nullable:
            continue
        if kind is not tuple or not _CONSTANT_TYPES.issuperset(map(type, value)):
            result = result | {name: _readable(rule, group, device, name, value)}
    return result


class Engine:
    def __init__(self, rule: Rule, choice: Choice, process_group: Any = None) -> None:
        self.rule, self.choice, self.process_group = rule, choice, process_group
        if rule.totals and process_group is None:
            refuse_hidden_parameters(rule.name)
        self.plans: dict[Any, Plan] = {}
        self.routes: dict[int, Batch] = {}
        """By a parameter's position, the batch that last stepped it."""
        self._choose = functools.partial(choose, rule, choice)

    def step(
        self,
        groups: Sequence[Group],
        requests: Sequence[Request],
        state: State,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> list[Job]:
        """Returns the jobs that it ran."""
        rule = self.rule
        jobs: list[tuple[int, Job]] = []
        fresh: list[tuple[Request, Plan]] = []
        skip = None
        if found_inf is not None or grad_scale is not None:
            if all(group.get("capturable") for group in groups):
                skip = None if found_inf is None else found_inf.reshape(()) != 0
            elif found_inf is not None and found_inf.item():
                return []
        shared = {info.key: groups[0][info.key] for info in rule.shared}
        for index, request in enumerate(requests):
            if request.params:
                made, plan = self._jobs(request, state, grad_scale, skip, shared)
                jobs += [(index, job) for job in made]
                if plan:
                    fresh.append((request, plan))
        if rule.shared_inputs:
            rule.check_groups_agree(list({i: job.group for i, job in jobs}.values()))
        # A skipped step must leave no state. Only a parameter's first steps wait here.
        if (
            skip is not None
            and any(job.facts.new for _, job in jobs)
            and not skip.is_meta
            and skip.item()
        ):
            return []
        for _, job in jobs:
            job.batch.implementation.prepare(job)

        for request, plan in fresh:
            self._adopt(request, plan, state)
        self._run(jobs, groups)
        for _, job in jobs:
            _count(job, state)
        if shared and (changed := [job for _, job in jobs if job.shared is not shared]):
            _share(changed[0], groups)
        for request, plan in fresh:
            if plan.repeated:
                again: list[Any] = [
                    [column[i] for i in plan.repeated] for column in request[1:]
                ]
                self.step(
                    groups,
                    [Request(request.group, *again)],
                    state,
                    grad_scale,
                    found_inf,
                )
        return [job for _, job in jobs]

    def _jobs(
        self,
        request: Request,
        state: State,
        grad_scale: Tensor | None,
        skip: Tensor | None,
        shared: dict[str, Value],
    ) -> tuple[list[Job], Plan | None]:
        """The jobs for one group, and their plan if it is a new one."""
        group = readable(self.rule, request.group, request.params[0].device)
        factor: Value = -1.0 if group.get("maximize") else 1.0
        if grad_scale is not None:
            factor = factor / (
                grad_scale.reshape(()).to(request.params[0].device)
                if group.get("capturable")
                else grad_scale.item()
            )
        entries = entries_of(state, request.params)
        plan = self.plans.get(request.positions[0])
        if (
            plan
            and plan.positions == request.positions
            and plan.settings == settings_of(group)
        ):
            jobs = []
            for batch in plan.batches:
                job = _job(
                    batch, request, entries, group, factor, skip, shared, trusted=False
                )
                if job is None:
                    break
                jobs.append(job)
            else:
                return jobs, None
        plan, entries = Planner(self.rule, request, self._choose, factor).plan(
            entries, group
        )
        made = (
            _job(batch, request, entries, group, factor, skip, shared, trusted=True)
            for batch in plan.batches
        )
        return [job for job in made if job], plan

    def _adopt(self, request: Request, plan: Plan, state: State) -> None:
        for p, changes in zip(request.params, plan.changes, strict=True):
            if changes:
                state[p].update(changes)
        plan.changes = []
        for batch in plan.batches:
            self.routes.update(dict.fromkeys(batch.positions, batch))
        if plan.repeated or any(
            batch.facts.new or not batch.unchanged for batch in plan.batches
        ):
            self.plans.pop(request.positions[0], None)
        else:
            self.plans[request.positions[0]] = plan

    def _run(self, jobs: list[tuple[int, Job]], groups: Sequence[Group]) -> None:
        device = None
        if self.process_group is not None:
            device = next(
                (p.device for group in groups for p in group["params"]),
                torch.device("cpu"),
            )
        meeting = Meeting(self.rule, len(groups), self.process_group, device)
        live = [(index, job) for index, job in jobs if not is_void(job.batch)]
        for wave in (
            _waves(live)
            if self.rule.reach == "matrix" and not self.rule.totals
            else [live]
        ):
            meeting.run(
                [
                    (index, run_job(job, job.batch.implementation.run))
                    for index, job in wave
                ]
            )


def entries_of(state: State, params: list[Tensor]) -> list[Entry]:
    # A tensor's hash is a Python call; the state of a single group is in its order.
    if len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return [state.get(p, _NO_ENTRY) for p in params]


def _waves(jobs: list[tuple[int, Job]]) -> Iterator[list[tuple[int, Job]]]:
    """Bounds how many sharded matrices are whole at once, with work for every rank."""
    wave: list[tuple[int, Job]] = []
    for entry in jobs:
        wave.append(entry)
        if sharding := entry[1].sharding:
            sizes = [
                size
                for _, job in wave
                if job.sharding
                for size in job.batch.whole_sizes
            ]
            if len(sizes) >= sharding.ranks and sum(sizes) >= _GATHERED_AT_ONCE:
                yield wave
                wave = []
    yield wave


def _job(
    batch: Batch,
    request: Request,
    entries: Sequence[Entry],
    group: Group,
    grad_factor: Value,
    skip: Tensor | None,
    shared: dict[str, Value],
    trusted: bool,
) -> Job | None:
    """A step of `batch` on the tensors as they are now; None if it no longer fits them."""
    rule, params, grads = batch.rule, request.params, request.grads
    if len(batch.members) != len(params):
        params = [params[i] for i in batch.members]
        grads = [grads[i] for i in batch.members]
        entries = [entries[i] for i in batch.members]
    try:
        columns = [
            params,
            grads,
            *[list(map(itemgetter(key), entries)) for key in batch.keys],
        ]
        if batch.sharding:
            if not trusted and list(map(_placements, params)) != list(
                map(_placements, grads)
            ):
                return None
            columns = [
                list(map(local, column)) if is_sharded(column[0]) else column
                for column in columns
            ]
        if trusted:
            remember(batch, columns)
        elif not batch.unchanged or not batch.unchanged(*chain.from_iterable(columns)):
            return None
    except (KeyError, AttributeError):
        if trusted:
            raise
        return None
    pointers: list[Any] = batch.pointers or [None] * len(columns)
    if not trusted:
        pointers = [list(map(Tensor.data_ptr, column)) for column in columns]
        moved = pointers[0] != batch.pointers[0] or pointers[2:] != batch.pointers[2:]
        if moved or pointers[1].count(0) != batch.pointers[1].count(0):
            return None

    capturable = group.get("capturable")
    step: Value = 1.0
    if batch.step and capturable:
        rank = max(len(batch.facts.shape), rule.rank) if rule.shaped else 0
        step = (
            torch.stack(columns[-1])
            .to(widest_dtype(batch.device))
            .view(-1, *[1] * rank)
            + 1
        )
    elif batch.step:
        counters = step_counters(batch)
        counts = (
            list(map(_value, counters))
            if counters
            else [entry.get("step") for entry in entries]
        )
        if not trusted and (
            counts.count(counts[0]) != len(counts)
            or counts[0] == LAST_FLOAT32_STEP
            or type(counts[0]) not in (int, float)
        ):
            return None
        step = float(counts[0] or 0) + 1
    known = batch.facts
    facts = Facts(step, known.shape, known.dtype, known.new, known.sparse, grad_factor)
    if not trusted and rule.layout(group, facts) != batch.layout:
        return None
    rule.check("step", group, facts)
    rule.check("shapes", group, facts)
    scalars = rule.scalars(group, facts)
    on_device = (
        bool(capturable)
        or torch.is_grad_enabled()
        or any(isinstance(x, Tensor) for x in scalars)
    )

    data = columns
    if batch.complex:
        data = [
            [
                x if x.is_sparse else real_view(x.resolve_conj() if i == 1 else x)
                for x in c
            ]
            for i, c in enumerate(columns)
        ]
        pointers = [None] * len(columns)
    operands = [
        place
        and Operand(
            data[place[0]],
            None if place[1] is None else data[place[1]],
            place[2],
            pointers[place[0]],
        )
        for place in batch.operands
    ]
    if skip is not None:
        skip = skip.to(batch.device)
    job = Job(
        batch,
        group,
        params,
        columns,
        operands,
        facts,
        scalars,
        on_device,
        skip,
        batch.sizes,
        batch.sharding,
        shared,
    )
    return job


def step_counters(batch: Batch) -> Sequence[Any]:
    """The step counts' memory, where it can be used directly."""
    return batch.cells.get(len(batch.keys) + 1, ()) if batch.step == "tensor" else ()


def _count(job: Job, state: State) -> None:
    batch = job.batch
    counters = step_counters(batch)
    if batch.step == "int":
        for p in job.owners:
            state[p]["step"] += 1
    elif counters and not isinstance(job.facts.step, Tensor):
        count = job.facts.step
        for counter in counters:
            counter.value = count
    elif batch.step and job.skip is None:
        torch._foreach_add_(job.columns[-1], 1)
    elif batch.step and job.skip is not None:
        torch._foreach_add_(job.columns[-1], [(~job.skip).float()] * len(job.owners))
    if batch.sharding:
        torch.autograd.graph.increment_version(job.owners)


def _share(job: Job, groups: Sequence[Group]) -> None:
    """Shared numbers are floats, unless reading them would wait for a device."""
    for key, value in job.shared.items():
        if isinstance(value, Tensor):
            value = value.reshape(-1)[0].detach()
            if value.is_cpu and not job.group.get("capturable"):
                value = value.item()
            elif (
                isinstance(kept := groups[0][key], Tensor)
                and kept.device == value.device
            ):
                value = kept.copy_(value)  # In place, for a captured graph.
        for group in groups:
            group[key] = value
