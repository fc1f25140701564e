"""Tells where a product of 16-bit matrices is better taken in float32."""

import torch
from torch import Tensor


def is_slow_to_multiply(x: Tensor) -> bool:
    """Without instructions for its dtype, torch's product is tens of times slower than
    float32's. Those instructions too multiply in float32 and round the sum."""
    if not x.is_cpu or x.dtype.itemsize != 2:
        return False
    has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    names = (
        ("avx512_bf16", "amx_bf16", "bf16")
        if x.dtype is torch.bfloat16
        else ("amx_fp16",)
    )
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return not (usable and any(map(has.get, names)))
