"""Inputs for a step whose values do not matter, as where it is only timed or watched."""

from typing import Any

import torch


def made_up_inputs(optimizer: Any) -> dict[str, Any]:
    """Keywords for `step`: the size of each gradient, and 1 for a number."""
    declared = getattr(getattr(optimizer, "rule", None), "inputs", None)
    if declared is None:
        return {}
    params = (p for group in optimizer.param_groups for p in group["params"])
    with torch.no_grad():
        sizes = [
            p.grad if p.grad is None else p.grad.to_dense().abs().to(p) for p in params
        ]
    return dict.fromkeys(declared.tensors, sizes) | dict.fromkeys(declared.scalars, 1.0)
