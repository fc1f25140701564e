"""Reductions and reshapes, for one parameter alone or for several in a stack."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.job import Job
from ..core.scalars import Value, widest_dtype
from ..core.strides import flat, is_dense, same_order
from ..core.terms import Tensors
from ..stages.rows import ROW, WORTH_A_LAUNCH, Rows, reduce_each, views_like

Dim = int | str | None
STACK_CAPACITY = 1 << 20
"""Elements in a batch whose tensors go whole to torch's matrix operations."""
_NORM_PIECE = 1 << 16


class Share(NamedTuple):
    """What a job yields to get a reduction over many parameters."""

    site: int
    values: Tensor
    active: Value


def reduced_axes(dim: Dim, ndim: int) -> list[int]:
    """A spec's `dim`, counted from the end, for a parameter of `ndim` dimensions."""
    if isinstance(dim, int):
        return [dim] if dim < 0 else [dim - ndim] if dim < ndim else []
    return list(range(-max(ndim - 1, 1), 0))


def _reduce(x: Tensor, op: str, axes: list[int]) -> Tensor:
    if not axes:
        return x.abs() if op == "norm" else x
    if op == "norm":
        return torch.linalg.vector_norm(x, dim=axes, keepdim=True)
    result: Tensor = getattr(x, op)(dim=axes, keepdim=True)
    return result


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduce_all(x: Tensor, op: str) -> Tensor:
    if op != "norm":
        result: Tensor = getattr(_widened(x), op)()
        return result
    if x.is_cpu and x.numel() > _NORM_PIECE:
        # torch's CPU norm adds in one long run, and loses digits on large tensors.
        pieces = (flat(x) if is_dense(x) else x.reshape(-1)).split(_NORM_PIECE)
        x = torch.stack([_widened(piece).norm() for piece in pieces])
    return torch.linalg.vector_norm(_widened(x))


class Alone:
    """The values of one parameter, each in its own shape; scalars are 0-d."""

    lead: tuple[int, ...] = ()
    place: tuple[Any, Any] = (0, 0)
    """For random numbers: each parameter's position, and the index of its first element here."""
    streams: list[list[Tensor]] | None = None
    """If set, it collects those of the draws that are shaped like the parameter."""
    products: Any = None
    """The implementation's own kernel for matrix products, if it has one."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device

    def _padded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes)

    def scalar(self, value: Tensor) -> Tensor:
        return value.to(widest_dtype(self.device)).reshape(self._padded(()))

    def restacked(self, x: Tensor) -> Tensor:
        """The result of an operation that changes the number of dimensions."""
        return x

    def shaped(self, stacked: Tensor, sizes: Sequence[int]) -> Tensor:
        return stacked.view(self._padded(sizes))

    def of(self, tensors: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, so that it outlives a change in place."""
        copy: Tensor = tensors.to(dtype or self.dtype, copy=True)
        return copy

    def lift(self, value: Value) -> Tensor:
        """A scalar as a tensor of one element."""
        if not isinstance(value, Tensor):
            value = torch.full((), value, dtype=self.dtype, device=self.device)
        return value.to(self.dtype).expand(self._padded(()))

    def spread(self, value: Value, p: Any) -> Any:
        """`value` in the shape of the parameter. It must not be written to."""
        if not isinstance(value, Tensor) or value.ndim == 0:
            value = self.lift(value)
        return (
            value.to(self.dtype)
            .expand((1,) * (value.ndim - p.ndim) + p.shape)
            .view(p.shape)
        )

    def scalars(self, value: Value) -> Any:
        """A scalar as an operand beside tensors like the parameter."""
        return (
            value.to(self.dtype)
            if isinstance(value, Tensor) and value.is_floating_point()
            else value
        )

    def reduce(self, x: Any, op: str, dim: Dim = None) -> Tensor:
        if dim is None:
            return self.scalar(_reduce_all(x, op))
        axes = reduced_axes(dim, len(self.shape))
        return _reduce(
            x, op, [axis for axis in axes if -axis <= x.ndim - len(self.lead)]
        ).clone()

    def reshape(self, x: Tensor, sizes: Sequence[Value]) -> Tensor:
        whole = [int(size) for size in sizes]
        if self.lead == (0,) and -1 in whole:  # torch cannot tell it from no elements.
            whole[whole.index(-1)] = math.prod(x.shape[1:]) // -math.prod(whole)
        return x.reshape(self._padded(whole))

    def eye(self, size: Value) -> Tensor:
        identity = torch.eye(int(size), dtype=self.dtype, device=self.device)
        return identity.expand(self._padded(identity.shape))

    def total(self, site: int, share: Value, active: Value) -> Share:
        if not isinstance(share, Tensor):
            share = torch.full(
                (), share, dtype=widest_dtype(self.device), device=self.device
            )
        return Share(site, share.expand(self._padded(())), active)


