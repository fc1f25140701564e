"""Questions about where a tensor's elements lie in memory."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .torch_private import fake_mode, is_fake, is_wrapped, is_zero_tensor


@functools.cache
def _is_plain(kind: type) -> bool:
    """Whether a class leaves operations as they are, as a bare subclass of Parameter does."""
    hooks = ("__torch_function__", "__torch_dispatch__")
    return kind is Tensor or all(
        getattr(kind, hook, None) is getattr(torch.nn.Parameter, hook) for hook in hooks
    )


def real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def has_memory(tensor: Tensor) -> bool:
    """Whether `data_ptr()` is the address of this tensor's values."""
    return (
        _is_plain(type(tensor))
        and tensor.layout is torch.strided
        and tensor.device.type not in ("meta", "xla", "lazy")
        and not (is_wrapped(tensor) or fake_mode())
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor gives operations no meaning of its own."""
    return _is_plain(type(tensor)) and not is_wrapped(tensor) or is_fake(tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a range of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True


def same_order(a: Tensor, b: Tensor) -> bool:
    triples = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or all(n == 1 or x == y for n, x, y in triples)


def overlaps_itself(tensor: Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (
        any(length > 1 and stride == 0 for length, stride in pairs)
        and tensor.numel() > 0
    )


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's elements in the order of memory, as a view."""
    return (
        tensor.view(-1)
        if tensor.is_contiguous()
        else tensor.as_strided((tensor.numel(),), (1,))
    )


def extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    last = sum(
        (n - 1) * stride
        for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def fits_its_storage(tensor: Tensor) -> bool:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return not tensor.numel() or (
        not is_zero_tensor(tensor)
        and start + extent(tensor) <= tensor.untyped_storage().nbytes()
    )


def sharing_memory(owned: Sequence[Sequence[object]]) -> set[int]:
    """The owners of tensors whose range of memory meets that of another."""
    ranges = sorted(
        (tensor.get_device(), tensor.data_ptr(), extent(tensor), owner)
        for owner, tensors in enumerate(owned)
        for tensor in tensors
        if isinstance(tensor, Tensor) and has_memory(tensor) and tensor.numel()
    )
    found: set[int] = set()
    last_device, end, last_owner = None, 0, 0
    for device, start, length, owner in ranges:
        if device == last_device and start < end:
            found.update((owner, last_owner))
        if device != last_device or start + length > end:
            last_device, end, last_owner = device, start + length, owner
    return found
