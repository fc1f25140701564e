"""What a parameter's entry in `optimizer.state` must hold, and making it so."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .layouts import overlaps_itself
from .precision import FLOATS, NARROW, Format, compute_dtype
from .quantization import SMALLEST_QUANTIZED, block_count, dequantize, quantize
from .rule import Entry, Facts, Group, Rule, StateInfo, Unsteppable
from .scalars import widest_dtype
from .shards import is_sharded, local, placed_like, placements_of

COMPENSATION = "compensation"
LAST_FLOAT32_STEP = 2**24


def scale_key(key: str) -> str:
    return f"{key}.scale"


def real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def facts_of(p: Tensor) -> Facts:
    if p.is_complex():
        return Facts(shape=torch.Size((*p.shape, 2)), dtype=p.dtype.to_real())
    return Facts(shape=p.shape, dtype=p.dtype)


def rounds_stochastically(group: Group) -> bool:
    return (
        group.get("rounding", "nearest") != "nearest"
        or group.get("state_dtype") is not None
    )


def step_storage(rule: Rule, group: Group) -> str | None:
    """The step is also the counter of stochastic rounding, so that needs it stored."""
    storage = rule.step or ("tensor" if rounds_stochastically(group) else None)
    return "tensor" if storage and group.get("capturable") else storage


def param_format(p: Tensor, group: Group) -> Format:
    rounding = group.get("rounding", "nearest") if p.dtype in NARROW else "nearest"
    return Format(facts_of(p).dtype, rounding != "nearest", rounding == "kahan")


def _asked_dtype(info: StateInfo, group: Group) -> torch.dtype | None:
    asked = group.get("state_dtype")
    return asked.get(info.key) if isinstance(asked, dict) else asked


def state_format(info: StateInfo, tensor: Tensor, group: Group) -> Format:
    dtype = tensor.dtype.to_real()
    chosen = (
        group.get("rounding", "nearest") != "nearest"
        or _asked_dtype(info, group) is not None
    )
    return Format(dtype, dtype is torch.int8 or dtype in NARROW and chosen)


def _default_scalar_dtype() -> torch.dtype:
    return compute_dtype(torch.get_default_dtype())


def state_dtype(info: StateInfo, p: Tensor, group: Group) -> torch.dtype:
    """The dtype in which a state is allocated, and into which it is loaded."""
    own = p.dtype if info.shape == "param" else p.dtype.to_real()
    # A small state costs nothing in float32, and there it cannot stall.
    widened = (
        info.shape == "scalar" or info.shape != "param" and rounds_stochastically(group)
    )
    if info.dtype == "default":
        own = _default_scalar_dtype() if own.is_floating_point else own
    elif info.dtype == "float64":
        own = torch.promote_types(own, widest_dtype(p.device))
    elif info.dtype == "float32" or widened:
        own = torch.promote_types(own, torch.float32)
    asked = _asked_dtype(info, group)
    if asked is None or own.is_complex:
        return own
    sturdy = info.shape == "param" and not info.exact
    if asked is torch.int8:
        return asked if sturdy and p.numel() >= SMALLEST_QUANTIZED else own
    named = isinstance(group["state_dtype"], dict)
    return asked if sturdy or named or asked.itemsize > own.itemsize else own


def working_shape(info: StateInfo, p: Tensor, layout: Any) -> tuple[int, ...]:
    """A state's shape in the equations, where a row or a column keeps its size of 1."""
    if info.shape in ("row", "column"):
        axis = p.ndim - (1 if info.shape == "row" else 2)
        return tuple(1 if d == axis else length for d, length in enumerate(p.shape))
    if info.shape == "own":
        return tuple(map(int, layout))
    return tuple(p.shape) if info.shape == "param" else ()


def stored_shape(info: StateInfo, p: Tensor, layout: Any) -> tuple[int, ...]:
    shape = working_shape(info, p, layout)
    axis = p.ndim - (1 if info.shape == "row" else 2)
    return shape if info.keepdim else tuple(n for d, n in enumerate(shape) if d != axis)


def existing(rule: Rule, layout: tuple[Any, ...]) -> list[tuple[StateInfo, Any]]:
    pairs = zip(rule.states, layout, strict=True)
    return [(info, sizes) for info, sizes in pairs if sizes and info.shape != "shared"]


