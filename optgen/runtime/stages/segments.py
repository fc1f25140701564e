"""Reductions of many tensors that lie end to end in one, in a single launch."""

import math

import torch
from torch import Tensor


def reduce_segments(joined: Tensor, lengths: Tensor, op: str) -> Tensor:
    """The "sum", "mean" or "amax" of each run of `joined`."""
    initial = {"sum": 0.0, "amax": -math.inf}.get(op)
    return torch.segment_reduce(
        joined, op.removeprefix("a"), lengths=lengths, unsafe=True, initial=initial
    )
