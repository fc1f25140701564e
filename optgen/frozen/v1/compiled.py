"""A kernel under `torch.compile`, with a short way in for the repeated calls of a step."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .torch_private import inductor_compile

_serials = itertools.count()


def _leaves(arguments: tuple[Any, ...]) -> list[Any]:
    return [
        x
        for argument in arguments
        for x in (argument if type(argument) is list else (argument,))
    ]


class CompiledKernel:
    """Calls go through Dynamo, whose guards and wrappers cost as much as a tensor of
    100,000 elements. `again` calls the graph itself."""

    def __init__(self, kernel: Any, name: str) -> None:
        # Dynamo counts recompilations, and remembers sizes, by code object and by name.
        code = kernel.__code__.replace(co_name=f"{name}_{next(_serials)}")
        own = types.FunctionType(code, kernel.__globals__, closure=kernel.__closure__)
        self._guarded = torch.compile(own, fullgraph=True, backend=self._compile)
        self._arguments: tuple[Any, ...] = ()
        self._graphs: list[tuple[Callable[..., Any], list[tuple[int, bool]] | None]] = (
            []
        )
        self._ran_graph = False

    def _compile(self, graph: Any, examples: list[Any]) -> Callable[..., Any]:
        # Without dynamic threads, a small first tensor would fix the kernel at one thread.
        compiled = inductor_compile(graph, examples, {"cpp.dynamic_threads": True})
        self._graphs.append((compiled, self._sources(graph, examples)))

        def run(*inputs: Any) -> Any:
            self._ran_graph = True
            return compiled(*inputs)

        return run

    def _sources(
        self, graph: Any, examples: list[Any]
    ) -> list[tuple[int, bool]] | None:
        """For each input of the graph: which argument it is, or is the length of."""
        places = {id(x): place for place, x in enumerate(_leaves(self._arguments))}
        traced = [
            node.meta.get("example_value")
            for node in graph.graph.find_nodes(op="placeholder")
        ]
        pairs = list(zip(examples, traced, strict=True))
        lengths = {
            str(fake.shape[0]): x
            for x, fake in pairs
            if isinstance(fake, Tensor) and fake.ndim
        }
        owners = [
            x if isinstance(x, Tensor) else lengths.get(str(fake)) for x, fake in pairs
        ]
        if any(owner is None or id(owner) not in places for owner in owners):
            return None
        return [
            (places[id(owner)], owner is not x)
            for owner, x in zip(owners, examples, strict=True)
        ]

    def __call__(self, *arguments: Any) -> list[Tensor]:
        self._arguments, self._ran_graph = arguments, False
        try:
            results: list[Tensor] = self._guarded(*arguments)
        finally:
            self._arguments = ()
        return results

    @property
    def repeatable(self) -> bool:
        """Whether the last call passed the guards of the one graph that there is."""
        return (
            self._ran_graph
            and len(self._graphs) == 1
            and self._graphs[0][1] is not None
        )

    def again(self, *arguments: Any) -> None:
        """For an elementwise CPU kernel with no results, on tensors that differ from the
        last call's only in their length and their memory."""
        compiled, sources = self._graphs[0]
        leaves = _leaves(arguments)
        compiled(
            *[
                leaves[place].numel() if length else leaves[place]
                for place, length in sources or ()
            ]
        )
