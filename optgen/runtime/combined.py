"""One optimizer that runs a different algorithm for each parameter group.

Pickles name this module, so it keeps its place.
"""

import contextlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, overload

import torch
from torch import Tensor

from .core.checkpoints import matched_states
from .core.folding import folding_at_end
from .core.modes import StepModes
from .core.optimizer import CoreOptimizer, Overridable, Route, rehearse, rule_of
from .core.plain_data import plain
from .core.terms import Group
from .extras.backward import BackwardSteps, running_steps
from .extras.inspection import InspectedOptimizer, Inspection, model_or_none
from .extras.model_rows import named_table, rows_of
from .extras.model_table import ModelTable
from .extras.summary import SummarizedOptimizer, Summary

_OWNER = "algorithm"


class Combined(torch.optim.Optimizer):
    """Optimizers of different parameters, as one object for trainers and schedulers.

        Combined(Muon(matrices, lr=0.02), AdamW(the_rest, lr=3e-4))

    It takes over their groups and states, so step and save only the whole. Each group
    names its optimizer under "algorithm".

    Attributes:
        optimizers: By name: the keyword under which each was given, or else its class's.
    """

    __steps: BackwardSteps | None = None

    def __init__(
        self, *optimizers: torch.optim.Optimizer, **named: torch.optim.Optimizer
    ) -> None:
        self.optimizers = _by_name(optimizers, named)
        members = self.optimizers.values()
        for member in members if len(members) > 1 else ():
            _refuse_sums_over_the_model(member)
        _warn_of_equal_seeds(list(members))
        super().__init__(
            [group for member in members for group in member.param_groups],
            _common_defaults([member.defaults for member in members]),
        )
        for name, member in self.optimizers.items():
            self.state.update(member.state)
            for group in member.param_groups:
                group[_OWNER] = name
        self.__bind()

    def __bind(self) -> None:
        """Hands out the groups and states as they are now: wrappers replace both."""
        groups: dict[str, list[Group]] = {name: [] for name in self.optimizers}
        for group in self.param_groups:
            groups[self.__owner(group)].append(group)
        for name, member in self.optimizers.items():
            member.param_groups, member.state = groups[name], self.state

    def __owner(self, group: Group) -> str:
        name = group.get(_OWNER)
        if not isinstance(name, str) or name not in self.optimizers:
            raise ValueError(
                f"a group's {_OWNER!r} must be one of {list(self.optimizers)}, not {name!r}"
            )
        return name

    def __member_of(self, p: Tensor) -> Any:
        self.__bind()
        for group in self.param_groups:
            if any(p is q for q in group["params"]):
                return self.optimizers[group[_OWNER]]
        raise ValueError("this tensor is not one of the optimizer's parameters")

    def __ready_members(self) -> list[torch.optim.Optimizer]:
        """The optimizers, with their groups as a step must see them."""
        self.__bind()
        for member in self.optimizers.values():
            for group in member.param_groups:
                group.update(_cycled_betas(member, group))
        return list(self.optimizers.values())

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group to the optimizer that its "algorithm" names; with none, to that
        of the parameters with the fewest dimensions, or the last such."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        groups = (g for each in self.optimizers.values() for g in each.param_groups)
        member = None
        if not any(group is param_group for group in groups):
            self.__bind()
            name = self.__owner({_OWNER: _most_general(self.optimizers)} | param_group)
            member = self.optimizers[name]
            member.add_param_group(param_group)
        taken = {p for group in self.param_groups for p in group["params"]}
        if not taken.isdisjoint(param_group["params"]):
            if member:
                member.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        if member:
            param_group[_OWNER] = name
        self.param_groups.append(param_group)
        if self.__steps:
            self.__steps.attach()

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Steps each optimizer in turn, after `closure` if there is one. Each gets
        those of the `inputs` that it declares."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        members = self.__ready_members()
        shares = list(zip(members, self.__shares_of(inputs, loss), strict=True))
        for member, share in shares[
            1:
        ]:  # So that an error leaves no earlier one stepped.
            rehearse(member, share)
        for member, share in shares:
            member.step(**share)
        return loss

    def __shares_of(self, inputs: dict[str, Any], loss: Any) -> list[Any]:
        """For each optimizer, its inputs. Tensors come in the order of the whole."""
        declared = [
            rule_of(x).inputs if isinstance(x, CoreOptimizer) else None
            for x in self.optimizers.values()
        ]
        if unknown := inputs.keys() - {key for x in declared if x for key in x.keys}:
            raise TypeError(f"none of these optimizers has an input {min(unknown)!r}")
        groups = self.param_groups
        return [
            x.with_loss(x.by_parameter(inputs, groups), loss) if x else {}
            for x in declared
        ]

    def step_in_backward(self, accumulate: int = 1) -> BackwardSteps:
        """From now on, every `accumulate`-th `backward()` steps each parameter and
        frees its gradient."""
        members = Combined.__ready_members
        self.__steps = running_steps(self.__steps, self, members, accumulate)
        return self.__steps

    @Overridable
    def _step_supports_amp_scaling(self) -> bool:
        return bool(self.__steps and self.__steps.awaits_step)

    def routes(self) -> dict[Tensor, Route]:
        """For each parameter that a generated optimizer has stepped, the way it went."""
        self.__bind()
        ours = (x for x in self.optimizers.values() if isinstance(x, CoreOptimizer))
        return {p: route for member in ours for p, route in member.routes().items()}

    @overload
    def inspect(self, p: Tensor, **inputs: Any) -> Inspection: ...

    @overload
    def inspect(
        self, p: torch.nn.Module | None = None, **inputs: Any
    ) -> ModelTable: ...

    def inspect(self, p: Any = None, **inputs: Any) -> Inspection | ModelTable:
        """What the next step would do: to all parameters, as a table, or to one. It
        changes nothing."""
        self.__bind()
        members = list(self.optimizers.values())
        shares = self.__shares_of(inputs, None)
        if isinstance(p, Tensor):
            member = self.__member_of(p)
            if not isinstance(member, InspectedOptimizer):
                raise TypeError(
                    f"this parameter's {type(member).__name__} is not a generated optimizer"
                )
            with _groups_of_a_step(member):
                return member.inspect(p, **shares[members.index(member)])
        model, rows = model_or_none(p), {}
        for member, share in zip(members, shares, strict=True):
            with _groups_of_a_step(member), StepModes(differentiable=False):
                rows.update(rows_of(member, share))
        return named_table(rows, self.param_groups, model)

    def full_precision(self, p: Tensor) -> Tensor:
        """The weights, with whatever further bits their optimizer keeps."""
        member = self.__member_of(p)
        if not hasattr(member, "full_precision"):
            return p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
        weights: Tensor = member.full_precision(p)
        return weights

    def summary(self) -> Summary:
        """Those of the generated optimizers' groups, in the order of `param_groups`."""
        self.__bind()
        ours = {
            name: iter(member.summary().groups)
            for name, member in self.optimizers.items()
            if isinstance(member, SummarizedOptimizer)
        }
        owners = (group[_OWNER] for group in self.param_groups)
        return Summary([next(ours[name]) for name in owners if name in ours])

    def share_memory(self) -> None:
        """Calls `share_memory()` of the optimizers that have it."""
        self.__call("share_memory")

    def train(self) -> None:
        """Calls `train()` of the optimizers that have it."""
        self.__call("train")

    def eval(self) -> None:
        """Calls `eval()` of the optimizers that have it."""
        self.__call("eval")

    def __call(self, method: str) -> None:
        self.__bind()
        for member in self.optimizers.values():
            if hasattr(member, method):
                getattr(member, method)()

    def state_dict(self, *, dequantize: bool = False) -> dict[str, Any]:
        """In the form of any optimizer's, with the groups and states as each optimizer
        saves them. `dequantize` goes to those that take it."""

        def collect(_: Any, saved: dict[str, Any]) -> None:
            for name, member in self.optimizers.items():
                member.state = _states_of(member, self.state)
                part = _saved_by(member, dequantize)
                groups = [g for g in saved["param_groups"] if g[_OWNER] == name]
                keys = dict(
                    zip(_keys(part["param_groups"]), _keys(groups), strict=True)
                )
                for key, entry in part["state"].items():
                    saved["state"][keys.get(key, key)] = entry
                for group, own in zip(groups, part["param_groups"], strict=True):
                    numbering = {"params": group["params"], _OWNER: name}
                    group.clear()
                    group.update(plain(own) | numbering)

        self.__bind()
        try:
            with self.register_state_dict_post_hook(collect, prepend=True):
                return super().state_dict()
        finally:
            self.__bind()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has each optimizer load its part. If one refuses, nothing changes."""
        states: dict[Any, Any] = {}

        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            return self.__read_parts(saved, states)

        self.__bind()
        try:
            with (
                folding_at_end(),
                self.register_load_state_dict_pre_hook(read),
                self.register_load_state_dict_post_hook(
                    lambda _: self.state.update(states), prepend=True
                ),
            ):
                super().load_state_dict(state_dict)
        finally:
            self.__bind()

    def __read_parts(
        self, saved: dict[str, Any], states: dict[Any, Any]
    ) -> dict[str, Any]:
        """Fills `states`, and returns what is left for torch to load."""
        owners = [group[_OWNER] for group in self.param_groups]
        found = [group.get(_OWNER) for group in saved["param_groups"]]
        if found != owners:
            raise ValueError(
                f"the saved groups' algorithms are {found}, but this optimizer's are {owners}"
            )
        members = (x for x in self.optimizers.values() if isinstance(x, CoreOptimizer))
        known = [info.key for member in members for info in rule_of(member).states]
        rest, groups = matched_states(saved, known), list(saved["param_groups"])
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
        self.__bind()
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


def _cycled_betas(member: torch.optim.Optimizer, group: Group) -> Group:
    has_betas = "betas" in member.defaults and "momentum" not in member.defaults
    # Only a scheduler that cycles momentum leaves both keys.
    if has_betas and "momentum" in group and "max_momentum" in group:
        return {"betas": (group["momentum"], *group["betas"][1:])}
    return {}


@contextlib.contextmanager
def _groups_of_a_step(member: torch.optim.Optimizer) -> Iterator[None]:
    """Gives `member` copies of its groups, as a step would see them."""
    groups = member.param_groups
    member.param_groups = [group | _cycled_betas(member, group) for group in groups]
    try:
        yield
    finally:
        member.param_groups = groups


def _refuse_sums_over_the_model(member: torch.optim.Optimizer) -> None:
    if isinstance(member, CoreOptimizer):
        rule = rule_of(member)
        scopes = {total.over for total in rule.totals}
        if "model" in scopes or rule.skips and "optimizer" in scopes:
            raise ValueError(
                f"{rule.name} has a sum over the whole model, but in a Combined it would see "
                "only its own parameters; clip or skip before `step()`, or use one optimizer"
            )


def _warn_of_equal_seeds(members: list[torch.optim.Optimizer]) -> None:
    drawing = (x for x in members if isinstance(x, CoreOptimizer) and rule_of(x).draws)
    seeds = [seed for x in drawing for seed in {g["seed"] for g in x.param_groups}]
    if len(set(seeds)) < len(seeds):
        warnings.warn(
            "each optimizer counts its parameters from 0, so two with one seed draw the "
            "same random numbers; give each its own `seed`",
            stacklevel=3,
        )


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


def _most_general(optimizers: dict[str, torch.optim.Optimizer]) -> str:
    """The name of the optimizer for "the rest": that of the biases, where there are any."""

    def fewest_dimensions(name: str) -> float:
        params = _keys(optimizers[name].param_groups)
        return min((p.ndim for p in params), default=0)

    return min(reversed(optimizers), key=fewest_dimensions)


def _saved_by(member: Any, dequantize: bool) -> Any:
    if dequantize and "dequantize" in inspect.signature(member.state_dict).parameters:
        return member.state_dict(dequantize=True)
    return member.state_dict()


def _keys(groups: list[Group]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


def _states_of(member: torch.optim.Optimizer, state: Any) -> Any:
    return defaultdict(
        dict, {p: state[p] for p in _keys(member.param_groups) if p in state}
    )
