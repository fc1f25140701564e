"""What a spec's `step` takes besides the gradients.

For one step, each input stands in a copy of its group, under its key in angle brackets.
"""

import numbers
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..core.adapters import conforms, needs_row_major
from ..core.batch import Batch, GroupRequest
from ..core.job import Job
from ..core.operands import PARAM, Operand
from ..core.optimizer import rule_of, take_step
from ..core.storage import Storage, compute_dtype
from ..core.strides import fits_its_storage, has_memory, real_view
from ..core.terms import Group, Unsteppable
from ..core.torch_private import same_metadata
from ..core.uploads import is_capturing, moved


class StepInputs:
    def __init__(
        self, tensors: tuple[str, ...] = (), scalars: tuple[str, ...] = ()
    ) -> None:
        """The keys of those that are like the parameters, and of single numbers."""
        self.tensors, self.scalars, self.keys = tensors, scalars, tensors + scalars

    def with_loss(self, inputs: Mapping[str, Any], loss: Any) -> Mapping[str, Any]:
        """A closure's result fills the number `loss`, unless that is given."""
        fills = "loss" in self.scalars and inputs.get("loss") is None
        return {**inputs, "loss": loss} if fills else inputs

    def by_parameter(
        self, inputs: Mapping[str, Any], groups: Sequence[Group]
    ) -> dict[str, Any]:
        """Its own of the `inputs` of a larger optimizer, which has these groups."""
        own = {key: inputs.get(key) for key in self.keys}
        params = [p for group in groups for p in group["params"]]
        for key in (key for key in self.tensors if own[key] is not None):
            own[key] = dict(zip(params, _in_order(key, own[key], groups), strict=True))
        return own

    def added_to(
        self,
        requests: list[GroupRequest],
        groups: Sequence[Group],
        inputs: Mapping[str, Any],
    ) -> list[GroupRequest]:
        given = {key: x for key, x in inputs.items() if x is not None}
        if not given and all(map(_only_makes_states, requests)):
            grads = {
                p: g for x in requests for p, g in zip(x.params, x.grads, strict=True)
            }
            given = dict.fromkeys(self.tensors, grads) | dict.fromkeys(
                self.scalars, 0.0
            )
        for key in given.keys() & self.tensors:
            given[key] = _in_order(key, given[key], groups)
        return [
            x._replace(group=x.group | self._for_group(x, given)) if x.params else x
            for x in requests
        ]

    def _for_group(self, request: GroupRequest, given: Mapping[str, Any]) -> Group:
        found = {}
        for key, value in given.items():
            if key in self.scalars:
                found[f"<{key}>"] = _input_number(key, value, request)
            elif any(value[position] is not None for position in request.positions):
                found[f"<{key}>"] = value
        return found

    def whole(self, key: str, group: Group, position: int, p: Tensor) -> Tensor | None:
        """One parameter's tensor, as a dry run reads it."""
        if (given := group.get(f"<{key}>")) is None:
            return None
        _check_input(key, position, value := given[position], p)
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return real_view(value.resolve_conj()).to(compute_dtype(p.dtype))

    def attach(self, job: Job) -> None:
        """Makes the tensors further operands of `job`."""
        if not self.tensors or not job.batch.kernel_storages:
            return
        operands, first = job.operands, len(job.operands)
        for index, key in enumerate(self.tensors, first):
            given = job.step.group.get(f"<{key}>")
            operands.append(given and _input_operand(job, index, key, given))
        job.adapted = job.adapted or any(operands[first:])
        storages = tuple(x and x.storage for x in operands[first:])
        job.batch.kernel_storages = [
            x + storages for x in job.batch.memo(_own_storages)
        ]


def _only_makes_states(request: GroupRequest) -> bool:
    """`torch.distributed.checkpoint` learns an optimizer's states from a step with a rate
    and gradients of 0, and cannot know of inputs. There they count as 0 too."""
    if not request.params:
        return True
    still = request.group.get("lr", 1) == 0 and not is_capturing(
        request.params[0].device
    )
    return still and not any(g.is_sparse or g.any() for g in request.grads)


def _own_storages(batch: Batch) -> list[Any]:
    return batch.kernel_storages