def new_step(count: float, storage: str, p: Tensor, group: Group) -> Tensor | int:
    if storage == "int":
        return int(count)
    device = p.device if group.get("capturable") else torch.device("cpu")
    dtype = (
        widest_dtype(device) if count >= LAST_FLOAT32_STEP else _default_scalar_dtype()
    )
    return torch.full((), count, dtype=dtype, device=device)


def stored_as(info: StateInfo, values: Tensor, p: Tensor, group: Group) -> Entry:
    """A copy of `values` as the entry's items: one, or two where it is quantised."""
    dtype = state_dtype(info, p, group)
    if info.shape != "param":
        return {info.key: values.to(p.device, dtype, copy=True)}
    if is_sharded(p):
        values = placed_like(values if is_sharded(values) else values.to(p.device), p)
    if dtype is not torch.int8:
        stored = torch.empty_like(p, dtype=dtype)
        local(stored).copy_(local(values))
        return {info.key: stored}
    return _quantized(info.key, local(values).to(p.device), p)


def _quantized(key: str, values: Tensor, p: Tensor) -> Entry:
    codes = torch.empty_like(p, dtype=torch.int8, memory_format=torch.contiguous_format)
    flat_codes, flat_values = local(codes).view(-1), values.reshape(-1)
    scales = torch.empty(
        block_count(len(flat_codes)), dtype=torch.float32, device=p.device
    )
    piece = 1 << 18
    for start in range(0, len(flat_codes), piece):
        part, part_scales = quantize(flat_values[start : start + piece])
        flat_codes[start : start + piece] = part
        scales[block_count(start) : block_count(start + piece)] = part_scales
    return {key: codes, scale_key(key): scales}


def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    """A quantised state as float32, sharded as it is."""
    values = torch.empty_like(
        codes, dtype=torch.float32, memory_format=torch.contiguous_format
    )
    local(values).view(-1).copy_(dequantize(local(codes).reshape(-1), scales))
    return values


def allocate(
    info: StateInfo,
    layout: Any,
    p: Tensor,
    grad: Tensor | None,
    group: Group,
    facts: Facts,
) -> Entry:
    value, dtype = info.init, state_dtype(info, p, group)
    if callable(value):
        weights = real_view(local(p)).to(compute_dtype(p.dtype))
        slope = (
            torch.zeros_like(weights)
            if grad is None
            else real_view(local(grad).to_dense().resolve_conj())
        )
        slope = slope.to(weights.dtype) * facts.grad_factor
        shape = (
            weights.shape if info.shape == "param" else working_shape(info, p, layout)
        )
        try:
            value = _within(value(weights, slope, group, facts), shape)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unsteppable(
                f"shapes do not fit in the `init` of {info.key!r}: {error}"
            ) from error
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=widest_dtype(p.device), device=p.device)
    if dtype is torch.int8:
        return _quantized(
            info.key,
            (
                value.expand(local(p).shape)
                if value.ndim
                else value.as_strided((local(p).numel(),), (0,))
            ),
            p,
        )
    if info.shape == "param":
        stored = torch.empty_like(p, dtype=dtype)
        real_view(local(stored)).copy_(value)
    else:
        stored = torch.empty(
            working_shape(info, p, layout), dtype=dtype, device=p.device
        )
        stored = stored.copy_(value).reshape(stored_shape(info, p, layout))
    return {info.key: stored}


def _within(value: Any, shape: Sequence[int]) -> Any:
    """`value` with no more dimensions than `shape`, to which it must broadcast."""
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    room = (1,) * (value.ndim - len(shape)) + tuple(shape)
    if any(
        size not in (1, room[axis])
        for axis, size in enumerate(value.shape, -value.ndim)
    ):
        raise RuntimeError(f"{tuple(value.shape)} does not broadcast to {tuple(shape)}")
    return value.reshape(value.shape[len(room) - len(shape) :])


