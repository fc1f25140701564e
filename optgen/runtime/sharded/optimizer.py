"""What an optimizer must do under torch's distributed wrappers, besides stepping."""

import inspect
import sys
from typing import Any

from ..core.optimizer import CoreOptimizer, Params, rule_of


class ShardedOptimizer(CoreOptimizer):
    def __init__(self, params: Params, /, **arguments: Any) -> None:
        if rule_of(self).totals and arguments.get("process_group") is None:
            _refuse_hidden_parameters(rule_of(self).name)
        super().__init__(params, **arguments)


def _refuse_hidden_parameters(name: str) -> None:
    """Refuses a constructor call from ZeRO, which passes on only this rank's parameters.

    It keeps `process_group` for itself and marks nothing, so only the caller shows it.
    """
    module = sys.modules.get("torch.distributed.optim")
    zero = getattr(module, "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe()
    while zero and frame:
        code = frame.f_code
        caller = frame.f_locals.get("self") if code.co_name == "__init__" else None
        if isinstance(caller, zero) and getattr(caller, "world_size", 1) > 1:
            raise ValueError(
                f"{name} has a sum over parameters, but ZeroRedundancyOptimizer shows each "
                "rank only its own; pass optimizer_class=functools.partial("
                f"{name}, process_group=torch.distributed.group.WORLD)"
            )
        frame = frame.f_back
