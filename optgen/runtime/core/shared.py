"""Shared numbers: those of the whole optimizer, and those of each group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .job import Job
from .rule import Rule
from .scalars import Value, widest_dtype
from .terms import Group
from .torch_private import is_fake
from .uploads import moved


def shared_numbers(
    rule: Rule, first: Group, own: Group, device: torch.device
) -> dict[str, Value]:
    """As the parameters of the group `own` see them."""
    shared = {}
    for info in rule.shared:
        x = (own if info.per_group else first)[info.key]
        shared[info.key] = x if type(x) in (float, bool) else moved(x, device)
    return shared


def store_shared(rule: Rule, groups: Sequence[Group], jobs: list[Job]) -> None:
    for info in rule.shared:
        by_owner = {
            job.step.number if info.per_group else None: job for job in jobs[::-1]
        }
        for number, job in by_owner.items():
            value = job.step.new_shared.get(
                (info.key, number), job.step.shared[info.key]
            )
            _store_number(
                info.key, value, job, groups if number is None else [groups[number]]
            )


def _store_number(key: str, value: Value, job: Job, groups: Sequence[Group]) -> None:
    """It is kept as a float, unless reading it would wait for a device, or a captured
    graph must change it."""
    capturable, device = job.step.group.get("capturable"), job.batch.device
    if capturable and type(value) in (float, int):
        value = torch.full((), value, dtype=widest_dtype(device), device=device)
    if isinstance(value, Tensor):
        value, kept = value.reshape(-1)[0].detach(), groups[0][key]
        if value.is_cpu and not (capturable or is_fake(value)):
            value = value.item()
        elif isinstance(kept, Tensor) and kept.device.type == value.device.type:
            value = kept.copy_(value)  # In place, for a captured graph.
        else:
            value = value.clone()
    for group in groups:
        group[key] = value