def complete(
    rule: Rule, entry: Entry, p: Tensor, grad: Tensor | None, group: Group, facts: Facts
) -> tuple[Entry, frozenset[str]]:
    """What must be put into `entry` before a step, and which states of that are new."""
    changes: Entry = {}
    new = []
    if storage := step_storage(rule, group):
        changes |= _mended_step(entry.get("step"), storage, p, group)
    for info, layout in existing(rule, rule.layout(group, facts)):
        if entry.get(info.key) is None:
            changes |= allocate(info, layout, p, grad, group, facts)
            new.append(info.key)
        else:
            changes |= _mended(info, entry, stored_shape(info, p, layout), p, group)
    if param_format(p, group).kahan:
        info = StateInfo(COMPENSATION, exact=True)
        kept = entry.get(COMPENSATION)
        if kept is None:
            changes[COMPENSATION] = torch.zeros_like(p)
        elif _mended(info, entry, tuple(p.shape), p, {}) or kept.dtype != p.dtype:
            changes |= stored_as(info, kept, p, {})
    return changes, frozenset(new)


def _mended_step(step: Any, storage: str, p: Tensor, group: Group) -> Entry:
    if not isinstance(step, Tensor) or storage == "int":
        fine = storage == "int" and type(step) is int
        return {} if fine else {"step": new_step(float(step or 0), storage, p, group)}
    if step.requires_grad:
        raise RuntimeError(
            "`requires_grad` is not supported for `step` in differentiable mode"
        )
    if step.numel() != 1:
        raise RuntimeError(
            f"state 'step' must be one number, but has shape {tuple(step.shape)}"
        )
    usable = step.ndim == 0 and step.dtype in FLOATS[:2] and not is_sharded(step)
    if group.get("capturable"):
        fine = usable and step.device == p.device
        dtype = step.dtype if usable else torch.float32
        return {} if fine else {"step": local(step).reshape(()).to(p.device, dtype)}
    if (
        usable
        and step.is_cpu
        and (step.dtype is torch.float64 or step.item() < LAST_FLOAT32_STEP)
    ):
        return {}
    return {"step": new_step(step.item(), storage, p, group)}


def _mended(
    info: StateInfo, entry: Entry, shape: tuple[int, ...], p: Tensor, group: Group
) -> Entry:
    """Checks a state that users may have changed. No kernel sees one that fails here."""
    value = entry[info.key]
    if isinstance(value, int | float) and not shape:
        return stored_as(info, torch.tensor(value, dtype=torch.float64), p, group)
    if not isinstance(value, Tensor):
        raise RuntimeError(  # noqa: TRY004 (as torch does, for a state that it cannot use)
            f"state {info.key!r} is a {type(value).__name__}, not a tensor"
        )
    if value.shape != shape:
        raise RuntimeError(
            f"state {info.key!r} has shape {tuple(value.shape)}, but its parameter of "
            f"shape {tuple(p.shape)} needs {shape}"
        )
    like_param = info.shape == "param"
    if value.device != p.device and like_param:
        raise RuntimeError(
            f"state {info.key!r} is on {value.device}, but its parameter is on {p.device}"
        )
    if value.dtype is torch.int8 and like_param and not p.is_complex():
        scales: Any = entry.get(scale_key(info.key))
        check_scales(info.key, scales, local(value).numel())
        fine = (
            scales.dtype is torch.float32
            and scales.device == p.device
            and scales.is_contiguous()
        )
        if fine and value.is_contiguous() and state_dtype(info, p, group) is torch.int8:
            return {}
        return stored_as(
            info, dequantized(value, scales.to(p.device, torch.float32)), p, group
        )
    if (
        value.is_complex() != (p.is_complex() and like_param)
        or value.dtype.to_real() not in FLOATS
    ):
        raise RuntimeError(
            f"state {info.key!r} is {value.dtype}, which does not fit a {p.dtype} parameter"
        )
    misplaced = (
        like_param and is_sharded(p) and placements_of(value) != placements_of(p)
    )
    unusable = (
        value.layout is not torch.strided
        or overlaps_itself(value)
        or value.device != p.device
    )
    if misplaced or unusable or state_dtype(info, p, group) is torch.int8:
        return stored_as(info, value.to_dense(), p, group)
    return {}


def check_scales(key: str, scales: Any, numel: int) -> None:
    if not isinstance(scales, Tensor) or scales.shape != (block_count(numel),):
        raise RuntimeError(
            f"the int8 state {key!r} needs {block_count(numel)} scales under {scale_key(key)!r}"
        )