class Stack(Alone):
    """The values of several parameters, stacked, and all padded to one rank.

    Tensors like the parameters stay in lists, as `_foreach` functions take them.
    """

    def __init__(
        self,
        count: int,
        rank: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.lead, self.rank = (count,), rank
        self.like: Tensors = ()

    def _padded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return (*self.lead, *[1] * (self.rank - len(sizes)), *sizes)

    def of(self, tensors: Any, dtype: torch.dtype | None = None) -> Tensor:
        return self.shaped(
            torch.stack(tensors).to(dtype or self.dtype), tensors[0].shape
        )

    def restacked(self, x: Tensor) -> Tensor:
        return x.reshape(self._padded(x.shape[1:][-self.rank :]))

    def unstack(self, value: Value, sizes: Sequence[int]) -> Sequence[Tensor]:
        """One tensor of these sizes for each parameter."""
        if not isinstance(value, Tensor):
            value = self.total(0, value, True).values
        return value.expand(self._padded(sizes)).view(*self.lead, *sizes).unbind()

    def spread(self, value: Value, p: Any) -> Any:
        value = value.to(self.dtype) if isinstance(value, Tensor) else self.lift(value)
        if value.numel() in (1, len(p)) and math.prod(value.shape[1:]) == 1:
            return self._filled(value) or [
                x.expand(q.shape)
                for x, q in zip(self.unstack(value, ()), p, strict=True)
            ]
        if not value.is_cpu:
            value = value.expand(self._padded(p[0].shape)).contiguous()
        return list(self.unstack(value, p[0].shape))

    def scalars(self, value: Value) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and type(value) is Tensor:
            return super().scalars(value.reshape(-1).expand(self.lead)).tolist()
        value = super().scalars(value).reshape(-1)
        return self._filled(value) or list(value.expand(self.lead).unbind())

    def factor(self, value: Value) -> Any:
        """`scalars` for a product or a quotient, which can take one tensor for all."""
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu:
            return value.reshape(()).to(self.dtype)
        return self.scalars(value)

    def _filled(self, value: Tensor) -> list[Tensor]:
        """Each parameter's scalar in all of its elements, where that saves launches:
        on a GPU, a `_foreach` function loops over tensors that it has to broadcast."""
        sizes = [tensor.numel() for tensor in self.like]
        if value.is_cpu or len(sizes) < 2:
            return []
        value = value.reshape(-1)
        if len(value) == 1 or not value.stride(0):
            shared = value[0].expand(max(sizes)).contiguous()
            return views_like(shared, [0] * len(sizes), self.like)
        if sum(sizes) > WORTH_A_LAUNCH * len(sizes):
            return []
        rows = Rows(sizes, self.device)
        filled = rows.column(value).expand(-1, ROW).contiguous()
        return views_like(filled, rows.starts, self.like)

    def reduce(self, x: Any, op: str, dim: Dim = None) -> Tensor:
        if isinstance(x, Tensor):
            if dim is not None:
                return super().reduce(x, op, dim)
            if x.is_cpu and len(x) and math.prod(x.shape[1:]) > _NORM_PIECE:
                return self.scalar(torch.stack([_reduce_all(part, op) for part in x]))
            return self.scalar(_reduce(_widened(x), op, list(range(-self.rank, 0))))
        if dim is not None:
            return self.reduce(self.of(x), op, dim)
        if op == "norm" and not x[0].is_cpu:
            return self.scalar(torch.stack(torch._foreach_norm(x)))
        if not x[0].is_cpu:
            return self.scalar(reduce_each(x, op))
        return self.scalar(torch.stack([_reduce_all(tensor, op) for tensor in x]))


def stack_for(batch: Batch, count: int) -> Stack:
    shape = batch.facts.shape
    return Stack(count, batch.rule.stack_rank(shape), shape, batch.dtype, batch.device)


def place_of(job: Job, members: slice, start: int = 0) -> tuple[Tensor, Any]:
    positions, offsets = job.place
    offsets = offsets[members] if isinstance(offsets, Tensor) else offsets
    return positions[members], offsets + start


def _alike(values: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Whether the two lists can be walked side by side, as flat memory."""
    return all(
        isinstance(a, Tensor)
        and a.shape == b.shape
        and same_order(a, b)
        and is_dense(a)
        for a, b in zip(values, tensors, strict=True)
    )


def each(function: Callable[..., Tensor], *operands: Any) -> list[Tensor]:
    """`function` for each parameter, where torch has no `_foreach` form of it."""
    lists = [x for x in operands if isinstance(x, list | tuple)]
    first = next(x for x in lists if isinstance(x[0], Tensor))
    if len(first) > 2 and not first[0].is_cpu and all(_alike(x, first) for x in lists):
        # A launch costs more than a copy here.
        joined = (
            torch.cat(list(map(flat, x))) if isinstance(x, list | tuple) else x
            for x in operands
        )
        starts = itertools.accumulate((x.numel() for x in first[:-1]), initial=0)
        return views_like(function(*joined), list(starts), first)
    columns = (x if isinstance(x, list | tuple) else [x] * len(first) for x in operands)
    return [function(*row) for row in zip(*columns, strict=True)]
