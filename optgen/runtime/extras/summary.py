"""For each group: its algorithm, its routes, its bytes, and how its tensors are stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
            for title, kinds in (("route", group.routes), *group.storages.items()):
                for kind, names in kinds.items():
                    more = len(names) - _NAMES_SHOWN
                    rest = f" and {more} more" if more > 0 else ""
                    yield f"  {title}: {kind} for {', '.join(names[:_NAMES_SHOWN])}{rest}"


class SummarizedOptimizer(CoreOptimizer):
    def summary(self) -> Summary:
        """For each group: its routes, its bytes, and which tensors took each setting."""
        routes = CoreOptimizer.routes(self)
        return Summary([self.__summary(group, routes) for group in self.param_groups])

    def __summary(self, group: Group, routes: dict[Tensor, Route]) -> GroupSummary:
        rule, params = rule_of(self), group["params"]
        names = group.get("param_names") or map(str, range(len(params)))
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
        return GroupSummary(rule.name, ways, weight_bytes, state_bytes, storages)
