"""A function under `torch.compile`."""

import itertools
import types
import warnings
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..core.job import Unbuildable
from .torch_private import inductor_compile_bare

_serials = itertools.count()


def compiled_function(
    function: Any, name: str, backend: Callable[..., Any]
) -> Callable[..., Any]:
    # Dynamo counts recompilations, and remembers sizes, by code object and by name.
    code = function.__code__.replace(co_name=f"{name}_{next(_serials)}")
    own = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(own, fullgraph=True, backend=backend)


def warn_uncompiled(error: Exception) -> None:
    """For a build that fails in mid-step, where to raise would leave half a step."""
    warnings.warn(
        f"a fused kernel runs uncompiled, as torch.compile failed: {error}",
        stacklevel=2,
    )


class DirectGraph:
    """A function of one list of tensors and lengths, called past Dynamo, whose guards
    cost as much as a tensor of 100,000 elements. The caller answers for the dtypes, and
    for each tensor's being flat and as long as the length that it was traced with."""

    def __init__(self, function: Callable[[Sequence[Any]], None], name: str) -> None:
        self._traced = compiled_function(function, name, self._compile)
        self._examples: Sequence[Any] = ()
        self._graphs: list[tuple[Callable[..., Any], Any]] = []
        self.graph: Callable[[Sequence[Any]], object] | None = None
        """None until it is traced, and where the user forces another back end."""

    def trace(self, *examples: Sequence[Any]) -> None:
        """Each example has other lengths, all different. That one graph passes its guards
        on all of them shows that it assumes nothing of the lengths."""
        self._graphs = []
        for example in examples:
            self._examples = example
            self._traced(example)
        self._examples = ()
        if len(self._graphs) > 1:
            raise Unbuildable("torch.compile did not keep the tensors' lengths dynamic")
        if self._graphs:
            compiled, pick = self._graphs[0]
            self.graph = lambda arguments: compiled(list(pick(arguments)))

    def _compile(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        """Also notes, for each input of the graph, which argument it is."""
        nodes = graph.graph.find_nodes(op="placeholder")
        pairs = [
            (x, n.meta["example_value"]) for x, n in zip(inputs, nodes, strict=True)
        ]
        lengths = {
            str(fake.numel()): len(x) for x, fake in pairs if isinstance(x, Tensor)
        }
        places = {
            x if type(x) is int else id(x): place
            for place, x in enumerate(self._examples)
        }
        keys = (
            id(x) if isinstance(x, Tensor) else lengths[str(fake)] for x, fake in pairs
        )
        pick = itemgetter(*map(places.__getitem__, keys))
        compiled = inductor_compile_bare(graph, inputs)
        self._graphs.append((compiled, pick))
        return lambda *inputs: compiled(list(inputs))
