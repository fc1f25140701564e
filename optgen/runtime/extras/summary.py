"""For each group: its algorithm, its routes, its bytes, and how its tensors are stored."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..core.optimizer import CoreOptimizer, Route, rule_of
from ..core.options import with_numbers
from ..core.states import ParamStates
from ..core.terms import Group

_NAMES_SHOWN = 3


class GroupSummary(NamedTuple):
    """The lists hold the parameters' names, or their indices in the group."""

    algorithm: str
    routes: dict[str, list[str]]
    weight_bytes: int
    state_bytes: int
    """Of the states that this rank holds now. Most appear at the first step."""
    storages: dict[str, dict[str, list[str]]]
    """For "weights" and for each state's key: the parameters, by how it is stored."""
    parameters: list[str]
    settings: dict[str, Any]
    """The hyperparameters in which the group differs from the constructor's."""


class Summary:
    def __init__(self, groups: Sequence[GroupSummary]) -> None:
        self.groups = list(groups)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for number, group in enumerate(self.groups):
            yield (
                f"group {number}: {group.algorithm}, {group.weight_bytes:,} bytes of "
                f"weights and {group.state_bytes:,} of states"
            )
            if group.settings:
                yield f"  with {', '.join(f'{k}={x!r}' for k, x in group.settings.items())}"
            if (
                len(group.parameters) > _NAMES_SHOWN
                and not group.parameters[0].isdigit()
            ):
                yield from _families(group.parameters)
            for title, kinds in (("route", group.routes), *group.storages.items()):
                for kind, names in kinds.items():
                    yield f"  {title}: {kind} for {some_names(names)}"


def some_names(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _families(names: Sequence[str]) -> Iterator[str]:
    """One line for the names that differ only in their layers' numbers."""
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name)
    for family, members in families.items():
        if len(members) > _NAMES_SHOWN:
            yield f"  holds {family} ({len(members)})"
        else:
            yield f"  holds {', '.join(members)}"


class SummarizedOptimizer(CoreOptimizer):
    def summary(self) -> Summary:
        """For each group: its routes, its bytes, and which tensors took each setting."""
        routes = CoreOptimizer.routes(self)
        return Summary([self.__summary(group, routes) for group in self.param_groups])

    def __summary(self, group: Group, routes: dict[Tensor, Route]) -> GroupSummary:
        rule, params = rule_of(self), group["params"]
        names = list(group.get("param_names") or map(str, range(len(params))))
        ways: dict[str, list[str]] = {}
        storages: dict[str, dict[str, list[str]]] = {}
        numbers, weight_bytes, state_bytes = with_numbers(rule, group), 0, 0
        for name, p in zip(names, params, strict=True):
            way, reason = routes.get(p, Route("not stepped yet"))
            ways.setdefault(f"{way} ({reason})" if reason else way, []).append(name)
            if is_lazy(p):
                continue
            states, entry = ParamStates(rule, p, numbers), self.state.get(p, {})
            stored = {"weights": states.storage}
            for info in states.existing:
                exists = entry.get(info.key) is not None
                exists = exists and not states.is_elsewhere(info.key, entry)
                found = states.checked(info, entry)[1] if exists else None
                stored[info.key] = found or rule.formats.for_state(info, p, group)
            for key, storage in stored.items():
                kind = str(storage.dtype).removeprefix("torch.")
                if key == "weights" and storage.rounding != "nearest":
                    kind = f"{kind}, {storage.rounding}"
                storages.setdefault(key, {}).setdefault(kind, []).append(name)
            local = states.placement.local
            weight_bytes += local(p).nbytes
            tensors = (x for x in entry.values() if isinstance(x, Tensor))
            state_bytes += sum(local(x).nbytes for x in tensors if not x.is_sparse)
        settings = {
            key: group[key]
            for key in rule.defaults
            if key in group and repr(group[key]) != repr(self.defaults.get(key))
        }
        return GroupSummary(
            rule.name, ways, weight_bytes, state_bytes, storages, names, settings
        )
