"""Which part of a DTensor this rank holds."""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..core.placement import UNSHARDED, Placement
from .gathering import with_whole_matrices
from .torch_private import local_shard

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

    def local(self, tensor: Tensor) -> Tensor:
        is_dtensor = isinstance(tensor, self._module.DTensor)
        return local_shard(tensor) if is_dtensor else tensor

    def whole(self, tensor: Any) -> Tensor:
        is_dtensor = isinstance(tensor, self._module.DTensor)
        whole: Tensor = tensor.full_tensor() if is_dtensor else tensor
        return whole

    def holds(self, tensor: Tensor) -> bool:
        return bool(getattr(tensor, "placements", None) == self.placements)

    def place(self, tensor: Any) -> Tensor:
        """A plain `tensor` must be the same on every rank."""
        if not isinstance(tensor, self._module.DTensor):
            return self._distributed(tensor, self.placements)
        if not self.holds(tensor) or type(local_shard(tensor)) is not Tensor:
            tensor = tensor.redistribute(self.mesh, self.placements)
            if hasattr(part := tensor.to_local(), "wait"):
                tensor = torch.empty_like(tensor)
                local_shard(tensor).copy_(part.wait())
        placed: Tensor = tensor
        return placed

    def _distributed(self, whole: Tensor, placements: Sequence[Any]) -> Tensor:
        placed: Tensor = self._module.distribute_tensor(
            whole, self.mesh, placements, src_data_rank=None
        )
        return placed

    def offset(self) -> int:
        """Where the shard is one run of the whole tensor, as in FSDP2, this is its start.
        Any other shard gets numbers that no other rank's has."""
        rows = self._positions.get(-len(self.shape))
        if len(self._positions) == 1 and rows is not None and len(rows):
            first, last = int(rows[0]), int(rows[-1])
            if last - first + 1 == len(rows):
                return first * math.prod(self.shape[1:])
        return self.rank_and_count[0] * math.prod(self.shape)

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
    def _positions(self) -> dict[int, Tensor]:
        """The local positions along each split dimension, counted from the end."""
        found, ndim, replicate = {}, len(self.shape), self._module.Replicate()
        for dim, length in enumerate(self.shape):
            here = [
                x if getattr(x, "dim", None) == dim else replicate
                for x in self.placements
            ]
            if not all(placement.is_replicate() for placement in here):
                sizes = [length if d == dim else 1 for d in range(ndim)]
                line = self._distributed(torch.arange(length).view(sizes), here)
                found[dim - ndim] = local_shard(line).flatten()
        return found

    def part(self, whole: Tensor) -> Tensor:
        """This rank's part of values that broadcast to the parameter."""
        for axis, positions in self._positions.items():
            if whole.shape[axis] == self.shape[axis]:
                whole = whole.index_select(axis, positions)
        return whole

    def embed(self, part: Tensor, fill: float, reduced: Sequence[int] = ()) -> Tensor:
        """The inverse of `part`, with `fill` for what other ranks hold."""
        for axis, positions in self._positions.items():
            if axis not in reduced:
                sizes = list(part.shape)
                sizes[axis] = self.shape[axis]
                part = part.new_full(sizes, fill).index_copy_(axis, positions, part)
        return part
