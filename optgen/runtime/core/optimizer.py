"""torch's contract for an optimizer, around an `Engine`."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .admission import check_new_group
from .batch import Batch
from .checkpoints import read_checkpoint
from .choosing import Preference, read_preference
from .engine import Engine, in_turns, requests_of
from .folding import Fold, folding_at_end
from .modes import StepModes
from .options import aliased, check_group, group_defaults, initial_shared, with_numbers
from .rule import Rule
from .saving import write_checkpoint
from .states import ParamStates
from .terms import Entry, facts_of
from .torch_private import (
    has_step_pre_hooks,
    hooked_when_needed,
    is_flattened,
    outside_dynamo,
)

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDtype = torch.dtype | str | Mapping[str, torch.dtype | str | None] | None
_ENGINE = "_CoreOptimizer__engine"
_Attribute = TypeVar("_Attribute")


class Route(NamedTuple):
    """The way that a parameter's last step went, and why, if it was a slower one."""

    implementation: str
    reason: str = ""


def _route_of(batch: Batch) -> Route:
    name, reason = batch.detour or (batch.implementation.name, "")
    return Route(name, "; ".join(filter(None, (batch.traits.reason, reason))))


class Overridable(Generic[_Attribute]):
    """A property that gives way to a subclass's attribute of the same name."""

    def __init__(self, getter: Callable[[Any], _Attribute]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> _Attribute:
        return self if instance is None else self._getter(instance)  # type: ignore[return-value]


def rule_of(optimizer: "CoreOptimizer") -> Rule:
    """The generated class's `rule`, whatever a subclass keeps under that name."""
    found = (vars(each).get("rule") for each in type(optimizer).__mro__)
    return next(rule for rule in found if isinstance(rule, Rule))


def engine_of(optimizer: "CoreOptimizer") -> Engine:
    engine: Engine = getattr(optimizer, _ENGINE)
    return engine


def overrides_step(optimizer: torch.optim.Optimizer) -> bool:
    classes = type(optimizer).__mro__
    generated: Any = next(
        (x for x in classes if isinstance(vars(x).get("rule"), Rule)), CoreOptimizer
    )
    return inspect.unwrap(type(optimizer).step) is not inspect.unwrap(generated.step)


def take_step(
    optimizer: Any, inputs: Mapping[str, Any], rehearsal: bool = False
) -> None:
    optimizer._CoreOptimizer__step(rehearsal, inputs)


def rehearse(optimizer: torch.optim.Optimizer, inputs: Mapping[str, Any]) -> None:
    """Raises what the next step would, where no other code can run before that step."""
    if not (overrides_step(optimizer) or has_step_pre_hooks(optimizer)):
        take_step(optimizer, inputs, rehearsal=True)


class CoreOptimizer(torch.optim.Optimizer):
    """A subclass may use any attribute's name, so those that a step needs are mangled."""

    engine = Overridable(engine_of)
    rule: ClassVar[Rule]
    profile_hook_step = staticmethod(hooked_when_needed)
    __had_matrices = False

    def __init__(self, params: Params, /, **arguments: Any) -> None:
        """`arguments` are the hyperparameters and the common keywords."""
        process_group = arguments.pop("process_group", None)
        rule, replica_group = rule_of(self), None
        if "replica_group" not in rule.defaults:
            replica_group = arguments.pop("replica_group", None)
        if replica_group is not None and arguments.get("differentiable"):
            raise ValueError("`replica_group` does not go with `differentiable`")
        defaults = group_defaults(rule, arguments)
        dealer = rule.dealer and rule.dealer(rule, replica_group)
        self.__engine = Engine(
            rule, read_preference(rule, arguments), process_group, dealer
        )
        super().__init__(params, defaults)
        if rule.eager_state:
            self.__allocate_states()

    @Overridable
    def implementation(self) -> str | None:
        """The implementation that was asked for; `routes` tells what ran."""
        return self.__engine.preference.name

    @Overridable
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler hands over its tensors, and leaves the rest to `step`."""
        return all(group.get("capturable") for group in self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = set(param_group) if isinstance(param_group, dict) else ()
        if given:
            param_group.update(aliased(rule_of(self), self.defaults, param_group))
        super().add_param_group(param_group)
        rule, first, group = rule_of(self), self.param_groups[0], self.param_groups[-1]
        try:
            check_group(rule, group)
            for info in rule.shared:
                if not info.per_group:
                    group[info.key] = first[info.key]
                elif info.key not in given:
                    group[info.key] = initial_shared(rule, group)[info.key]
            with torch.no_grad():
                check_new_group(rule, group, len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        self.__had_matrices |= any(p.ndim > 1 for p in group["params"])

    @torch.no_grad()
    def __allocate_states(self) -> None:
        rule, positions = self.__engine.rule, itertools.count()
        for group in self.param_groups:
            for p, position in zip(group["params"], positions, strict=False):
                if (p.is_floating_point() or p.is_complex()) and not is_lazy(p):
                    numbers = with_numbers(rule, group, p.device)
                    facts = facts_of(p)._replace(place=(position, 0))
                    items, _ = ParamStates(rule, p, numbers, facts).missing({}, None)
                    self.state[p].update(items)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after `closure` if there is one, and returns its value."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.__step()
        return loss

    # Under a user's torch.compile, Dynamo would freeze the checks that each step makes.
    @outside_dynamo
    def __step(self, rehearsal: bool = False, inputs: Any = None) -> None:
        groups, attributes = self.param_groups, vars(self)
        if not self.__engine.plans:
            self.__warn_if_flattened()
        scale, flag = attributes.get("grad_scale"), attributes.get("found_inf")
        with StepModes(bool(self.defaults.get("differentiable"))):
            asked = requests_of(groups)
            if inputs:
                asked = self.__engine.rule.inputs.added_to(asked, groups, inputs)
            for requests in in_turns(asked):
                self.__engine.step(
                    groups, requests, self.state, scale, flag, rehearsal=rehearsal
                )

    def __warn_if_flattened(self) -> None:
        rule = self.__engine.rule
        if rule.elementwise and rule.shape_use is None:
            return
        params = [p for group in self.param_groups for p in group["params"]]
        lost_matrices = self.__had_matrices and all(p.ndim <= 1 for p in params)
        if lost_matrices or any(map(is_flattened, params)):
            warnings.warn(
                f"{rule.name} depends on each parameter's shape or norm, but these parameters "
                "have been flattened, as FSDP1 and DeepSpeed do, which makes it another "
                "algorithm; shard with `fully_shard` (FSDP2)",
                stacklevel=2,
            )

    def routes(self) -> dict[Tensor, Route]:
        """For each parameter that has been stepped, the way that it last went."""
        params = (p for group in self.param_groups for p in group["params"])
        return {
            p: _route_of(batch)
            for position, p in enumerate(params)
            if (batch := self.__engine.routes.get(position))
        }

    def share_memory(self) -> None:
        """Moves the states to shared memory, for training in several processes."""
        for entry in self.state.values():
            for key, value in entry.items():
                if key != "step" and isinstance(value, Tensor):
                    value.share_memory_()

    def state_dict(self, *, dequantize: bool = False) -> dict[str, Any]:
        """A checkpoint whose groups are plain data. With `dequantize`, its states are
        floats, from which the class that this one follows can continue."""

        def write(_: Any, saved: dict[str, Any]) -> None:
            write_checkpoint(self.__engine, saved, self.param_groups, dequantize)

        with self.register_state_dict_post_hook(write, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads copies of the saved states. One that does not fit changes nothing."""
        loaded: dict[Any, Entry] = {}
        folds: list[Fold] = []

        # As hooks, so that the user's own run before and after, as they do in torch.
        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            entries, found, rest = read_checkpoint(
                rule_of(self), saved, self.param_groups
            )
            loaded.update(entries)
            folds.extend(found)
            return rest

        def install(_: Any) -> None:
            self.state.update(loaded)
            with folding_at_end() as waiting:
                waiting.extend(folds)

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_choice": tuple(self.__engine.preference)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        preference = Preference(*state.pop("_choice", ()))
        super().__setstate__(state)
        if _ENGINE not in vars(self):
            rule = rule_of(self)
            self.__engine = Engine(
                rule, preference, None, rule.dealer and rule.dealer(rule, None)
            )
        for group in self.param_groups:
            for key, value in self.defaults.items():
                if key in rule_of(self).defaults or key in rule_of(self).group_keys:
                    group.setdefault(key, value)
