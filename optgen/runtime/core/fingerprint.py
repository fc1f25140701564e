"""The one check that guards every use of a raw pointer."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .strides import fits_its_storage
from .torch_private import same_metadata

_C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}
_address, _offset = Tensor.data_ptr, Tensor.storage_offset


class Fingerprint:
    """What a batch's tensors were like when the planner checked them. It holds none.

    The tensors come as one list: `count` parameters, their gradients, then their states.
    """

    def __init__(self, tensors: Sequence[Tensor], count: int) -> None:
        self._same_metadata = same_metadata(tensors)
        self._addresses = list(map(_address, tensors))
        self._gradients = slice(count, 2 * count)
        self.gradient_addresses = self._addresses[self._gradients]
        """As of the last match."""
        self._empty_gradients = self.gradient_addresses.count(0)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these have the same types, devices, dtypes, sizes and strides, and,
        but for the gradients, the same addresses."""
        if not self._same_metadata(*tensors):
            return False
        addresses = list(map(_address, tensors))
        gradients = self.gradient_addresses = addresses[self._gradients]
        if addresses == self._addresses:
            return True
        # A gradient whose memory has been freed keeps its size, at its offset from 0.
        moved = tensors[self._gradients]
        if gradients.count(0) != self._empty_gradients or (
            any(map(_offset, moved)) and not all(map(fits_its_storage, moved))
        ):
            return False
        self._addresses[self._gradients] = gradients
        return addresses == self._addresses

    @functools.cached_property
    def written(self) -> set[int]:
        """The addresses of the parameters and the states."""
        start, stop = self._gradients.start, self._gradients.stop
        return {*self._addresses[:start], *self._addresses[stop:]} - {0}

    @property
    def gradient_is_state(self) -> bool:
        """Whether some gradient starts where a parameter or a state does."""
        return not self.written.isdisjoint(self.gradient_addresses)


def cells_of(numbers: Sequence[Tensor]) -> list[Any]:
    """The memory of 0-d CPU tensors, which is ten times as quick to read and write as
    they are, and valid while their fingerprint matches. Empty where it cannot be had.
    """
    if all(x.is_cpu and x.dtype in _C_TYPES and not x.is_neg() for x in numbers):
        return [_C_TYPES[x.dtype].from_address(x.data_ptr()) for x in numbers]
    return []
