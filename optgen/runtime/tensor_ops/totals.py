"""Reductions over many parameters, which all of a step's jobs wait for together."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..core.collectives import Waiter
from ..core.scalars import where, widest_dtype
from ..core.terms import Group
from ..core.uploads import moved
from ..sharded.exchange import all_reduce


class Total(NamedTuple):
    op: Literal["sum", "amax"]
    over: Literal["group", "optimizer", "model"]

    def answer(
        self, waiters: Sequence[Waiter], groups: Sequence[Group], process_group: Any
    ) -> list[Tensor]:
        """For each waiter, whose request is a `Share`, the total on its own device."""
        tensors = (waiter.request.values for waiter in waiters)
        params = (p for group in groups for p in group["params"])
        device = next(
            (x.device for xs in (tensors, params) for x in xs), torch.device("cpu")
        )
        neutral = 0.0 if self.op == "sum" else -math.inf
        start = torch.full((), neutral, dtype=widest_dtype(device), device=device)
        count = len(groups) if self.over == "group" else 1
        shares = [[start] for _ in range(count)]
        for group, _, share in waiters:
            reduced = getattr(where(share.active, share.values, neutral), self.op)()
            shares[group % count].append(moved(reduced, device))
        totals = [getattr(torch.stack(parts), self.op)() for parts in shares]
        if process_group is not None:
            all_reduce(totals, [process_group], maximum=self.op == "amax")
        return [
            moved(totals[w.group % count], w.request.values.device) for w in waiters
        ]
