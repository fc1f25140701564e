"""What an optimizer tells of its memory settings."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.optimizer import CoreOptimizer, Params, rule_of
from ..core.options import with_numbers
from ..core.states import ParamStates
from ..core.storage import compute_dtype
from ..core.terms import Group
from .formats import SMALLEST_QUANTIZED, asked_dtype


class LowMemoryOptimizer(CoreOptimizer):
    __told: frozenset[str] | None = None
    """The idle settings that were warned of; None until the constructor has every group."""

    def __init__(self, params: Params, /, **arguments: Any) -> None:
        super().__init__(params, **arguments)
        self.__warn_of_idle_settings()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.__told is not None:
            self.__warn_of_idle_settings()

    def __warn_of_idle_settings(self) -> None:
        rule, told = rule_of(self), self.__told or frozenset()
        states = [
            ParamStates(rule, p, with_numbers(rule, group))
            for group in filter(rule.formats.is_stochastic, self.param_groups)
            for p in group["params"]
            if p.is_floating_point() and not torch.nn.parameter.is_lazy(p)
        ]
        # A frozen model that is passed along with its adapters takes no step.
        trained = [each for each in states if each.p.requires_grad] or states
        problems = [each for each in _idle_settings(trained) if each not in told]
        self.__told = told.union(problems)
        for problem in problems:
            warnings.warn(f"{rule.name}: {problem}", stacklevel=4)

    @torch.no_grad()
    def full_precision(self, p: Tensor) -> Tensor:
        """A copy of the weight in float32 or wider, with its Kahan or master bits."""
        storage = rule_of(self).formats.for_parameter(p, self.__group_of(p))
        extra = self.state.get(p, {}).get(storage.extra_key("") or "")
        weights = p.to(torch.promote_types(p.dtype, torch.float32), copy=True)
        if extra is not None:
            local = rule_of(self).placement(p).local
            values = storage.decode(local(p), local(extra), compute_dtype(p.dtype))
            local(weights).copy_(values)
        return weights

    def __group_of(self, p: Tensor) -> Group:
        for group in self.param_groups:
            if any(p is q for q in group["params"]):
                return group
        raise ValueError("this tensor is not one of the optimizer's parameters")


def _idle_settings(params: list[ParamStates]) -> Iterator[str]:
    """A setting may well pass over some groups, such as the biases, but not over all."""
    rounded = [x for x in params if x.group.get("rounding", "nearest") != "nearest"]
    if rounded and all(x.storage.rounding == "nearest" for x in rounded):
        yield (
            f"rounding={rounded[0].group['rounding']!r} has no effect, as none of its "
            "trained parameters is bfloat16 or float16"
        )
    asking = [x for x in params if x.group.get("state_dtype")]
    granted = (
        x.rule.formats.for_state(info, x.p, x.group).dtype is asked_dtype(info, x.group)
        for x in asking
        for info in x.existing
    )
    if asking and not any(granted):
        yield (
            f"state_dtype={asking[0].group['state_dtype']!r} has no effect, as no state can "
            f"take it: int8 needs {SMALLEST_QUANTIZED} elements, and some states bear no "
            "narrow dtype; see `summary()`"
        )
