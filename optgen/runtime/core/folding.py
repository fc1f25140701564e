"""Moves a saved part of a weight, which the parameter's storage does not keep, into it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from .states import ParamStates
from .storage import NARROW, compute_dtype
from .terms import Entry, StateInfo

Fold = Callable[[], None]
_waiting: ContextVar[list[Fold] | None] = ContextVar("waiting", default=None)


@contextlib.contextmanager
def folding_at_end() -> Iterator[list[Fold]]:
    """A list of folds, which run once the outermost of these blocks has succeeded."""
    if (folds := _waiting.get()) is not None:
        yield folds
        return
    token = _waiting.set(folds := [])
    try:
        yield folds
    finally:
        _waiting.reset(token)
    for fold in folds:
        fold()


def fold_of(
    states: ParamStates, info: StateInfo, saved: Tensor, entry: Entry, position: int
) -> Fold:
    """Checks the saved companion now. The result changes the weight, and its `entry`."""
    rule, p, at, target = states.rule, states.p, states.placement, states.storage
    if not isinstance(saved, Tensor) or saved.shape != p.shape:
        raise ValueError(f"{info.key!r} must be a tensor of shape {tuple(p.shape)}")
    source = rule.formats.for_companion(info, saved.dtype)
    narrow = source.dtype
    if not (at.sharded and rule.placement(saved).sharded):
        saved = rule.placement(saved).whole(saved).to(p.device)
    extra = at.local(at.place(saved)).reshape(-1)

    @torch.no_grad()
    def fold() -> None:
        data = at.local(p)
        flat = data.reshape(-1)
        # The saved weights fit the narrow dtype. Ones that are yet to be loaded do not.
        wide = p.dtype not in NARROW and not p.is_meta
        if wide and (flat - flat.to(narrow)).abs().gt(0).any():
            warnings.warn(
                f"the saved {info.key!r} is dropped, as the weights are not the "
                f"{narrow} ones that it belongs to; load the model's first",
                stacklevel=2,
            )
            return
        value = source.decode(flat, extra, compute_dtype(p.dtype))
        # Counted backwards, so that it draws other random bits than any step.
        step = -1.0 - (0 if p.is_meta else float(entry.get("step", 0)))
        key = rule.formats.random_keys(states.group, step, position, at.offset())
        stored, rest = target.encode(value, target.first_counter(key, 0))
        data.copy_(stored.view(data.shape))
        if rest is not None and (extra_key := target.extra_key("")):
            dtype = p.dtype if rest.is_floating_point() else rest.dtype
            entry[extra_key] = torch.empty_like(p, dtype=dtype)
            at.local(entry[extra_key]).copy_(rest.view(data.shape))

    return fold
