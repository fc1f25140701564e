"""Reads checkpoints into copies that fit this optimizer, and makes sharded ones portable."""

import copy
from typing import Any

import torch
from torch import Tensor

from .engine import readable
from .layouts import has_memory
from .options import check_numbers, check_precision
from .packs import SMALL_TENSOR, packed_copies
from .precision import FLOATS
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


@torch.no_grad()
def read_checkpoint(
    rule: Rule, saved: dict[str, Any], live: list[Group], packed: bool
) -> tuple[dict[Any, Entry], dict[str, Any]]:
    """The parameters' entries, and what is left for torch to load."""
    for key in ("state", "param_groups"):
        if key not in saved:
            raise ValueError(
                f"the checkpoint has no {key!r}; its keys are {list(saved)}"
            )
    olds = saved["param_groups"]
    if [len(g["params"]) for g in olds] != [len(g["params"]) for g in live]:
        return {}, saved  # torch refuses it, in its own words.
    loaded: dict[Any, Entry] = {}
    groups, rest = [], dict(saved["state"])
    for index, (old, current) in enumerate(zip(olds, live, strict=True)):
        group, entries = filled_group(rule, old, current), []
        familiar = all(name in old for name in rule.defaults)
        place = f"group {index}"
        try:
            check_numbers(rule, group)
            check_precision(rule, group)
            for key, p in zip(old["params"], current["params"], strict=True):
                if key in rest:
                    place = f"state of parameter {key!r}"
                    loaded[p] = read_entry(rule, rest.pop(key), p, group, familiar)
                    entries.append(loaded[p])
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the saved {place} does not fit {rule.name}: {error}"
            ) from None
        if packed:
            pack_entries(rule, entries)
        groups.append(group)
    return loaded, {**saved, "state": rest, "param_groups": groups}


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


def read_entry(
    rule: Rule, saved: Any, p: Tensor, group: Group, familiar: bool
) -> Entry:
    """One parameter's saved state, or an error that names what does not fit.

    `familiar` says that the saved group had all of this optimizer's hyperparameters.
    """
    if not isinstance(saved, dict):
        raise TypeError(f"it is a {type(saved).__name__}, not a dict")
    if not saved:
        return {}
    layouts = dict(existing(rule, rule.layout(readable(rule, group), facts_of(p))))
    infos = {info.key: info for info in rule.states if info.shape != "shared"}
    own = {"step", *infos, COMPENSATION, *map(scale_key, infos)}
    count = saved.get("step", group.get("step"))  # Some peers count per group.
    required = [info.key for info in layouts if not info.optional]
    missing = [key for key in required if key not in saved]
    if missing := missing + ["step"] * bool(rule.step and count is None):
        raise ValueError(f"it has the keys {list(saved)}, but lacks {missing}")
    # Users may keep tensors of their own in an entry, but then the rest is ours.
    foreign = [k for k, x in saved.items() if k not in own and isinstance(x, Tensor)]
    if foreign and not familiar:
        raise ValueError(
            f"it has {foreign}, and its group lacks some of {list(rule.defaults)}, "
            f"so another algorithm made it; this one keeps {list(infos)}"
        )

    entry: Entry = {}
    for key, value in saved.items():
        if key not in own or value is None and key not in required:
            entry[key] = _copied(value, p)
        elif key == "step":
            entry[key] = None  # Keeps its place in the order.
        elif key == COMPENSATION and key not in infos:
            entry |= _read_state(StateInfo(COMPENSATION), saved, tuple(p.shape), p, {})
        elif info := infos.get(key):
            known = info in layouts or info.shape != "own"
            shape = stored_shape(info, p, layouts.get(info)) if known else None
            entry |= _read_state(info, saved, shape, p, group)
    storage = step_storage(rule, group)
    if count is not None or storage:
        entry["step"] = _read_step(count, storage or "tensor", p, group)
    return entry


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
        raise TypeError(f"{info.key!r} is a {type(value).__name__}, not a tensor")
    if shape is not None and value.shape != shape:
        raise ValueError(
            f"{info.key!r} has shape {tuple(value.shape)}, but must have {shape}"
        )
    usable = value.dtype is torch.int8 or value.dtype.to_real() in FLOATS
    if not usable or value.is_complex() != (p.is_complex() and info.shape == "param"):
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
            whole, scales = quantize(values.full_tensor().reshape(-1))
            entry = entry | {
                key: distribute_like(whole.view(codes.shape), codes),
                scale_key(key): scales,
            }
    return entry
