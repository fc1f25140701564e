"""One optimizer that runs a different algorithm for each parameter group.

Pickles name this module, so it keeps its place.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .core.terms import Group

_OWNER = "algorithm"


class Combined(torch.optim.Optimizer):
    """Optimizers of different parameters, as one object for trainers and schedulers.

        Combined(Muon(matrices, lr=0.02), AdamW(the_rest, lr=3e-4))

    It takes over their groups and states, so step and save only the whole. Each group
    names its optimizer under "algorithm", which a group that is added later must do too.

    Attributes:
        optimizers: By name: the keyword under which each was given, or else its class's.
    """

    def __init__(
        self, *optimizers: torch.optim.Optimizer, **named: torch.optim.Optimizer
    ) -> None:
        self.optimizers = _by_name(optimizers, named)
        members = self.optimizers.values()
        super().__init__(
            [group for member in members for group in member.param_groups],
            _common_defaults([member.defaults for member in members]),
        )
        for name, member in self.optimizers.items():
            self.state.update(member.state)
            for group in member.param_groups:
                group[_OWNER] = name
        self._bind()

    def _bind(self) -> None:
        """Hands out the groups and states as they are now: wrappers replace both."""
        groups: dict[str, list[Group]] = {name: [] for name in self.optimizers}
        for group in self.param_groups:
            groups[self._owner(group)].append(group)
        for name, member in self.optimizers.items():
            member.param_groups, member.state = groups[name], self.state

    def _owner(self, group: Group) -> str:
        name = group.get(_OWNER)
        if not isinstance(name, str) or name not in self.optimizers:
            raise ValueError(
                f"a group's {_OWNER!r} must be one of {list(self.optimizers)}, not {name!r}"
            )
        return name

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group to the optimizer that its "algorithm" names."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        groups = (g for each in self.optimizers.values() for g in each.param_groups)
        member = None
        if not any(group is param_group for group in groups):
            self._bind()
            member = self.optimizers[self._owner(param_group)]
            member.add_param_group(param_group)
        taken = {p for group in self.param_groups for p in group["params"]}
        if not taken.isdisjoint(param_group["params"]):
            if member:
                member.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps each optimizer in turn, after `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._bind()
        for member in self.optimizers.values():
            if "betas" in member.defaults and "momentum" not in member.defaults:
                for group in member.param_groups:
                    if "momentum" in group:  # A scheduler's; see `_common_defaults`.
                        group["betas"] = (group["momentum"], *group["betas"][1:])
            member.step()
        return loss

    def train(self) -> None:
        """Calls `train()` of the optimizers that have it."""
        self._call("train")

    def eval(self) -> None:
        """Calls `eval()` of the optimizers that have it."""
        self._call("eval")

    def _call(self, method: str) -> None:
        self._bind()
        for member in self.optimizers.values():
            if hasattr(member, method):
                getattr(member, method)()

    def state_dict(self) -> dict[str, Any]:
        """In the form of any optimizer's, with the states as each optimizer saves them."""

        def collect(_: Any, saved: dict[str, Any]) -> None:
            for name, member in self.optimizers.items():
                member.state = _states_of(member, self.state)
                part = member.state_dict()
                groups = [g for g in saved["param_groups"] if g[_OWNER] == name]
                keys = dict(
                    zip(_keys(part["param_groups"]), _keys(groups), strict=True)
                )
                for key, entry in part["state"].items():
                    saved["state"][keys.get(key, key)] = entry

        self._bind()
        try:
            with self.register_state_dict_post_hook(collect, prepend=True):
                return super().state_dict()
        finally:
            self._bind()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has each optimizer load its part. If one refuses, nothing changes."""
        states: dict[Any, Any] = {}

        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            return self._read_parts(saved, states)

        self._bind()
        try:
            with (
                self.register_load_state_dict_pre_hook(read),
                self.register_load_state_dict_post_hook(
                    lambda _: self.state.update(states), prepend=True
                ),
            ):
                super().load_state_dict(state_dict)
        finally:
            self._bind()

    def _read_parts(
        self, saved: dict[str, Any], states: dict[Any, Any]
    ) -> dict[str, Any]:
        """Fills `states`, and returns what is left for torch to load."""
        owners = [group[_OWNER] for group in self.param_groups]
        found = [group.get(_OWNER) for group in saved["param_groups"]]
        if found != owners:
            raise ValueError(
                f"the saved groups' algorithms are {found}, but this optimizer's are {owners}"
            )
        rest, groups = dict(saved["state"]), list(saved["param_groups"])
        for name, member in self.optimizers.items():
            places = [i for i, owner in enumerate(owners) if owner == name]
            own = [groups[i] for i in places]
            entries = {key: rest.pop(key) for key in _keys(own) if key in rest}
            member.load_state_dict({"state": entries, "param_groups": own})
            states.update(member.state)
            for i, group in zip(places, member.param_groups, strict=True):
                groups[i] = group | {"params": groups[i]["params"]}
        return {**saved, "state": rest, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        self._bind()
        return {**super().__getstate__(), "optimizers": self.optimizers}


def _by_name(
    unnamed: tuple[torch.optim.Optimizer, ...], named: dict[str, torch.optim.Optimizer]
) -> dict[str, torch.optim.Optimizer]:
    found = {}
    for name, member in [*((type(x).__name__, x) for x in unnamed), *named.items()]:
        if not isinstance(member, torch.optim.Optimizer):
            raise TypeError(
                f"Combined takes optimizers, one to an argument, not a {type(member).__name__}"
            )
        if isinstance(member, Combined):
            raise TypeError("a Combined cannot hold another; pass the optimizers in it")
        if name in found:
            raise ValueError(
                f"two optimizers are called {name!r}; name them, as in Combined(body=..., head=...)"
            )
        found[name] = member
    if not found:
        raise ValueError("Combined needs at least one optimizer")
    return found


def _common_defaults(each: list[Group]) -> Group:
    """The first optimizer's values for the keys that all of them have.

    A scheduler that cycles momentum sets "betas" in every group if that is here, and else
    "momentum". So a mixture offers "momentum", which `step` carries over to the betas.
    """
    common = {k: v for k, v in each[0].items() if all(k in other for other in each)}
    for defaults in each if "betas" not in common else ():
        if "momentum" in defaults:
            common.setdefault("momentum", defaults["momentum"])
        elif "betas" in defaults:
            common.setdefault("momentum", defaults["betas"][0])
    return common


def _keys(groups: list[Group]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


def _states_of(member: torch.optim.Optimizer, state: Any) -> Any:
    return defaultdict(
        dict, {p: state[p] for p in _keys(member.param_groups) if p in state}
    )
