"""The step count in a parameter's entry: how it is kept, made and checked."""

from typing import Any

import torch
from torch import Tensor

from .fingerprint import cells_of
from .rule import Rule, StepCount
from .scalars import widest_dtype
from .storage import compute_dtype
from .strides import has_memory
from .terms import Entry, Group

LAST_FLOAT32_STEP = 2**24


def step_count_kind(rule: Rule, group: Group) -> StepCount | None:
    """The count also seeds stochastic rounding, which so needs it even for SGD."""
    if rule.step is None and not rule.formats.is_stochastic(group):
        return None
    return StepCount.TENSOR if group.get("capturable") or not rule.step else rule.step


def new_step(count: float, kind: StepCount, p: Tensor, group: Group) -> Tensor | int:
    if kind is StepCount.INT:
        return int(count)
    device = p.device if group.get("capturable") else torch.device("cpu")
    usual = compute_dtype(torch.get_default_dtype())
    dtype = widest_dtype(device) if count >= LAST_FLOAT32_STEP else usual
    if device.type == "cpu":  # A fake tensor remembers a value that it is made from.
        return torch.tensor(count, dtype=dtype, device=device)
    return torch.full((), count, dtype=dtype, device=device)


def mended_step(rule: Rule, step: Any, p: Tensor, group: Group) -> Entry:
    """What to put in the entry in place of `step`, which may be None; nothing if it fits."""
    kind = step_count_kind(rule, group)
    if kind is None or kind is StepCount.INT and type(step) is int:
        return {}
    if kind is StepCount.INT or not isinstance(step, Tensor):
        return {"step": new_step(float(step or 0), kind, p, group)}
    if step.requires_grad:
        raise RuntimeError(
            "`requires_grad` is not supported for `step` in differentiable mode"
        )
    if step.numel() != 1:
        raise RuntimeError(
            f"state 'step' must be one number, but has shape {tuple(step.shape)}"
        )
    plain = rule.placement(step).local(step)
    usable = (
        plain is step and not step.ndim and step.dtype in (torch.float32, torch.float64)
    )
    if group.get("capturable"):
        dtype = step.dtype if usable else torch.float32
        # Only a count on the CPU can be read with no wait for a device.
        cells = cells_of([plain]) if has_memory(plain) else []
        if cells and cells[0].value >= LAST_FLOAT32_STEP:
            dtype = widest_dtype(p.device)
        if usable and step.device == p.device and step.dtype is dtype:
            return {}
        return {"step": plain.reshape(()).to(p.device, dtype)}
    goes_on = step.dtype is torch.float64 or step.item() < LAST_FLOAT32_STEP
    if usable and step.is_cpu and goes_on:
        return {}
    return {"step": new_step(step.item(), kind, p, group)}
