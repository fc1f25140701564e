"""The private names of torch that the core and its extras use, but for `_foreach_*`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


set_grad_enabled = torch._C._set_grad_enabled
"""`torch.set_grad_enabled`, without the cost of its context manager."""


def outside_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, at no cost where Dynamo is not running."""
    disabled = torch._disable_dynamo(function)
    callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        running = torch.compiler.is_compiling() or callback() is not None
        return (disabled if running else function)(*arguments)

    return call  # type: ignore[return-value]


def same_metadata(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that tensors have the types, devices, dtypes, sizes and strides of
    these. It keeps no reference to them."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_flattened(p: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has put a flat shard in this parameter's place."""
    return any(
        hasattr(p, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id")
    )


def note_step_for_schedulers(optimizer: Any) -> None:
    """Keeps a scheduler from warning that `step()` was never called."""
    optimizer._opt_called = True
