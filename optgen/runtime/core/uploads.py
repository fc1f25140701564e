"""Sends Python numbers to a device, also while a CUDA graph is being captured."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.cuda.is_available()
        and torch.cuda.is_current_stream_capturing()
    )


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Python numbers on `device`, with no wait for the device."""
    if is_capturing(device):
        return upload_by_value(values, dtype, device)
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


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
