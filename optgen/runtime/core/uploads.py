"""Sends numbers to a device, also while a graph is being captured."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .scalars import Value, widest_dtype


@functools.cache
def graph_module(device_type: str) -> Any:
    """torch's module for this kind of device, if that captures graphs; else CUDA's."""
    module = getattr(torch, device_type, None)
    needed = "is_initialized", "is_current_stream_capturing"
    return module if all(hasattr(module, name) for name in needed) else torch.cuda


def is_capturing(device: torch.device) -> bool:
    module = graph_module(device.type)
    return bool(module.is_initialized() and module.is_current_stream_capturing())


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Python numbers on `device`. Only CUDA is known to have read pageable memory when
    a non-blocking copy returns. MPS reads it later, when it may have been freed."""
    if is_capturing(device):
        return upload_by_value(values, dtype, device)
    numbers, kind = torch.tensor(values, dtype=dtype, device="cpu"), device.type
    return numbers if kind == "cpu" else numbers.to(device, non_blocking=kind == "cuda")


def moved(value: Value, device: torch.device) -> Value:
    """A number, or a small tensor on `device` that may be read at once, and whose
    source may change at once."""
    if not isinstance(value, Tensor) or value.device == device:
        return value
    if value.dtype is torch.float64:
        value = value.to(widest_dtype(device))
    if (
        not value.is_cpu
    ):  # Between GPUs, even a blocking copy does not hold up the host.
        return value.to(device)
    capturing = is_capturing(device)
    if capturing and not value.is_pinned():
        raise RuntimeError(
            "a graph cannot capture a step that reads a CPU tensor, such as a "
            f"hyperparameter; put it on {device}"
        )
    staged = device.type == "cuda" and not value.is_pinned()
    return value.to(device, non_blocking=staged or capturing)


def upload_by_value(
    values: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Python numbers on `device`, sent as kernels' arguments.

    A graph keeps those. Of a copy it keeps only the host's address, soon to be freed.
    """
    numbers = torch.tensor(values, dtype=dtype, device="cpu")
    result = torch.zeros(numbers.shape, dtype=dtype, device=device)
    if numbers.numel():
        torch._foreach_add_(result.view(-1).unbind(), numbers.view(-1).tolist())
    return result
