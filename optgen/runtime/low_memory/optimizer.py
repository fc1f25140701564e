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
    def __init__(self, params: Params, /, **arguments: Any) -> None:
        super().__init__(params, **arguments)
        groups = list(filter(rule_of(self).formats.is_stochastic, self.param_groups))
        states = [
            ParamStates(rule_of(self), p, with_numbers(rule_of(self), group))
            for group in groups
            for p in group["params"]
            if p.is_floating_point() and not torch.nn.parameter.is_lazy(p)
        ]
        for problem in _idle_settings(states):
            warnings.warn(f"{rule_of(self).name}: {problem}", stacklevel=3)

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
            "parameters is bfloat16 or float16"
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
            f"take it (int8 needs {SMALLEST_QUANTIZED} elements); see `summary()`"
        )
