"""Deals the matrices out to the ranks, and keeps each one's factors with its owner."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.placement import Placement
from ..core.rule import Rule
from ..core.states import ParamStates
from ..core.terms import HELD_BY, Entry, StateShape, Unsteppable
from .blocks import own_blocks
from .exchange import all_reduce
from .placement import Sharding
from .routing import Ranks

EACH_ITS_BLOCKS = -1
"""The owner of a state of which each rank has the part for its own blocks, and zeros."""


class Dealer:
    """Every rank has one, and they come to the same answers with no communication."""

    def __init__(self, rule: Rule, replica_group: Any) -> None:
        if replica_group is not None and not hasattr(replica_group, "rank"):
            raise TypeError(
                f"replica_group must be a process group with this rank in it, not {replica_group!r}"
            )
        self.replica_group, self._rule = replica_group, rule
        self._factors = [x.key for x in rule.states if x.shape is StateShape.OWN]
        self._owners: dict[tuple[int, int], int] = {}
        self._dealt: dict[Any, Counter[int]] = defaultdict(Counter)
        self._work: dict[int, Counter[int]] = defaultdict(Counter)

    def ranks(self, placement: Placement) -> Ranks | None:
        """None where this rank is alone."""
        sharding = placement if isinstance(placement, Sharding) else None
        if sharding is None and self.replica_group is None:
            return None
        ranks = Ranks(sharding, self.replica_group)
        return ranks if ranks.count > 1 else None

    def owner(self, position: int, shape: Sequence[int], count: int) -> int:
        """Matrices of one shape go round the ranks, as they are stepped at one time. Of
        the ranks whose turn it is, the one with the least work is next."""
        if (position, count) not in self._owners:
            dealt, work = self._dealt[count, tuple(shape)], self._work[count]
            rank = min(range(count), key=lambda x: (dealt[x], work[x]))
            size, rows = math.prod(shape), max(math.prod(shape[:1]), 1)
            dealt[rank] += 1
            work[rank] += size * min(rows, size // rows)
            self._owners[position, count] = rank
        return self._owners[position, count]

    def kept(self, states: ParamStates, entry: Entry, position: int) -> Entry:
        """What must change in `entry` for this rank to hold only its own factors."""
        ranks = self._checked_ranks(states.p, entry)
        factors = {
            key: entry[key] for key in self._factors if entry.get(key) is not None
        }
        if not ranks or not factors:
            return {}
        blocks = own_blocks(self._rule, states.group, states.facts, ranks.sharding)
        if HELD_BY in entry:
            owner = entry[HELD_BY][0]
        elif blocks:
            owner = EACH_ITS_BLOCKS
        else:
            owner = self.owner(position, states.p.shape, ranks.count)
        changes: Entry = {} if HELD_BY in entry else {HELD_BY: (owner, ranks.count)}
        if owner == EACH_ITS_BLOCKS:
            if not blocks:
                raise Unsteppable(
                    "a parameter's blocks cannot change after its first step"
                )
            for key, state in factors.items() if changes else ():
                changes[key] = state.new_zeros(state.shape)
                blocks.part(changes[key]).copy_(blocks.part(state.contiguous()))
        elif owner != ranks.rank:
            whole = (k for k in factors if not states.is_elsewhere(k, entry))
            changes |= {k: factors[k].new_empty(0, *factors[k].shape) for k in whole}
        return changes

    def whole(self, p: Tensor, entry: Entry) -> Entry:
        """`entry` as one process would have it. Every rank must ask."""
        if HELD_BY not in entry or not (ranks := self._checked_ranks(p, entry)):
            return entry
        whole, groups = dict(entry), list(ranks.groups)
        owner, _ = whole.pop(HELD_BY)
        if owner != EACH_ITS_BLOCKS and self.replica_group is not None:
            groups.append(self.replica_group)
        factors = [key for key in self._factors if entry.get(key) is not None]
        for key in factors:
            has_some = owner in (ranks.rank, EACH_ITS_BLOCKS)
            state = entry[key]
            whole[key] = state.clone() if has_some else state.new_zeros(state.shape[1:])
        all_reduce([whole[key] for key in factors], groups, maximum=False)
        # As for any other state, a checkpoint holds the live tensor where there is one.
        return whole | {key: entry[key] for key in factors if owner == ranks.rank}

    def _checked_ranks(self, p: Tensor, entry: Entry) -> Ranks | None:
        ranks = self.ranks(self._rule.placement(p))
        count = ranks.count if ranks else 1
        if HELD_BY in entry and entry[HELD_BY][1] != count:
            raise Unsteppable(
                f"this optimizer's factors were divided among {entry[HELD_BY][1]} ranks, "
                f"but it now has {count}; carry a run over by `state_dict()`"
            )
        return ranks
