"""Reads checkpoints into copies that fit this optimizer, and makes sharded ones portable."""

import copy
from typing import Any

import torch
from torch import Tensor

from .engine import readable
from .layouts import has_memory
from .quantization import quantize
from .rule import Entry, Group, Rule, StateInfo
from .shards import distribute_like, is_sharded, whole_of
from .states import (
    COMPENSATION,
    check_scales,
    dequantized,
    existing,
    facts_of,
    new_step,
    scale_key,
    step_storage,
    stored_as,
    stored_shape,
)
from .torch_kernels import SMALL_TENSOR, packed_copies


def filled_group(rule: Rule, saved: Group, live: Group) -> Group:
    """A saved group with the keys that it lacks. The live `state_dtype` holds."""
    # A checkpoint from before a switch existed was made with that switch off.
    switches = {k: v for k, v in rule.defaults.items() if isinstance(v, bool)}
    common = {k: None if k in ("foreach", "fused") else False for k in rule.group_keys}
    own = (
        *rule.defaults,
        *(info.key for info in rule.shared),
        "rounding",
        "rounding_seed",
        "capturable",
        "differentiable",
    )
    group = {
        **{key: live[key] for key in own if key in live},
        **common,
        **switches,
        **saved,
    }
    group.pop("state_dtype", None)
    if "state_dtype" in live:
        group["state_dtype"] = live["state_dtype"]
    return group | dict(rule.group_constants)


def read_entry(rule: Rule, saved: Any, p: Tensor, group: Group) -> Entry:
    """One parameter's saved state, or a `ValueError` that names what does not fit."""
    if not isinstance(saved, dict):
        raise ValueError(f"it is a {type(saved).__name__}, not a dict")
    if not saved:
        return {}
    needed = existing(rule, rule.layout(readable(rule, group), facts_of(p)))
    storage = step_storage(rule, group)
    count = saved.get("step", group.get("step"))  # Some peers count per group.
    required = [info.key for info, _ in needed if not info.optional]
    missing = [key for key in required if key not in saved] + ["step"] * bool(
        rule.step and count is None
    )
    known = {info.key for info in rule.states} | {COMPENSATION}
    foreign = [
        key
        for key, value in saved.items()
        if key not in known and key != "step" and isinstance(value, Tensor)
    ]
    if (
        missing
        or foreign
        and known.isdisjoint(saved)
        and (needed or "step" in saved and not storage)
    ):
        lacks = (
            missing
            or [info.key for info, _ in needed]
            or sorted(known - {COMPENSATION})
        )
        raise ValueError(f"it has the keys {list(saved)}, but lacks {lacks}")

    entry: Entry = {}
    layouts = dict(needed)
    for key, value in saved.items():
        info = next(
            (i for i in rule.states if i.key == key and i.shape != "shared"), None
        )
        if (
            key == "step"
            or key.__class__ is str
            and key.removesuffix(".scale") in known - {key}
        ):
            entry[key] = None  # Keeps its place in the order; it is set with its state.
        elif value is None or info is None and key != COMPENSATION:
            entry[key] = _copied(value, p)
        elif info is None:
            entry |= _read_state(StateInfo(COMPENSATION), saved, tuple(p.shape), p, {})
        else:
            shape = (
                stored_shape(info, p, layouts.get(info))
                if info in layouts or info.shape != "own"
                else None
            )
            entry |= _read_state(info, saved, shape, p, group)
    if count is not None or storage:
        entry["step"] = _read_step(count, storage or "tensor", p, group)
    return {
        key: value
        for key, value in entry.items()
        if value is not None or saved[key] is None
    }


def _copied(value: Any, p: Tensor) -> Any:
    """Someone else's item, which goes where the parameter is, as in torch."""
    return (
        value.detach().to(p.device, copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
    )


def _read_step(count: Any, storage: str, p: Tensor, group: Group) -> Tensor | int:
    if isinstance(count, Tensor) and count.is_meta:
        return count.clone()
    try:
        return new_step(float(count or 0), storage, p, group)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"'step' must be one number, not {count!r}") from None


def _read_state(
    info: StateInfo,
    saved: Entry,
    shape: tuple[int, ...] | None,
    p: Tensor,
    group: Group,
) -> Entry:
    value = saved[info.key]
    if isinstance(value, int | float) and shape == ():
        value = torch.tensor(value, dtype=torch.float64)
    if not isinstance(value, Tensor):
        raise ValueError(f"{info.key!r} is a {type(value).__name__}, not a tensor")
    if shape is not None and value.shape != shape:
        raise ValueError(
            f"{info.key!r} has shape {tuple(value.shape)}, but must have {shape}"
        )
    if value.is_complex() != (p.is_complex() and info.shape == "param"):
        raise ValueError(
            f"{info.key!r} is {value.dtype}, but the parameter is {p.dtype}"
        )
    value = value.detach().to_dense()
    if is_sharded(value) and (
        value.dtype is torch.int8 or info.shape != "param" or not is_sharded(p)
    ):
        value = whole_of(value)
    if value.dtype is torch.int8:
        scales: Any = saved.get(scale_key(info.key))
        try:
            check_scales(info.key, scales, value.numel())
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        value = dequantized(value, scales.to(value.device, torch.float32))
    return stored_as(info, value, p, group)


def pack_entries(rule: Rule, entries: list[Entry]) -> None:
    """Lays small states side by side, as the fused implementation would allocate them."""
    for info in rule.like_param:
        small: dict[Any, list[Entry]] = {}
        for entry in entries:
            x = entry.get(info.key)
            if x is not None and has_memory(x) and x.numel() < SMALL_TENSOR:
                small.setdefault((x.device, x.dtype), []).append(entry)
        for alike in small.values():
            for entry, packed in zip(
                alike, packed_copies([e[info.key] for e in alike]), strict=True
            ):
                entry[info.key] = packed


def portable(entry: Any) -> Any:
    """`entry` with the blocks of sharded int8 states laid over the whole tensor, so that
    any number of ranks can load it. Every rank must call this."""
    for key, codes in list(entry.items()) if isinstance(entry, dict) else ():
        if is_sharded(codes) and codes.dtype is torch.int8:
            values: Any = dequantized(codes, entry[scale_key(key)])
            whole, scales = quantize(values.full_tensor().view(-1))
            entry = entry | {
                key: distribute_like(whole.view(codes.shape), codes),
                scale_key(key): scales,
            }
    return entry
