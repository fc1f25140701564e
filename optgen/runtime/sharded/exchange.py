"""Sums and maxima between ranks."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

GATHERED_AT_ONCE = 1 << 24
"""About how many elements of sharded matrices are whole at one time."""


class Exchange(NamedTuple):
    """What a job yields to have tensors reduced, in place, over the ranks of a mesh, or
    swapped between them."""

    groups: tuple[Any, ...]
    sums: Sequence[Tensor] = ()
    maxima: Sequence[Tensor] = ()
    gathered: Sequence[int] = ()
    """The sizes of the matrices that the job holds whole while it waits."""
    swaps: Sequence[Any] = ()
    ranks: int = 1
    """How many share the work on those matrices."""

    @property
    def site(self) -> None:
        return None

    def is_due(self, waiting: Sequence["Exchange"]) -> bool:
        """Whether to answer now, with work for every rank, rather than hold more."""
        sizes = [size for request in waiting for size in request.gathered]
        waves, is_even = sum(sizes) // GATHERED_AT_ONCE, len(sizes) % self.ranks == 0
        return waves >= 1 and is_even or waves >= 4 and len(sizes) >= self.ranks

    @staticmethod
    def answer_all(requests: Sequence["Exchange"]) -> None:
        if swaps := [swap for request in requests for swap in request.swaps]:
            swaps[0].carry_out(swaps)
        for groups in dict.fromkeys(request.groups for request in requests):
            alike = [request for request in requests if request.groups == groups]
            all_reduce([x for each in alike for x in each.sums], groups, maximum=False)
            all_reduce([x for each in alike for x in each.maxima], groups, maximum=True)


def all_reduce(tensors: Sequence[Tensor], groups: Sequence[Any], maximum: bool) -> None:
    """One collective for all of `tensors`."""
    if not tensors:
        return
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    device = meeting_place(tensors, groups)
    joined = torch.cat([x.reshape(-1).to(device).to(dtype) for x in tensors])
    if maximum:  # A collective's maximum may drop a NaN, so NaNs travel as flags.
        numbers = joined.nan_to_num(-math.inf, math.inf, -math.inf)
        joined = torch.cat([numbers, joined.isnan().to(dtype)])
    ops = torch.distributed.ReduceOp
    for group in groups:
        torch.distributed.all_reduce(joined, ops.MAX if maximum else ops.SUM, group)
    if maximum:
        values, flags = joined.chunk(2)
        joined = torch.where(flags > 0, math.nan, values)
    parts = joined.split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape).to(tensor.dtype))


def meeting_place(tensors: Sequence[Tensor], groups: Sequence[Any]) -> torch.device:
    """A device on which the groups have collectives, and if possible one of the tensors'.
    NCCL has none for shards that are offloaded to the CPU."""
    devices = sorted(dict.fromkeys(x.device for x in tensors), key=_is_host)
    if not groups:
        return devices[0]
    backends = torch.distributed.get_backend_config(groups[0]).split(",")
    kinds = [backend.partition(":")[0] for backend in backends]
    usable = [device for device in devices if device.type in (*kinds, "meta")]
    return usable[0] if usable else torch.device("cpu" if "cpu" in kinds else kinds[0])


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"
