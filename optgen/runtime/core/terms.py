"""The terms in which generated code and the runtime speak of a parameter and its states."""

from collections.abc import Generator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .scalars import Value

Tensors = list[Tensor] | tuple[Tensor, ...]
Group = dict[str, Any]
Entry = dict[str, Any]
"""One parameter's part of `optimizer.state`."""
Steps = Generator[Any, Any, Any]
"""Code that yields where it needs a value from other parameters or other ranks."""


class Facts(NamedTuple):
    """What hoisted scalars may depend on, besides the hyperparameters."""

    step: Value = 1.0
    shape: torch.Size = torch.Size()
    dtype: torch.dtype = torch.float32
    new: frozenset[str] = frozenset()
    """The keys of the states that were allocated for this step."""
    sparse: bool = False
    grad_factor: Value = 1.0
    """-1 under `maximize`, over a GradScaler's scale."""
    place: tuple[int, int] = (0, 0)
    """For random numbers: the parameter's position in the optimizer, and the index of
    this rank's first element."""


def facts_of(p: Tensor) -> Facts:
    if p.is_complex():
        return Facts(shape=torch.Size((*p.shape, 2)), dtype=p.dtype.to_real())
    return Facts(shape=p.shape, dtype=p.dtype)


class StateShape(StrEnum):
    PARAM = "param"
    SCALAR = "scalar"
    ROW = "row"
    COLUMN = "column"
    OWN = "own"
    """The sizes that the rule's `layout` gives."""
    SHARED = "shared"
    """One number for the whole optimizer, kept in each group."""


@dataclass(frozen=True)
class StateInfo:
    key: str
    shape: StateShape = StateShape.PARAM
    init: Any = 0.0
    """A constant, or a function of the parameter, its gradient, the group and `Facts`."""
    dtype: Literal["default", "float32", "float64", "int16"] | None = None
    keepdim: bool = True
    exact: bool = False
    per_group: bool = False
    """For a shared number, whether each group has its own."""
    constant: bool = False
    """For a shared number, whether steps only read it."""
    optional: bool = False
    """Whether hyperparameters decide if it exists."""
    avoids: tuple[str, ...] = ()
    """The dtypes that it cannot bear: "float16" for its range, "int8" for its steps."""
    precise: bool | str = False
    """Whether it bears nothing below float32; or the switch under which that is so."""
    tracks_weights: bool = False
    """Whether weights with extra bits follow float32's only if it is in float32."""
    faint: bool = False
    """Whether such weights need more range of it than float16 has."""

    @property
    def like_param(self) -> bool:
        return self.shape is StateShape.PARAM

    def bears(self, dtype: torch.dtype, group: Group, compensated: bool) -> bool:
        """`compensated` says that the parameter's storage keeps extra bits."""
        if dtype.itemsize >= 4:
            return True
        precise = group[self.precise] if isinstance(self.precise, str) else self.precise
        avoided = str(dtype).removeprefix("torch.") in self.avoids
        strays = self.tracks_weights or self.faint and dtype is torch.float16
        return not (precise or avoided or compensated and strays)


HELD_BY = "held_by"
"""In an entry whose factors are divided among ranks: their owner, and the ranks' number."""


class Unsteppable(ValueError, RuntimeError):
    """A parameter, gradient or state that does not fit. torch raises either kind."""
