"""Shards that hold whole experts or heads, and so step as parameters of their own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.rule import Rule
from ..core.terms import Facts, Group
from .placement import Sharding


class Blocks(NamedTuple):
    """This rank's shard, with the settings under which it steps by itself."""

    group: Group
    facts: Facts
    rows: range
    all_rows: int

    def part(self, state: Tensor) -> Tensor:
        """The elements for these blocks, of a contiguous state that is for all."""
        size = state.numel()
        start, stop = (
            size * x // self.all_rows for x in (self.rows.start, self.rows.stop)
        )
        return state.view(-1)[start:stop]


def own_blocks(
    rule: Rule, group: Group, facts: Facts, sharding: Sharding | None
) -> Blocks | None:
    """None unless every rank's shard is a run of whole blocks."""
    if (
        not rule.blockwise
        or not sharding
        or not sharding.groups
        or not sharding.is_one_run()
    ):
        return None
    batch_dims, split = (group.get(key) if key else None for key in rule.blockwise)
    rows, *others = facts.shape
    if not rows:
        return None
    if batch_dims:
        height = 1
    elif isinstance(split, int | float) and split >= 1 and rows % split == 0:
        height = rows // int(split)
    else:
        return None

    def settings(count: int) -> tuple[Group, Facts]:
        fewer: dict[Any, int] = (
            {} if batch_dims else {rule.blockwise[1]: count // height}
        )
        return group | fewer, facts._replace(shape=torch.Size([count, *others]))

    # A spec may go by the shape in choosing a method, and must choose alike for a shard.
    exists = list(map(bool, rule.layout(group, facts)))
    for count in sharding.row_counts - {0}:
        if count % height or list(map(bool, rule.layout(*settings(count)))) != exists:
            return None
    own = sharding.rows
    return Blocks(*settings(len(own)), own, rows)
