"""Which storage each tensor gets from its group's `rounding` and `state_dtype`."""

import warnings
from collections.abc import Hashable, Sequence
from typing import get_args

import torch
from torch import Tensor

from ..core.keywords import Rounding
from ..core.scalars import Value
from ..core.storage import FLOATS, NARROW, Formats, Storage
from ..core.terms import Group, StateInfo, StateShape
from .noise import parameter_keys
from .storages import COMPENSATION, Kahan, Quantized, Stochastic, scale_key

SMALLEST_QUANTIZED = 4096
"""Tensors with fewer elements stay as they are."""
_ROUNDINGS = get_args(Rounding)
_PARAMETER_STORAGES = {"stochastic": Stochastic, "kahan": Kahan}
_SEED_FOR_REPLICAS = 0


class LowMemoryFormats(Formats):
    companions = (COMPENSATION,)

    def check(self, name: str, states: Sequence[StateInfo], group: Group) -> None:
        if _rounding(group) not in _ROUNDINGS:
            raise ValueError(
                f"rounding must be one of {_ROUNDINGS}, not {_rounding(group)!r}"
            )
        _check_state_dtype(name, states, group.get("state_dtype"))
        seed = group.get("rounding_seed")
        if seed is not None and not isinstance(seed, int):
            raise ValueError(f"rounding_seed must be a whole number, not {seed!r}")
        if seed is None and self.is_stochastic(group):
            ranks = (
                torch.distributed.is_available() and torch.distributed.is_initialized()
            )
            group["rounding_seed"] = (
                _SEED_FOR_REPLICAS if ranks else torch.initial_seed()
            )

    def settings(self, group: Group) -> Hashable:
        dtypes = group.get("state_dtype")
        snapshot = tuple(dtypes.items()) if isinstance(dtypes, dict) else dtypes
        return group.get("rounding"), snapshot

    def is_stochastic(self, group: Group) -> bool:
        return _rounding(group) != "nearest" or group.get("state_dtype") is not None

    def random_keys(self, group: Group, step: Value, positions: Value) -> Value:
        return parameter_keys(group.get("rounding_seed") or 0, step, positions)

    def extra_keys(self, key: str) -> tuple[str, ...]:
        return (scale_key(key),)

    def for_parameter(self, p: Tensor, group: Group) -> Storage:
        if p.dtype in NARROW and _rounding(group) != "nearest":
            return _PARAMETER_STORAGES.get(_rounding(group), Stochastic)(p.dtype)
        return super().for_parameter(p, group)

    def for_state(self, info: StateInfo, p: Tensor, group: Group) -> Storage:
        usual = super().for_state(info, p, group).dtype
        if not info.like_param and self.is_stochastic(group):
            # A small state costs nothing in float32, and there it cannot stall.
            usual = torch.promote_types(usual, torch.float32)
        asked = _asked_dtype(info, group)
        if asked is None or usual.is_complex:
            return Storage(usual)
        may_narrow = info.like_param and not info.exact
        named = isinstance(group["state_dtype"], dict)
        if asked is torch.int8:
            granted = may_narrow and p.numel() >= SMALLEST_QUANTIZED
        else:
            granted = may_narrow or named or asked.itemsize > usual.itemsize
        if granted and not self.bears(info, asked, p, group):
            if not named:
                return Storage(usual if asked is torch.int8 else torch.float32)
            warnings.warn(
                f"state_dtype puts {info.key!r} in {asked}, which can ruin the run; "
                "leave it out of the dict, and it keeps a dtype that it can bear",
                stacklevel=1,
            )
        if not granted:
            return Storage(usual)
        return Quantized() if asked is torch.int8 else Storage(asked)

    def of_tensor(
        self, info: StateInfo, tensor: Tensor, group: Group
    ) -> Storage | None:
        if tensor.dtype is torch.int8 and info.like_param:
            return Quantized()
        chosen = _rounding(group) != "nearest" or _asked_dtype(info, group) is not None
        if chosen and tensor.dtype.to_real() in NARROW:
            return Stochastic(tensor.dtype.to_real())
        return super().of_tensor(info, tensor, group)


def _rounding(group: Group) -> str:
    rounding: str = group.get("rounding", "nearest")
    return rounding


def _asked_dtype(info: StateInfo, group: Group) -> torch.dtype | None:
    asked = group.get("state_dtype")
    return asked.get(info.key) if isinstance(asked, dict) else asked


def _check_state_dtype(name: str, states: Sequence[StateInfo], asked: object) -> None:
    keys = [info.key for info in states if info.shape is not StateShape.SHARED]
    for key in asked if isinstance(asked, dict) else ():
        if key not in keys:
            raise ValueError(
                f"state_dtype names {key!r}, but {name}'s states are {keys}"
            )
    for dtype in asked.values() if isinstance(asked, dict) else [asked]:
        if dtype not in (None, torch.int8, *FLOATS):
            raise ValueError(
                f"state_dtype must be one of {(*FLOATS, torch.int8)}, or a dict of them; not {dtype!r}"
            )
