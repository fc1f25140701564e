"""Runs jobs side by side, and answers where they wait for each other or for other ranks."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .rule import Rule, Steps
from .scalars import widest_dtype
from .shards import Exchange, all_reduce
from .stacks import Total, masked_share


class Meeting:
    """`tasks` come with the index of their group. `process_group` holds more parameters."""

    def __init__(
        self,
        rule: Rule,
        groups: int,
        process_group: Any = None,
        device: torch.device | None = None,
    ) -> None:
        self.rule, self.groups, self.process_group, self.device = (
            rule,
            groups,
            process_group,
            device,
        )
        self.waiting: list[tuple[int, Steps, Any]] = []

    def _advance(self, group: int, task: Steps, answer: Any = None) -> None:
        try:
            self.waiting.append((group, task, task.send(answer)))
        except StopIteration:
            pass

    def _take(self, site: int | None) -> list[tuple[int, Steps, Any]]:
        """The tasks that wait at a site, or with None those that wait for other ranks."""
        waiting, self.waiting = self.waiting, []
        taken: list[tuple[int, Steps, Any]] = []
        for entry in waiting:
            here = entry[2].site if isinstance(entry[2], Total) else None
            (taken if here == site else self.waiting).append(entry)
        return taken

    def run(self, tasks: Iterable[tuple[int, Steps]]) -> None:
        for group, task in tasks:
            self._advance(group, task)
        for site in range(len(self.rule.totals)):
            self._exchange()
            self._total(site)
        self._exchange()

    def _exchange(self) -> None:
        while taken := self._take(None):
            requests: list[Exchange] = [request for _, _, request in taken]
            for groups in dict.fromkeys(request.groups for request in requests):
                alike = [request for request in requests if request.groups == groups]
                all_reduce(
                    [x for request in alike for x in request.sums],
                    groups,
                    maximum=False,
                )
                all_reduce(
                    [x for request in alike for x in request.maxima],
                    groups,
                    maximum=True,
                )
            for group, task, _ in taken:
                self._advance(group, task)

    def _total(self, site: int) -> None:
        op, scope = self.rule.totals[site]
        taken = self._take(site)
        device = taken[0][2].shares.device if taken else self.device
        # A rank with nothing to add must still join the collective.
        if device is None or not taken and self.process_group is None:
            return
        neutral = torch.full(
            (),
            0.0 if op == "sum" else -math.inf,
            dtype=widest_dtype(device),
            device=device,
        )
        shares: list[list[Tensor]] = [
            [neutral] for _ in range(self.groups if scope == "group" else 1)
        ]
        for group, _, total in taken:
            shares[group % len(shares)].append(
                masked_share(total, op).to(device, non_blocking=True)
            )
        results = [getattr(torch.stack(parts), op)() for parts in shares]
        if self.process_group is not None:
            all_reduce(results, [self.process_group], maximum=op == "amax")
        for group, task, total in taken:
            self._advance(
                group, task, results[group % len(results)].to(total.shares.device)
            )
