"""The private names of Dynamo and Inductor that fused uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def mark_length_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def compiler_stance() -> str:
    """What `torch.compiler.set_stance` has set."""
    return torch._dynamo.eval_frame._stance.stance


def inductor_cpp_obstacle() -> str | None:
    """Why Inductor cannot build CPU kernels here, if it cannot."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        return f"torch.compile finds no C++ compiler ({error})"
    return None


def compile_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises, before it has run, if it cannot be built."""
    from torch._inductor.exc import InductorError

    return torch._dynamo.exc.BackendCompilerFailed, InductorError, OSError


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


def _inductor_options(**more: Any) -> dict[str, Any]:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class KeepOldValues(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            _copy_overwritten_sources(graph)

        def uuid(self) -> str:
            """Part of the key of Inductor's cache, so it must change with the pass."""
            return "optgen-keep-old-values-1"

    # Without dynamic threads, a small first tensor would fix the kernel at one thread.
    own = {"cpp.dynamic_threads": True, "post_grad_custom_post_pass": KeepOldValues()}
    return own | more


def inductor_compile(graph: Any, examples: list[Any]) -> Callable[..., Any]:
    """What `torch.compile` does with a graph by default, but that stores get old values."""
    options = _inductor_options()
    compiled: Callable[..., Any] = torch._inductor.compile(graph, examples, options)
    return compiled


def inductor_compile_bare(
    graph: Any, examples: list[Any]
) -> Callable[[list[Any]], Any]:
    """The same for a graph that only stores, as a function of a list of its inputs. It
    checks no size and leaves out autograd's wrappers, which take most of a call's time.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    bare = []

    def inner(module: Any, inputs: Any, **keywords: Any) -> Any:
        # With other inputs, or with outputs, the wrappers have work of their own to do.
        alike = len(inputs) == len(examples) and not module.graph.output_node().args[0]
        result: Any = compile_fx_inner(module, inputs, **keywords)
        bare.append(alike and result.current_callable)
        return result

    options = _inductor_options(size_asserts=False)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        wrapped: Any = compile_fx(graph, examples, inner, options)
    return bare[0] if len(bare) == 1 and bare[0] else lambda inputs: wrapped(*inputs)
