"""One optimizer for a whole model: a method for what suits it, a fallback for the rest."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..combined import Combined
from ..core.keywords import KEYWORDS
from ..core.rule import Sparse
from ..core.terms import Group
from .groups import Overrides, grouped, overridden, undecayed
from .names import Names, Patterns, picked, trainable
from .recipe import Method, Recipe
from .roles import hidden_matrices, sparse_embeddings, stacks

_OWN_FALLBACK = "use_muon"
"""A class with this group key steps the other parameters itself where it is False."""
_SHARED = ("lr", "weight_decay", *KEYWORDS)
"""These mean the same to every class. `eps` and `betas` do not."""


class Creator:
    """Gives `create` the classes of one package, by name."""

    def __init__(self, by_name: Callable[[str], Any]) -> None:
        self._by_name = by_name

    def create(
        self,
        model: nn.Module,
        name: Method = "AdamW",
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        *,
        exclude: Patterns = (),
        include: Patterns = (),
        fallback: Method | Literal[False] | None = None,
        fallback_options: Mapping[str, Any] | None = None,
        no_decay: Patterns = (),
        decay_vectors: bool = False,
        overrides: Overrides | None = None,
        **options: Any,
    ) -> Any:
        """One optimizer for all of the model's trainable parameters.

        A matrix method gets the hidden matrices and convolutions, and the fallback gets
        the embeddings, the output head and the vectors. Any other method gets them all.

        Args:
            name: a class, its name in any letter case, or a spec
            lr: for both; None leaves each its own default
            weight_decay: the same, but for the vectors and `no_decay`
            exclude: patterns of further parameters for the fallback
            include: patterns of further parameters for the method
            fallback: given as `name` is. None is AdamW, and False gives the method all
            fallback_options: the fallback's own arguments, such as its `lr`
            no_decay, decay_vectors, overrides: as in `param_groups`
            options: the method's arguments. The common keywords go to both
        """
        names = trainable(model)
        method, other = Recipe.of(name, self._by_name), Recipe.of(
            fallback or "AdamW", self._by_name
        )
        if lr is not None:
            options["lr"] = lr
        if weight_decay or weight_decay is not None and method.takes("weight_decay"):
            options["weight_decay"] = weight_decay
        method.arguments |= options
        other.arguments |= fallback_options or {}
        steps_all = (
            method.takes(_OWN_FALLBACK) and fallback is None and not fallback_options
        )
        if not steps_all:
            _share_arguments(method, other)

        suited = None if fallback is False else _suited(model, names, method)
        chosen = set(names) if suited is None else set(suited)
        chosen -= picked(model, exclude, "exclude")
        chosen |= picked(model, include, "include") & names.keys()
        keys = _stacking_keys(model, names, method)
        if suited is not None and method.leaves_open(_OWN_FALLBACK):
            # By shape alone, the class would leave a thin matrix, as LoRA's, to its AdamW.
            keys = {p: keys[p] | {_OWN_FALLBACK: True} for p in names}
        own = overridden(model, names, overrides)
        if suited is not None:
            chosen -= _refused(method, {p: keys[p] | own[p] for p in chosen})
        if steps_all:
            rest = _own_fallback_keys(method)
            keys = {p: keys[p] if p in chosen else rest for p in names}
            chosen = set(names)
        elif fallback is False and len(chosen) < len(names):
            raise ValueError("`exclude` needs a fallback, but `fallback` is False")

        spared = undecayed(model, names, no_decay, decay_vectors)
        shares: list[dict[Tensor, Group]] = [{}, {}]
        for p in names:
            recipe, rival = (method, other) if p in chosen else (other, method)
            settings = keys[p] if p in chosen else {}
            if p in spared and recipe.takes("weight_decay"):
                settings = settings | {"weight_decay": 0.0}
            # An override may be meant for the other class alone.
            mine = {
                k: x for k, x in own[p].items() if recipe.takes(k) or not rival.takes(k)
            }
            shares[p not in chosen][p] = settings | mine
        return _joined(method, other, *(grouped(names, share) for share in shares))


def _joined(
    method: Recipe, fallback: Recipe, chosen: list[Group], rest: list[Group]
) -> torch.optim.Optimizer:
    if not rest:
        return method(chosen)
    if not chosen:
        method([{"params": [torch.empty(2, 2)]}])  # Its arguments may still be wrong.
        warnings.warn(
            f"no parameter of this model is for {method.name}, so {fallback.name} steps "
            "them all; `include=` names some for it",
            stacklevel=3,
        )
        return fallback(rest)
    second = "fallback" if fallback.name == method.name else fallback.name
    return Combined(**{method.name: method(chosen), second: fallback(rest)})


def _own_fallback_keys(method: Recipe) -> Group:
    """`weight_decay` is for all parameters, also where the class's AdamW has its own."""
    keys: Group = {_OWN_FALLBACK: False}
    aliases = method.rule and method.rule.group_aliases
    decay = aliases[1].get("weight_decay") if aliases else None
    if isinstance(decay, str) and method.leaves_open(decay):
        keys |= {k: x for k, x in method.arguments.items() if k == "weight_decay"}
    return keys


def _stacking_keys(
    model: nn.Module, names: Names, method: Recipe
) -> dict[Tensor, Group]:
    """Tells a class that asks whether a tensor is a kernel or a stack of experts."""
    if not method.leaves_open("batch_dims"):
        return {p: {} for p in names}
    experts = stacks(model, names)
    return {p: {"batch_dims": int(p in experts)} if p.ndim > 2 else {} for p in names}


def _share_arguments(method: Recipe, fallback: Recipe) -> None:
    shared = {
        key: value
        for key, value in method.arguments.items()
        if key in _SHARED and fallback.takes(key)
    }
    if isinstance(dtypes := shared.get("state_dtype"), Mapping):
        shared["state_dtype"] = theirs = fallback.own_states(dtypes)
        # A key that neither has stays, for the method to refuse.
        method.arguments["state_dtype"] = method.own_states(dtypes) | {
            key: value for key, value in dtypes.items() if key not in theirs
        }
    fallback.arguments = shared | fallback.arguments


def _suited(model: nn.Module, names: Names, method: Recipe) -> set[Tensor] | None:
    """The parameters that the method is meant for; None if it is meant for all."""
    if rule := method.rule:
        if rule.sparse == Sparse.ONLY:
            return sparse_embeddings(model) & names.keys()
        if rule.multiplies_matrices:
            return hidden_matrices(model, names)
    if method.refusal(torch.empty(2), {}) and not method.refusal(torch.empty(2, 2), {}):
        return hidden_matrices(model, names)
    return None


def _refused(method: Recipe, keys: Mapping[Tensor, Group]) -> set[Tensor]:
    """Those for whose shape or dtype the method is not written."""
    reasons: dict[str, Exception | None] = {}
    refused = set()
    for p, settings in keys.items():
        if (kind := repr((p.shape, p.dtype, settings))) not in reasons:
            reasons[kind] = method.refusal(p, settings)
        # A refusal of a real matrix is about the arguments, and must reach the user.
        if reasons[kind] and (p.ndim != 2 or p.is_complex()):
            refused.add(p)
    return refused
