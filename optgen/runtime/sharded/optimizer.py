"""What an optimizer must do under torch's distributed wrappers, besides stepping."""

import inspect
import sys
from typing import Any

from ..core.optimizer import CoreOptimizer, Params, rule_of
from ..core.placement import UNSHARDED
from ..core.terms import Entry
from .placement import placement_of


class ShardedOptimizer(CoreOptimizer):
    def __init__(self, params: Params, /, **arguments: Any) -> None:
        if rule_of(self).totals and arguments.get("process_group") is None:
            _refuse_hidden_parameters(rule_of(self).name)
        super().__init__(params, **arguments)

    def state_dict(self) -> dict[str, Any]:
        params = (p for group in self.param_groups for p in group["params"])
        if not any(placement_of(p).sharded for p in params):
            return super().state_dict()

        def make_portable(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = {
                key: self.__portable(entry) if isinstance(entry, dict) else entry
                for key, entry in saved["state"].items()
            }

        with self.register_state_dict_post_hook(make_portable, prepend=True):
            return super().state_dict()

    def __portable(self, entry: Entry) -> Entry:
        """`entry` with the blocks of its sharded states laid over the whole tensor, so
        that any number of ranks can load it. Every rank must call this."""
        for info in self.rule.like_param:
            state: Any = entry.get(info.key)
            at = placement_of(state)
            storage = (
                self.rule.formats.of_tensor(info, state, {}) if at.sharded else None
            )
            if storage and storage.blockwise:
                whole = at.whole(storage.values(info.key, entry, at))
                items = storage.allocate(info.key, whole, whole, UNSHARDED)
                entry = entry | items | {info.key: at.place(items[info.key])}
        return entry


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
