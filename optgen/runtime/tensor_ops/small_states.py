"""Hands generated code the states that are not shaped like the parameter, and stores
what it returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.fingerprint import cells_of
from ..core.job import Job
from ..core.scalars import Value, where, widest_dtype
from ..core.strides import has_memory
from ..core.terms import StateInfo, StateShape
from ..core.torch_private import count_versions
from ..core.uploads import moved
from .stacks import Alone, Stack


def load_small(job: Job, stack: Alone, members: slice) -> list[Value]:
    return [load_state(job, info, stack, members) for info in job.rule.small]


def store_small(
    job: Job, stack: Alone, members: slice, old: Sequence[Value], new: Sequence[Value]
) -> None:
    # A lone parameter's states are read in place, and one may now be another's new value.
    homes = {_memory_of(x) for x, value in zip(old, new, strict=True) if value is not x}
    new = [
        x.clone() if x is not before and _memory_of(x) in homes - {None} else x
        for before, x in zip(old, new, strict=True)
    ]
    for info, before, value in zip(job.rule.small, old, new, strict=True):
        if value is before:
            continue
        if info.shape is StateShape.SHARED:
            _offer_shared(job, info, before, value, old)
        elif info.key in job.batch.small_shapes:
            value = value if job.skip is None else where(job.skip, before, value)
            _store_state(job, info.key, stack, members, value)


def _memory_of(value: Value) -> int | None:
    is_matrix = isinstance(value, Tensor) and value.ndim and has_memory(value)
    return value.untyped_storage().data_ptr() if is_matrix else None


def _offer_shared(
    job: Job, info: StateInfo, before: Value, value: Value, old: Sequence[Value]
) -> None:
    """All jobs that share a number come to one value, but for those that are skipped."""
    shared = job.step.new_shared
    place = info.key, job.step.number if info.per_group else None
    if job.skip is not None:
        value = where(
            job.skip, moved(shared.get(place, before), job.skip.device), value
        )
    elif place in shared and not job.rule.skips:
        return
    # Shared tensors are overwritten in place, one after another.
    aliased = any(value is x for x in (*old, *shared.values()))
    shared[place] = value.clone() if aliased and isinstance(value, Tensor) else value


def _state_cells(job: Job, key: str, members: slice) -> Sequence[Any]:
    if job.step.on_device or len(job.sizes) != len(job.batch.members):
        return []
    if key not in job.batch.cells and job.batch.device.type == "meta":
        # Its batch has no fingerprint, but its scalar states may have memory.
        return cells_of(job.column(key)[members])
    return job.batch.cells.get(key, [])[members]


def load_state(job: Job, info: StateInfo, stack: Alone, members: slice) -> Value:
    if info.shape is StateShape.SHARED:
        return job.step.shared[info.key]
    is_scalar = info.shape is StateShape.SCALAR
    if info.key not in job.batch.small_shapes:
        return 0.0 if is_scalar else None
    # Where all the members agree on a scalar, the equations get it as one float.
    numbers = [cell.value for cell in _state_cells(job, info.key, members)]
    if numbers and numbers.count(numbers[0]) == len(numbers):
        return numbers[0]
    tensors = job.column(info.key)[members]
    if not info.keepdim:
        tensors = [x.view(job.batch.small_shapes[info.key]) for x in tensors]
    dtype = widest_dtype(stack.device) if is_scalar else stack.dtype
    if not tensors:
        none = torch.empty(0, dtype=dtype, device=stack.device)
        return stack.shaped(none, job.batch.small_shapes[info.key])
    if (
        info.shape is StateShape.OWN
        and len(tensors) == 1
        and not torch.is_grad_enabled()
    ):
        return stack.shaped(tensors[0].to(dtype).contiguous(), tensors[0].shape)
    return stack.of(tensors if stack.lead else tensors[0], dtype).to(stack.device)


def _store_state(
    job: Job, key: str, stack: Alone, members: slice, value: Value
) -> None:
    if type(value) is float and (cells := _state_cells(job, key, members)):
        for cell in cells:
            cell.value = value
        count_versions(job.column(key)[members])
        return
    tensors, shape = job.column(key)[members], job.batch.small_shapes[key]
    if isinstance(stack, Stack):
        parts = list(stack.unstack(value, shape))
    elif isinstance(value, Tensor):
        parts = [value.expand((1,) * (value.ndim - len(shape)) + shape)]
    else:
        parts = [torch.full_like(tensors[0], value)]
    if parts[0].shape != tensors[0].shape:
        parts = [part.reshape(tensors[0].shape) for part in parts]
    if torch.is_grad_enabled():
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part)
    else:
        torch._foreach_copy_(tensors, parts)
