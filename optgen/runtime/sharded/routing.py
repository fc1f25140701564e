"""Brings the parts of a tensor to the one rank that owns it, and takes them back."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .exchange import meeting_place
from .placement import Sharding


class Swap(NamedTuple):
    """For each rank of `group`: the tensors that go to it, and those that it fills."""

    group: Any
    like: Tensor
    """Has the dtype and device, which a rank with nothing to send needs too."""
    sends: list[list[Tensor]]
    receives: list[list[Tensor]]

    @staticmethod
    def carry_out(swaps: Sequence["Swap"]) -> None:
        """One all-to-all for each group and dtype."""
        alike: dict[tuple[Any, torch.dtype], list[Swap]] = {}
        for swap in swaps:
            alike.setdefault((swap.group, swap.like.dtype), []).append(swap)
        for (group, dtype), found in alike.items():
            peers = range(group.size())
            sends = [[x for each in found for x in each.sends[i]] for i in peers]
            receives = [[x for each in found for x in each.receives[i]] for i in peers]
            device = meeting_place([each.like for each in found], [group])
            _all_to_all(group, sends, receives, dtype, device)


def _all_to_all(
    group: Any,
    sends: list[list[Tensor]],
    receives: list[list[Tensor]],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    me = group.rank()
    for target, source in zip(receives[me], sends[me], strict=True):
        target.copy_(source)
    sends[me], receives[me] = [], []
    sent, received = (
        [sum(x.numel() for x in xs) for xs in side] for side in (sends, receives)
    )
    outgoing, incoming = (
        torch.empty(sum(sizes), dtype=dtype, device=device)
        for sizes in (sent, received)
    )
    for tensor, place in _laid_out(sends, outgoing):
        place.copy_(tensor)
    torch.distributed.all_to_all_single(incoming, outgoing, received, sent, group)
    for tensor, place in _laid_out(receives, incoming):
        tensor.copy_(place)


def _laid_out(
    lists: list[list[Tensor]], buffer: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    tensors = [x for xs in lists for x in xs]
    places = buffer.split([x.numel() for x in tensors]) if tensors else ()
    return ((x, place.view(x.shape)) for x, place in zip(tensors, places, strict=True))


class Ranks:
    """Those that share the work on a parameter: the holders of its shards, times the
    replicas. A rank's number counts through the shards first."""

    def __init__(self, sharding: Sharding | None, replica_group: Any) -> None:
        self.sharding, self.replica_group = sharding, replica_group
        self.groups = sharding.groups if sharding else ()
        self.rank, self.shards = sharding.rank_and_count if sharding else (0, 1)
        self.count = self.shards
        if replica_group is not None:
            self.rank += self.shards * replica_group.rank()
            self.count *= replica_group.size()

    def local_sizes(self, sizes: Sequence[int]) -> list[int]:
        """Of this rank's part of values that broadcast to the parameter."""
        local = list(sizes)
        for axis, runs in self._runs(sizes, self._coordinates(self.rank)).items():
            local[axis] = sum(map(len, runs))
        return local

    def inward(
        self, parts: Tensor, wholes: Tensor, owners: Sequence[int]
    ) -> list[Swap]:
        """The swaps, one after another, that fill `wholes` with the tensors that this
        rank owns, from every rank's stack of `parts`."""
        return self._hops(parts, wholes, owners, is_cut=True)

    def outward(
        self, parts: Tensor, wholes: Tensor, owners: Sequence[int], is_cut: bool
    ) -> list[Swap]:
        """The reverse. Unless `is_cut`, each rank's part is the whole."""
        hops = reversed(self._hops(parts, wholes, owners, is_cut))
        swaps = [x._replace(sends=x.receives, receives=x.sends) for x in hops]
        if self.count == self.shards:
            return swaps
        held: list[list[Tensor]] = [[] for _ in range(self.count // self.shards)]
        for part, owner in zip(parts, owners, strict=True):
            held[owner // self.shards].append(part)
        own = held[self.rank // self.shards]
        return [*swaps, Swap(self.replica_group, parts, [own] * len(held), held)]

    def _hops(
        self, parts: Tensor, wholes: Tensor, owners: Sequence[int], is_cut: bool
    ) -> list[Swap]:
        """Along one dimension of the mesh at a time, as only those have process groups.
        Before a hop, a tensor lies with the ranks that match its owner on the earlier ones.
        """
        swaps = [
            Swap(group, parts, _list_per_rank(group), _list_per_rank(group))
            for group in self.groups
        ]
        me, own = self._coordinates(self.rank), iter(wholes)
        for part, owner in zip(parts, owners, strict=True):
            if owner // self.shards != self.rank // self.shards:
                continue
            there, whole = self._coordinates(owner), part
            if owner == self.rank:
                whole = next(own)
            elif there[0] == me[0]:
                whole = wholes.new_empty(wholes.shape[1:])
            sizes = wholes.shape[1:]
            runs = self._runs(sizes, me) if is_cut else {}
            pieces = _pieces(part, {axis: _packed(x) for axis, x in runs.items()})
            for level, swap in enumerate(swaps):
                swap.sends[there[level]] += pieces
                if there[level] != me[level]:
                    break
                pieces = []
                for peer, receives in enumerate(swap.receives):
                    sides = [range(group.size()) for group in self.groups[:level]]
                    for reversed_start in itertools.product(*reversed(sides)):
                        source = (*reversed(reversed_start), peer, *me[level + 1 :])
                        found = _pieces(
                            whole, self._runs(sizes, source) if is_cut else {}
                        )
                        receives += found
                        pieces += found
        return swaps

    def _coordinates(self, rank: int) -> tuple[int, ...]:
        sizes = [group.size() for group in self.groups]
        return tuple(
            rank // math.prod(sizes[:i]) % size for i, size in enumerate(sizes)
        )

    def _runs(
        self, sizes: Sequence[int], at: tuple[int, ...]
    ) -> dict[int, list[range]]:
        """Along the split dimensions that values of these sizes do not broadcast over."""
        if not self.sharding:
            return {}
        shape, runs = self.sharding.shape, self.sharding.runs_at(at)
        return {axis: x for axis, x in runs.items() if sizes[axis] == shape[axis]}


def _list_per_rank(group: Any) -> list[list[Tensor]]:
    return [[] for _ in range(group.size())]


def _packed(runs: Sequence[range]) -> list[range]:
    """Where the runs lie within a shard."""
    ends = itertools.accumulate(map(len, runs), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _pieces(tensor: Tensor, runs: Mapping[int, Sequence[range]]) -> list[Tensor]:
    pieces = [tensor]
    for axis, along in runs.items():
        pieces = [x.narrow(axis, run.start, len(run)) for x in pieces for run in along]
    return pieces
