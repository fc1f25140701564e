"""Parameter groups by name."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..core.terms import Group
from .names import Names, Pattern, Patterns, picked, trainable
from .roles import vectors

Overrides = Mapping[Pattern, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]


def param_groups(
    model: nn.Module,
    weight_decay: float | None = None,
    no_decay: Patterns = (),
    *,
    decay_vectors: bool = False,
    overrides: Overrides | None = None,
) -> list[Group]:
    """The model's trainable parameters, each once, in groups for any optimizer.

    A pattern is a part of a name ("embed"), has wildcards ("*.router.*"), or is a
    compiled regular expression.

    Args:
        weight_decay: for the parameters that decay; None leaves it to the optimizer
        no_decay: patterns of the parameters that do not, besides the vectors
        decay_vectors: let biases and gains decay too
        overrides: further group keys, by pattern; a later pattern's win
    """
    names = trainable(model)
    spared = undecayed(model, names, no_decay, decay_vectors)
    usual = {} if weight_decay is None else {"weight_decay": weight_decay}
    own = overridden(model, names, overrides)
    return grouped(
        names,
        {p: ({"weight_decay": 0.0} if p in spared else usual) | own[p] for p in names},
    )


def undecayed(
    model: nn.Module, names: Names, no_decay: Patterns, decay_vectors: bool
) -> set[Tensor]:
    spared = picked(model, no_decay, "no_decay")
    return spared if decay_vectors else spared | vectors(model, names)


def overridden(
    model: nn.Module, names: Names, overrides: Overrides | None
) -> dict[Tensor, Group]:
    keys: dict[Tensor, Group] = {p: {} for p in names}
    for pattern, settings in (overrides or {}).items():
        if not isinstance(settings, Mapping):
            raise TypeError(
                f"overrides[{pattern!r}] must be a dict of group keys, not {settings!r}"
            )
        for p in keys.keys() & picked(model, pattern, "overrides"):
            keys[p].update(settings)
    return keys


def grouped(names: Names, keys: Mapping[Tensor, Group]) -> list[Group]:
    """One group for each set of keys, in the order of their first parameters."""
    groups: dict[str, Group] = {}
    for p, settings in keys.items():
        # A tensor that a scheduler changes in place must not be taken for its equal.
        kind = [
            (k, id(x) if isinstance(x, Tensor) else x)
            for k, x in sorted(settings.items())
        ]
        group = groups.setdefault(
            repr(kind), {"params": [], "param_names": [], **settings}
        )
        group["params"].append(p)
        group["param_names"].append(names[p][0])
    return list(groups.values())
