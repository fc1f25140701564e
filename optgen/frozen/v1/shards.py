"""DTensors: which part of a parameter this rank holds, and sums between ranks."""

import functools
import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .torch_private import local_shard


def placements_of(tensor: Any) -> Any:
    """None for a plain tensor."""
    return tensor.placements if is_sharded(tensor) else None


def whole_of(tensor: Any) -> Any:
    """All of a tensor. If it is sharded, every rank must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return local_shard(tensor) if is_sharded(tensor) else tensor


def distribute_like(whole: Tensor, p: Any) -> Tensor:
    """This rank's part of `whole`, which every rank has, sharded as `p` is."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, p.device_mesh, p.placements, src_data_rank=None)


def placed_like(tensor: Any, p: Any) -> Any:
    """A gradient or a state with the placements of the DTensor `p`."""
    if not is_sharded(tensor):
        return distribute_like(tensor, p)
    if tensor.placements != p.placements or type(local_shard(tensor)) is not Tensor:
        tensor = tensor.redistribute(p.device_mesh, p.placements)
        part = tensor.to_local()
        if hasattr(part, "wait"):
            tensor = torch.empty_like(p, dtype=tensor.dtype)
            local_shard(tensor).copy_(part.wait())
    return tensor


def refuse_hidden_parameters(name: str) -> None:
    """Refuses a constructor call from ZeRO, which passes on only this rank's parameters.

    It keeps `process_group` for itself and marks nothing, so only the caller shows it.
    """
    module = sys.modules.get("torch.distributed.optim")
    zero = getattr(module, "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe()
    while zero and frame:
        code = frame.f_code
        caller = frame.f_locals.get("self") if code.co_name == "__init__" else None
        if isinstance(caller, zero) and getattr(caller, "world_size", 1) > 1:
            raise ValueError(
                f"{name} has a sum over parameters, but ZeroRedundancyOptimizer shows each "
                "rank only its own; pass optimizer_class=functools.partial("
                f"{name}, process_group=torch.distributed.group.WORLD)"
            )
        frame = frame.f_back


class Exchange(NamedTuple):
    """What a step yields to have tensors reduced, in place, over the ranks of a mesh."""

    groups: tuple[Any, ...]
    sums: Sequence[Tensor]
    maxima: Sequence[Tensor] = ()


class Sharding:
    """How the parameters of one batch lie over a device mesh."""

    def __init__(self, p: Any) -> None:
        self.mesh, self.placements, self.shape = p.device_mesh, p.placements, p.shape
        if any(placement.is_partial() for placement in self.placements):
            raise RuntimeError("a parameter cannot have a Partial placement")
        split = [
            i
            for i, placement in enumerate(self.placements)
            if not placement.is_replicate()
        ]
        self.groups = tuple(self.mesh.get_group(i) for i in split)
        self.ranks, self.rank = 1, 0
        for i in split:
            self.rank += self.ranks * self.mesh.get_local_rank(i)
            self.ranks *= self.mesh.size(i)

    @functools.cached_property
    def _positions(self) -> dict[int, Tensor]:
        """The local positions along each split dimension, counted from the end."""
        from torch.distributed.tensor import Replicate, distribute_tensor

        found = {}
        for dim, length in enumerate(self.shape):
            here = [
                p if getattr(p, "dim", None) == dim else Replicate()
                for p in self.placements
            ]
            if not all(placement.is_replicate() for placement in here):
                line = torch.arange(length).view(
                    [-1 if d == dim else 1 for d in range(len(self.shape))]
                )
                part = distribute_tensor(line, self.mesh, here, src_data_rank=None)
                found[dim - len(self.shape)] = part.to_local().flatten()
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


def all_reduce(tensors: Sequence[Tensor], groups: Sequence[Any], maximum: bool) -> None:
    """One collective for all of `tensors`."""
    if not tensors:
        return
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    joined = torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors])
    if maximum:  # A collective's maximum may drop a NaN, so NaNs travel as flags.
        joined = torch.cat(
            [
                joined.nan_to_num(-math.inf, math.inf, -math.inf),
                joined.isnan().to(dtype),
            ]
        )
    ops = torch.distributed.ReduceOp
    for group in groups:
        torch.distributed.all_reduce(joined, ops.MAX if maximum else ops.SUM, group)
    if maximum:
        values, flags = joined.chunk(2)
        joined = torch.where(flags > 0, math.nan, values)
    for tensor, part in zip(
        tensors, joined.split([t.numel() for t in tensors]), strict=True
    ):
        tensor.copy_(part.view(tensor.shape))
