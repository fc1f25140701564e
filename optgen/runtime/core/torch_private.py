"""The private names of torch that the core and its extras use, but for `_foreach_*`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


set_grad_enabled = torch._C._set_grad_enabled
"""`torch.set_grad_enabled`, without the cost of its context manager."""
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
"""A context that turns autocast off for every kind of device at once."""
count_versions: Callable[[Sequence[Tensor]], None] = torch._C._increment_version
"""`torch.autograd.graph.increment_version`, without the cost of a Python call."""
is_zero_tensor = Tensor._is_zerotensor
"""Whether it is autograd's stand-in for zeros, which has a size and no memory."""
fake_mode = functools.partial(
    torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE
)
"""The `FakeTensorMode` that is on, if any. No new tensor has memory under it."""
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which a lazy parameter takes the methods that it would refuse."""


def outside_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, at no cost where Dynamo is not running."""
    disabled = torch._disable_dynamo(function)
    callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        running = torch.compiler.is_compiling() or callback() is not None
        return (disabled if running else function)(*arguments)

    return call  # type: ignore[return-value]


def hooked_when_needed(func: Any) -> Any:
    """A step in torch's wrapper for hooks and profilers, which is passed by while there
    are none. On a small model it would take a third of the step's time."""
    hooked = torch.optim.Optimizer.profile_hook_step(func)
    profiling = torch._C._autograd._profiler_enabled

    @functools.wraps(func)
    def call(optimizer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        watched = (
            torch.compiler.is_compiling()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiling()
        )
        return (hooked if watched else func)(optimizer, *arguments, **keywords)

    return call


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


def is_wrapped(tensor: Tensor) -> bool:
    """Whether it stands for another, as under `torch.func`, though its type is plain."""
    by_functorch = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return by_functorch or torch._is_functional_tensor(tensor)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it at the end of the outermost `backward()` that is running, after the
    callbacks of wrappers such as DDP. If that one fails, it is dropped."""
    _enqueue(callback, [])


def _enqueue(callback: Callable[[], None], hooks: list[Any], *_: Any) -> None:
    while hooks:
        hooks.pop().remove()
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(lambda: _at_end_of_backward(callback)))


def _at_end_of_backward(callback: Callable[[], None]) -> None:
    # Inside a reentrant checkpoint, only a later node can reach the outer pass.
    outer = torch._C._current_autograd_node()
    later = [node for node, _ in outer.next_functions if node] if outer else []
    hooks: list[Any] = []
    again = functools.partial(_enqueue, callback, hooks)
    hooks += [node.register_prehook(again) for node in later]
    if not later:
        callback()


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def is_flattened(p: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has put a flat shard in this parameter's place."""
    return any(
        hasattr(p, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id")
    )


def note_step_for_schedulers(optimizer: Any) -> None:
    """Keeps a scheduler from warning that `step()` was never called."""
    optimizer._opt_called = True
