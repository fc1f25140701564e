"""Every private name of torch that is used here, but for the `_foreach` functions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def outside_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, but it imports Dynamo only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def same_metadata(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that tensors have the types, devices, dtypes, sizes and strides of
    these. It keeps no reference to them."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def local_shard(tensor: Any) -> Tensor:
    """`to_local()` without its cost."""
    local: Tensor = tensor._local_tensor
    return local


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_flattened(p: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has put a flat shard in this parameter's place."""
    return any(
        hasattr(p, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id")
    )


def mark_length_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def inductor_cpp_obstacle() -> str | None:
    """Why Inductor cannot build CPU kernels here, if it cannot."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        return f"torch.compile finds no C++ compiler ({error})"
    return None


def note_step_for_schedulers(optimizer: Any) -> None:
    """Keeps a scheduler from warning that `step()` was never called."""
    optimizer._opt_called = True


def _viewed_node(node: Any) -> Any:
    """The node of a graph whose memory `node` shows."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _copy_overwritten_sources(graph: Any) -> None:
    """Inductor drops clones and other identities, also where a store's source is then
    an input that an earlier store has overwritten. This puts such a clone back."""
    stores = [
        node for node in graph.nodes if node.target is torch.ops.aten.copy_.default
    ]
    overwritten = set()
    for store in stores:
        target, source = store.args[:2]
        if _viewed_node(source) in overwritten:
            with graph.inserting_before(stores[0]):
                clone = graph.call_function(torch.ops.aten.clone.default, (source,))
            store.update_arg(1, clone)
        overwritten.add(_viewed_node(target))


def inductor_compile(
    graph: Any, examples: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """What `torch.compile` does with a graph by default, but that stores get old values."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class KeepOldValues(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            _copy_overwritten_sources(graph)

        def uuid(self) -> str:
            """Part of the key of Inductor's cache, so it must change with the pass."""
            return "optgen-keep-old-values-1"

    options = options | {"post_grad_custom_post_pass": KeepOldValues()}
    compiled: Callable[..., Any] = torch._inductor.compile(graph, examples, options)
    return compiled
