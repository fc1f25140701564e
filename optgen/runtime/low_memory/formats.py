"""Which storage each tensor gets from its group's `rounding` and `state_dtype`."""

import numbers
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from ..core.hashing import default_seed
from ..core.keywords import Rounding
from ..core.scalars import Value
from ..core.storage import FLOATS, NARROW, Formats, Storage
from ..core.terms import Entry, Group, StateInfo, StateShape
from .noise import parameter_keys
from .storages import (
    COMPENSATION,
    MASTER_BITS,
    Kahan,
    Master,
    Quantized,
    Stochastic,
    scale_key,
)

SMALLEST_QUANTIZED = 4096
"""Tensors with fewer elements stay as they are."""
_ROUNDINGS = get_args(Rounding)
PACKED = "int8 (see optgen migrate)"
"""The key of saved codes. `torch.distributed.checkpoint` reports it as missing from the
files of the first release, and says no more, so it names their remedy."""
_STATE_DTYPES = (*FLOATS, torch.int8)


class LowMemoryFormats(Formats):
    companions = (COMPENSATION, MASTER_BITS)

    def check(self, name: str, states: Sequence[StateInfo], group: Group) -> None:
        if _rounding(group) not in _ROUNDINGS:
            raise ValueError(
                f"rounding must be one of {_ROUNDINGS}, not {_rounding(group)!r}"
            )
        if "state_dtype" in group:
            group["state_dtype"] = _read_state_dtype(name, states, group["state_dtype"])
        seed = group.get("rounding_seed")
        if isinstance(seed, numbers.Integral):
            group["rounding_seed"] = int(seed)
        elif seed is not None:
            raise ValueError(f"rounding_seed must be a whole number, not {seed!r}")
        if seed is None and self.is_stochastic(group):
            group["rounding_seed"] = default_seed()

    def settings(self, group: Group) -> Hashable:
        dtypes = group.get("state_dtype")
        snapshot = tuple(dtypes.items()) if isinstance(dtypes, Mapping) else dtypes
        return group.get("rounding"), snapshot

    def is_stochastic(self, group: Group) -> bool:
        return _rounding(group) != "nearest" or group.get("state_dtype") is not None

    def random_keys(
        self, group: Group, step: Value, positions: Value, offsets: Value
    ) -> Value:
        return parameter_keys(group.get("rounding_seed") or 0, step, positions, offsets)

    def extra_keys(self, key: str) -> tuple[str, ...]:
        return (scale_key(key),)

    def packed(self, data: Tensor) -> Any:
        return {PACKED: data}

    def unpacked(self, states: Iterable[StateInfo], entry: Entry) -> Entry:
        return {
            info.key: saved[PACKED]
            for info in states
            if isinstance(saved := entry.get(info.key), dict) and PACKED in saved
        }

    def check_saved(
        self, states: Iterable[StateInfo], entry: Entry, group: Group
    ) -> None:
        for info in states:
            saved = entry.get(info.key)
            if isinstance(saved, dict) and PACKED in saved:
                if getattr(saved[PACKED], "dtype", None) is not torch.int8:
                    raise ValueError(f"the int8 codes of {info.key!r} have been cast")
            elif _took_bare_codes(info, saved, group):
                raise ValueError(
                    f"{info.key!r} holds int8 codes as floats, as it does when it is read "
                    "from an older distributed checkpoint; convert that with `optgen migrate`"
                )

    def implied(self, states: Sequence[StateInfo], entries: Iterable[Entry]) -> Group:
        kahan = any(COMPENSATION.key in entry for entry in entries)
        own = any(info.key == COMPENSATION.key for info in states)
        return {"rounding": "kahan"} if kahan and not own else {}

    def for_companion(self, info: StateInfo, dtype: torch.dtype) -> Storage:
        return Master() if info is MASTER_BITS else Kahan(dtype)

    def for_parameter(self, p: Tensor, group: Group) -> Storage:
        rounding = _rounding(group)
        if p.dtype not in NARROW or rounding == "nearest":
            return super().for_parameter(p, group)
        # float16 lacks float32's range, so no further bits could make it one.
        if rounding == "master" and p.dtype is torch.bfloat16:
            return Master()
        return Stochastic(p.dtype) if rounding == "stochastic" else Kahan(p.dtype)

    def for_state(self, info: StateInfo, p: Tensor, group: Group) -> Storage:
        usual = super().for_state(info, p, group).dtype
        # A small state costs nothing in float32, and there it cannot stall.
        is_small = not info.like_param and self.is_stochastic(group)
        if is_small or _rounding(group) == "master":
            usual = torch.promote_types(usual, torch.float32)
        asked = asked_dtype(info, group)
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
        if info is MASTER_BITS:
            return Storage(torch.int16) if tensor.dtype is torch.int16 else None
        chosen = _rounding(group) != "nearest" or asked_dtype(info, group) is not None
        if chosen and tensor.dtype.to_real() in NARROW:
            return Stochastic(tensor.dtype.to_real())
        return super().of_tensor(info, tensor, group)


def _took_bare_codes(info: StateInfo, saved: Any, group: Group) -> bool:
    """Whether a state that keeps floats today was filled from a file of the first release,
    which had int8 under its key, and alone saved dtypes in its groups."""
    asked = group.get("state_dtype")
    if (asked.get(info.key) if isinstance(asked, Mapping) else asked) is not torch.int8:
        return False
    floats = (
        isinstance(saved, Tensor) and saved.is_floating_point() and not saved.is_meta
    )
    if not floats or saved.numel() < SMALLEST_QUANTIZED:
        return False
    # No value has a fraction, and some block has a top's code: 126, or 253 read as signed.
    tops = (saved.abs() == 126) | (saved == 253 - 256)
    return bool(tops.any()) and not saved.frac().any()


def _rounding(group: Group) -> str:
    rounding: str = group.get("rounding", "nearest")
    return rounding


def asked_dtype(info: StateInfo, group: Group) -> torch.dtype | None:
    asked = group.get("state_dtype")
    return _dtype(asked.get(info.key) if isinstance(asked, Mapping) else asked)


def _dtype(asked: object) -> torch.dtype | None:
    named = isinstance(asked, str)
    dtype = (
        vars(torch).get(str(asked).removeprefix("torch."), asked) if named else asked
    )
    if dtype is None or isinstance(dtype, torch.dtype) and dtype in _STATE_DTYPES:
        return dtype
    raise ValueError(
        f"state_dtype must be one of {_STATE_DTYPES}, its name, or a dict of them; not {asked!r}"
    )


def _read_state_dtype(name: str, states: Sequence[StateInfo], asked: object) -> object:
    """`asked` with dtypes for their names, and a dict for any mapping."""
    if not isinstance(asked, Mapping):
        return _dtype(asked)
    keys = [info.key for info in states if info.shape is not StateShape.SHARED]
    for key in asked:
        if key not in keys:
            raise ValueError(
                f"state_dtype names {key!r}, but {name}'s states are {keys}"
            )
    return {key: _dtype(dtype) for key, dtype in asked.items()}
