"""Finds the optimizers and loops with which a step inside backward would go wrong."""

import gc
import sys
import traceback
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..core.optimizer import CoreOptimizer, overrides_step, rule_of

_CLIPPING = {"clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"}


def parameters_of(optimizer: Any) -> set[Tensor]:
    return {p for group in optimizer.param_groups for p in group["params"]}


def check_member(member: Any) -> None:
    name = type(member).__name__
    is_generated = isinstance(member, CoreOptimizer)
    if not is_generated:
        raise ValueError(f"{name} cannot step inside backward: it is not generated")
    rule = rule_of(member)
    if rule.inputs or rule.skips:
        raise ValueError(
            f"{rule.name} cannot step inside backward: it takes inputs in `step`, or may skip"
        )
    if rule.totals or any(x in rule.small and not x.constant for x in rule.shared):
        raise ValueError(
            f"{rule.name} cannot step inside backward: it has a sum over parameters or "
            "a shared number, so one parameter's step needs every other's gradient"
        )
    if overrides_step(member):
        warnings.warn(f"steps inside backward do not run {name}'s step()", stacklevel=5)


def refuse_ddp(optimizer: Any) -> None:
    """DDP leaves no mark on a parameter, so only the wrapper itself shows it."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    own = parameters_of(optimizer)
    for each in gc.get_objects():
        if issubclass(type(each), DistributedDataParallel) and any(
            p in own and name not in each.parameters_to_ignore
            for name, p in getattr(each, "module", torch.nn.Module()).named_parameters()
        ):
            raise RuntimeError(
                "step_in_backward cannot work with DDP, which averages a gradient after "
                "its step; use `fully_shard`, or an ordinary step"
            )


def warn_of_clipping() -> None:
    """Clipping passes over a freed gradient and leaves no mark, so only the code that is
    running shows it. On a GPU, that is another thread's."""
    # A frame in a variable would keep its callers' variables alive, in a cycle.
    running = [
        frame.f_code
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    ]
    for code in running:
        if names := _CLIPPING.intersection(code.co_names):
            warnings.warn(
                f"{code.co_name} in {code.co_filename} uses {min(names)}, but clipping has "
                "no effect on parameters that step inside backward()",
                stacklevel=2,
            )
            return
