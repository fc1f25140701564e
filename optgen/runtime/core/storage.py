"""The seam for how tensors are stored. The classes here keep plain floats."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .keywords import Rounding
from .placement import Placement
from .scalars import Value, widest_dtype
from .strides import real_view
from .terms import Entry, Group, StateInfo, StateShape

NARROW = (torch.bfloat16, torch.float16)
FLOATS = (torch.float64, torch.float32, *NARROW)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    wide = dtype in (torch.float64, torch.complex128)
    return torch.float64 if wide else torch.float32


@dataclass(frozen=True)
class Storage:
    """Allocates, loads and stores one parameter or state: its data tensor, and for some
    storages an extra tensor beside it."""

    dtype: torch.dtype
    rounding: ClassVar[Rounding] = "nearest"
    stochastic: ClassVar[bool] = False
    """Whether `encode` draws random bits."""
    blockwise: ClassVar[bool] = False
    """Whether the extra tensor has a value for each block of row-major elements."""

    @property
    def resolution(self) -> torch.dtype:
        """The dtype whose epsilon the equations see as the parameter's."""
        return self.dtype

    def extra_key(self, key: str) -> str | None:
        """The entry's key for the extra tensor. The parameter's own `key` is ""."""
        return None

    def extra_range(self, start: int, stop: int) -> slice:
        return slice(start, stop)

    def decode(self, data: Tensor, extra: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Flat `data` in `dtype`; `data` itself, where it is that already."""
        return data.to(dtype)

    def first_counter(self, key: Value, operand: Value) -> Value:
        """The counter from which the random bits of a tensor's first element come."""
        return 0

    def encode(self, value: Tensor, counter: Value) -> tuple[Tensor, Tensor | None]:
        """What to copy into the data and the extra tensor, to store the flat `value`.

        A column of counters has one for each of as many equal rows of it.
        """
        return value, None

    def allocate(self, key: str, values: Tensor, p: Tensor, at: Placement) -> Entry:
        """A new state like `p`. The real `values` broadcast to this rank's part of it."""
        stored = torch.empty_like(p, dtype=self.dtype)
        real_view(at.local(stored)).copy_(values)
        return {key: stored}

    def is_ready(self, key: str, entry: Entry, at: Placement) -> bool:
        """Whether kernels can take the state's items as they are."""
        return True

    def values(self, key: str, entry: Entry, at: Placement) -> Tensor:
        """The state as floats, in its own shape and placement."""
        values: Tensor = entry[key]
        return values


class Formats:
    """Picks each tensor's storage from its group's settings."""

    companions: tuple[StateInfo, ...] = ()
    """The extra tensors that a parameter's storage may keep."""

    def check(self, name: str, states: Sequence[StateInfo], group: Group) -> None:
        """Refuses settings that are not valid, and fills in those that they imply."""

    def settings(self, group: Group) -> Hashable:
        """A snapshot of what the choices below depend on."""
        return None

    def is_stochastic(self, group: Group) -> bool:
        """Whether some storage may draw random bits, for which steps must be counted."""
        return False

    def random_keys(
        self, group: Group, step: Value, positions: Value, offsets: Value
    ) -> Value:
        """The keys of a step's random bits, for shards with these `Placement.offset`s of
        the parameters at `positions`."""
        return positions

    def extra_keys(self, key: str) -> tuple[str, ...]:
        """The keys under which any storage keeps a state's extra tensor."""
        return ()

    def packed(self, data: Tensor) -> Any:
        """A blockwise state's data as it is saved, so that nobody takes it for values."""
        return data

    def unpacked(self, states: Iterable[StateInfo], entry: Entry) -> Entry:
        """The items that stand for the packed states of a saved entry."""
        return {}

    def check_saved(
        self, states: Iterable[StateInfo], entry: Entry, group: Group
    ) -> None:
        """Refuses a saved entry in which codes would be taken for values."""

    def implied(self, states: Sequence[StateInfo], entries: Iterable[Entry]) -> Group:
        """The settings under which these entries must have been made."""
        return {}

    def for_companion(self, info: StateInfo, dtype: torch.dtype) -> Storage:
        """The storage that decodes a parameter together with a companion of `dtype`."""
        return Storage(dtype)

    def for_parameter(self, p: Tensor, group: Group) -> Storage:
        return Storage(p.dtype.to_real())

    def for_state(self, info: StateInfo, p: Tensor, group: Group) -> Storage:
        """The storage in which a state is allocated, and into which it is loaded."""
        dtype = p.dtype if info.like_param else p.dtype.to_real()
        if info.dtype == "default" and dtype.is_floating_point:
            dtype = compute_dtype(torch.get_default_dtype())
        elif info.dtype == "float64":
            dtype = torch.promote_types(dtype, widest_dtype(p.device))
        elif info.dtype == "float32" or info.shape is StateShape.SCALAR:
            dtype = torch.promote_types(dtype, torch.float32)
        return Storage(dtype if self.bears(info, dtype, p, group) else torch.float32)

    def bears(
        self, info: StateInfo, dtype: torch.dtype, p: Tensor, group: Group
    ) -> bool:
        compensated = self.for_parameter(p, group).extra_key("") is not None
        return info.bears(dtype, group, compensated)

    def of_tensor(
        self, info: StateInfo, tensor: Tensor, group: Group
    ) -> Storage | None:
        """The storage that an existing state is in; None if there is no such."""
        dtype = tensor.dtype.to_real()
        return Storage(dtype) if dtype in FLOATS else None
