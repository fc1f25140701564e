"""Tensors end to end in one, so that a device serves them all in one launch."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.uploads import upload

ROW = 256
"""A storage's blocks must divide it."""
WORTH_A_LAUNCH = 1 << 19
"""Elements that a GPU writes and reads in about the time of one launch."""


class Rows:
    """A layout in which each tensor starts a row, so that a column can give each its
    own scalar. The gap after a tensor's last element holds anything."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.counts = [-(-size // ROW) for size in sizes]
        *self.starts, self.size = itertools.accumulate(
            (ROW * count for count in self.counts), initial=0
        )

    @functools.cached_property
    def _owners(self) -> Tensor:
        counts = upload(self.counts, torch.int64, self.device)
        return torch.repeat_interleave(counts, output_size=self.size // ROW)

    def column(self, values: Tensor) -> Tensor:
        """Each tensor's value, beside each of its rows."""
        return values.index_select(0, self._owners).view(-1, 1)

    def reduced(self, joined: Tensor, op: str) -> Tensor:
        """Each tensor's "sum" or "amax", in a launch for each run of one size."""
        results, first = [], 0
        for size, run in itertools.groupby(self.sizes):
            count, start = len(list(run)), self.starts[first]
            padded = joined[start : start + count * self.counts[first] * ROW]
            results.append(getattr(padded.view(count, -1)[:, :size], op)(1))
            first += count
        return torch.cat(results) if len(results) > 1 else results[0]

    def clear_gaps(self, joined: Tensor) -> None:
        ends = zip(self.starts, self.sizes, self.counts, strict=True)
        gaps = [joined[at + n : at + count * ROW] for at, n, count in ends if n % ROW]
        if gaps:
            torch._foreach_zero_(gaps)


def views_like(
    joined: Tensor, starts: Sequence[int], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Parts of `joined` with the shapes and strides of the dense `tensors`."""
    base = joined.storage_offset()
    return [
        joined.as_strided(tensor.shape, tensor.stride(), base + start)
        for start, tensor in zip(starts, tensors, strict=True)
    ]


def reduce_each(tensors: Sequence[Tensor], op: str) -> Tensor:
    """Each one's "sum", "mean" or "amax". Small ones of one shape share a launch.

    No atomic addition takes part, so that replicas get the same bits.
    """
    alike: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        small = tensor.numel() < WORTH_A_LAUNCH
        alike.setdefault(tensor.shape if small else index, []).append(index)
    results: dict[int, Tensor] = {}
    for indices in alike.values():
        if len(indices) == 1:
            results[indices[0]] = getattr(tensors[indices[0]], op)()
        else:
            stack = torch.stack([tensors[index] for index in indices])
            values = getattr(stack.reshape(len(indices), -1), op)(1)
            results.update(zip(indices, values.unbind(), strict=True))
    return torch.stack([results[index] for index in range(len(tensors))])