def _in_order(key: str, value: Any, groups: Sequence[Group]) -> list[Any]:
    """An item for each parameter, from a sequence or from a dict by parameter."""
    params = [p for group in groups for p in group["params"]]
    if isinstance(value, Mapping):
        if value and not all(isinstance(each, Tensor) for each in value):
            raise TypeError(f"the keys of `{key}` must be the parameters themselves")
        return list(map(value.get, params))
    if isinstance(value, Tensor | numbers.Number):
        raise TypeError(
            f"`{key}` takes a list with a tensor for each parameter, or a dict by parameter"
        )
    tensors = list(value)
    if len(tensors) != len(params):
        raise Unsteppable(
            f"there are {len(params)} parameters, but `{key}` has {len(tensors)} tensors"
        )
    return tensors


def _check_input(key: str, position: int, value: Any, p: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise Unsteppable(
            f"`{key}` has {value!r} for parameter {position}, which has a gradient; the "
            "parameters of a group all need a tensor, or none has one"
        )
    alike = (
        value.dtype is p.dtype or value.is_floating_point() and p.is_floating_point()
    )
    if value.shape != p.shape or value.device != p.device or not alike:
        raise Unsteppable(
            f"`{key}` for parameter {position} is {_described(value)}, but that is {_described(p)}"
        )
    if (
        value.layout is not torch.strided
        or has_memory(value)
        and not fits_its_storage(value)
    ):
        raise Unsteppable(f"`{key}` for parameter {position} must be a dense tensor")


def _described(x: Tensor) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"


def _input_number(key: str, value: Any, request: GroupRequest) -> Any:
    is_tensor = isinstance(value, Tensor)
    if not (value.numel() == 1 if is_tensor else isinstance(value, numbers.Real)):
        raise TypeError(f"`{key}` must be one number, not {value!r}")
    if is_tensor and (request.group.get("capturable") or torch.is_grad_enabled()):
        return moved(value, request.params[0].device)
    return float(value.detach() if is_tensor else value)


def _usable(batch: Batch) -> dict[str, Callable[..., bool]]:
    """By key, a quick test that tensors are like earlier ones that needed no copy."""
    return {}


def _input_operand(job: Job, index: int, key: str, given: list[Any]) -> Operand:
    """Tensors that kernels can walk beside the parameters, and that no store reaches."""
    batch, own = job.batch, job.operand(PARAM)
    tensors = originals = [given[position] for position in batch.positions]
    written, known = (
        batch.fingerprint.written if batch.fingerprint else set()
    ), batch.memo(_usable)
    if key in known and known[key](*tensors):
        addresses = set(map(Tensor.data_ptr, tensors))
        if (
            0 not in addresses
            and written.isdisjoint(addresses)
            and not any(map(Tensor.storage_offset, tensors))
        ):
            return Operand(index, Storage(tensors[0].dtype), tensors, is_input=True)
    for position, value, p in zip(batch.positions, tensors, job.params, strict=True):
        _check_input(key, position, value, p)
    if batch.placement.sharded:
        placements = map(job.rule.placement, job.params)
        tensors = [
            at.local(at.place(x)) for at, x in zip(placements, tensors, strict=True)
        ]
    if batch.traits.dtype.is_complex:
        tensors = [real_view(x.resolve_conj()) for x in tensors]
    narrow = all(x.dtype is own.storage.dtype for x in tensors)
    dtype = own.storage.dtype if narrow else batch.dtype
    row_major = needs_row_major(job.rule, batch.traits.storages)

    def usable(x: Tensor, p: Tensor) -> Tensor:
        fits = x.dtype is dtype and conforms(x, p, row_major)
        if fits and not (written and (not has_memory(x) or x.data_ptr() in written)):
            return x
        return torch.empty_like(p, dtype=dtype).copy_(x)

    data = list(map(usable, tensors, own.data))
    if written and all(map(is_, data, originals)):
        known[key] = same_metadata(data)
    return Operand(index, Storage(dtype), data, is_input=True)


def step_with_inputs(
    optimizer: Any, closure: Callable[[], Any] | None, inputs: Mapping[str, Any]
) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    take_step(optimizer, rule_of(optimizer).inputs.with_loss(inputs, loss))
    return loss
