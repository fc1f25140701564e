"""What each parameter is to its model: a hidden matrix, an embedding, a bias..."""

import re
from collections.abc import Iterable

from torch import Tensor, nn

from .names import Names

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)
"""Those whose kernels have as many dimensions as a stack of matrices."""
_LOOKED_UP = re.compile(r"emb|token|(^|_)pos(_|$|ition)", re.IGNORECASE)
"""A bare `nn.Parameter` with such a name is a table, such as `pos_embed`."""


def vectors(model: nn.Module, names: Names) -> set[Tensor]:
    """With the biases and gains that have more dimensions, as those of experts do."""
    gains = _parameters(x for x in model.modules() if isinstance(x, _NORMS))
    return {
        p
        for p, (name, *_) in names.items()
        if p.ndim < 2 or p in gains or "bias" in _own_name(name).split("_")
    }


def hidden_matrices(model: nn.Module, names: Names) -> set[Tensor]:
    """With the kernels of convolutions, and stacks of experts."""
    embeddings = (x for x in model.modules() if isinstance(_base(x), _EMBEDDINGS))
    others = vectors(model, names) | _parameters([*embeddings, *_heads(model)])
    return {
        p
        for p, (name, *_) in names.items()
        if p not in others
        and sum(size > 1 for size in p.shape) >= 2
        and not _LOOKED_UP.search(_own_name(name))
    }


def stacks(model: nn.Module, params: Iterable[Tensor]) -> set[Tensor]:
    """Those of three dimensions that belong to no convolution."""
    kernels = _parameters(x for x in model.modules() if isinstance(x, _CONVOLUTIONS))
    return {p for p in params if p.ndim == 3 and p not in kernels}


def sparse_embeddings(model: nn.Module) -> set[Tensor]:
    return _parameters(
        x for x in model.modules() if isinstance(x, _EMBEDDINGS) and x.sparse
    )


def _heads(model: nn.Module) -> list[nn.Module]:
    modules = list(model.modules())
    getters = (getattr(x, "get_output_embeddings", None) for x in modules)
    answers = [getter() for getter in getters if getter]
    if declared := [x for x in answers if isinstance(x, nn.Module)]:
        return declared
    candidates = [x for x in modules if isinstance(_base(x), nn.Linear)]
    if not candidates:
        return []
    # An adapter's own layers come after the wrapper that holds them.
    head = next(x for x in candidates if candidates[-1] in x.modules())
    # A model that denies having a head may still have a classifier, but not in a block.
    blocks = (x for x in modules if isinstance(x, nn.ModuleList))
    return [] if answers and any(head in x.modules() for x in blocks) else [head]


def _base(module: nn.Module) -> nn.Module:
    """The layer that an adapter of PEFT's wraps."""
    return getattr(module, "base_layer", module)


def _own_name(name: str) -> str:
    return name.rpartition(".")[2]


def _parameters(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {p for module in modules for p in module.parameters()}
