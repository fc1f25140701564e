"""Which part of a DTensor this rank holds."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..core.placement import UNSHARDED, Placement
from .gathering import with_whole_matrices
from .torch_private import local_shard, pieces_before_sharding

_placements = attrgetter("placements")


def placement_of(tensor: Tensor) -> Placement:
    # There can be no DTensor before its module is imported, which takes a while.
    module = sys.modules.get("torch.distributed.tensor")
    if module is not None and isinstance(tensor, module.DTensor):
        return Sharding(tensor, module)
    return UNSHARDED


class Sharding(Placement):
    """How a DTensor lies over its device mesh. It keeps no reference to the tensor."""

    sharded = True

    def __init__(self, tensor: Any, module: Any) -> None:
        self.mesh, self.placements = tensor.device_mesh, tensor.placements
        self.shape, self._module = tensor.shape, module
        self._split = [i for i, x in enumerate(self.placements) if not x.is_replicate()]
        self._known_runs: dict[tuple[int, ...], dict[int, list[range]]] = {}

    def local(self, tensor: Tensor) -> Tensor:
        is_dtensor = isinstance(tensor, self._module.DTensor)
        return local_shard(tensor) if is_dtensor else tensor

    def whole(self, tensor: Any) -> Tensor:
        if isinstance(tensor, self._module.DTensor):
            tensor = self._beside_mesh(tensor).full_tensor().to(tensor.device)
        whole: Tensor = tensor
        return whole

    def holds(self, tensor: Tensor) -> bool:
        return bool(getattr(tensor, "placements", None) == self.placements)

    def place(self, tensor: Any) -> Tensor:
        """A plain `tensor` must be the same on every rank."""
        home = tensor.device
        if not isinstance(tensor, self._module.DTensor):
            tensor = self._module.distribute_tensor(
                tensor, self.mesh, self.placements, src_data_rank=None
            )
        elif not self.holds(tensor) or type(local_shard(tensor)) is not Tensor:
            if not self.holds(tensor):
                tensor = self._beside_mesh(tensor)
            tensor = tensor.redistribute(self.mesh, self.placements)
            if hasattr(part := tensor.to_local(), "wait"):
                tensor = torch.empty_like(tensor)
                local_shard(tensor).copy_(part.wait())
        placed: Tensor = tensor if tensor.device == home else tensor.to(home)
        return placed

    def _beside_mesh(self, tensor: Any) -> Any:
        """Offloaded shards lie on the CPU, where the mesh may have no collectives."""
        kind = self.mesh.device_type
        return tensor.to(kind) if tensor.is_cpu and kind != "cpu" else tensor

    def offset(self) -> int:
        """Where the shard is one run of the whole tensor, as in FSDP2, this is its start.
        Any other shard gets numbers that no other rank's has."""
        rows = self._runs.get(-len(self.shape))
        if len(self._runs) == 1 and rows:
            first, stop = rows[0].start, rows[-1].stop
            if 0 < stop - first == sum(map(len, rows)):
                return first * math.prod(self.shape[1:])
        return self.rank_and_count[0] * math.prod(self.shape)

    def is_one_run(self) -> bool:
        split = (self.placements[dim] for dim in self._split)
        return all(x.dim == 0 and pieces_before_sharding(x) == 1 for x in split)

    def batch_key(self, elementwise: bool) -> Hashable:
        if any(placement.is_partial() for placement in self.placements):
            raise RuntimeError("a parameter cannot have a Partial placement")
        return (self.mesh,) if elementwise else (self.mesh, self.placements)

    def agree(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> bool:
        try:
            return list(map(_placements, params)) == list(map(_placements, grads))
        except AttributeError:
            return False

    def matrix_adapter(self) -> Callable[..., Any]:
        return with_whole_matrices

    @functools.cached_property
    def groups(self) -> tuple[Any, ...]:
        """The process groups of the mesh's dimensions that split the tensor."""
        return tuple(map(self.mesh.get_group, self._split))

    @functools.cached_property
    def rank_and_count(self) -> tuple[int, int]:
        """This rank's number among those that hold different parts, and how many do."""
        rank, count = 0, 1
        for dim in self._split:
            rank += count * self.mesh.get_local_rank(dim)
            count *= self.mesh.size(dim)
        return rank, count

    @functools.cached_property
    def _runs(self) -> dict[int, list[range]]:
        return self.runs_at(tuple(map(self.mesh.get_local_rank, self._split)))

    @functools.cached_property
    def rows(self) -> range:
        """This rank's, where the shards are runs of rows."""
        return self._runs[-len(self.shape)][0]

    @functools.cached_property
    def row_counts(self) -> set[int]:
        """Those of all ranks."""
        everyone = itertools.product(*(range(group.size()) for group in self.groups))
        return {len(self.runs_at(at)[-len(self.shape)][0]) for at in everyone}

    def runs_at(self, coordinates: tuple[int, ...]) -> dict[int, list[range]]:
        """A rank's positions along each split dimension, counted from the end. As
        Python's numbers they suit every device, and a captured graph."""
        if coordinates in self._known_runs:
            return self._known_runs[coordinates]
        found = self._known_runs[coordinates] = {}
        for dim, rank in zip(self._split, coordinates, strict=True):
            placement, ndim = self.placements[dim], len(self.shape)
            axis = placement.dim % ndim - ndim
            runs = found.get(axis, [range(self.shape[axis])])
            # A strided shard has its part of each of several pieces.
            pieces = pieces_before_sharding(placement)
            count = self.mesh.size(dim)
            found[axis] = [
                run
                for piece in range(pieces)
                for run in _chunk(_chunk(runs, pieces, piece), count, rank)
            ] or [range(0)]
        return found

    def part(self, whole: Tensor) -> Tensor:
        """This rank's part of values that broadcast to the parameter."""
        for axis, runs in self._runs.items():
            if whole.shape[axis] == self.shape[axis]:
                pieces = [whole.narrow(axis, run.start, len(run)) for run in runs]
                whole = torch.cat(pieces, axis)
        return whole

    def embed(self, part: Tensor, fill: float, reduced: Sequence[int] = ()) -> Tensor:
        """The inverse of `part`, with `fill` for what other ranks hold."""
        for axis, runs in self._runs.items():
            if axis not in reduced:
                sizes, pieces = list(part.shape), part.split([*map(len, runs)], axis)
                sizes[axis] = self.shape[axis]
                part = part.new_full(sizes, fill)
                for run, piece in zip(runs, pieces, strict=True):
                    part.narrow(axis, run.start, len(run)).copy_(piece)
        return part


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """One of the `count` parts into which `torch.chunk` would cut these positions."""
    size = -(-sum(map(len, runs)) // count)
    start, found = index * size, []
    for run in runs:
        found.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return list(filter(None, found))
