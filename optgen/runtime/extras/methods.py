"""A spec's own methods, such as `train()` and `eval()`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.operands import GRAD, PARAM
from ..core.optimizer import CoreOptimizer, rule_of
from ..core.options import with_numbers
from ..core.states import ParamStates
from ..core.storage import NARROW, Storage
from ..core.strides import real_view
from ..core.terms import Entry, facts_of
from .working_copies import working_copies

_REMAINDER, _ASIDE = "weight_remainder", "weight_aside"


@torch.no_grad()
def apply_method(
    optimizer: CoreOptimizer, function: Callable[..., Any], modes: Mapping[str, bool]
) -> None:
    """Runs `function` on each parameter that has taken a step, and sets the `modes`."""
    rule, position = rule_of(optimizer), 0
    for group in optimizer.param_groups:
        for p in dict.fromkeys(group["params"]):
            if entry := optimizer.state.get(p):
                count = 0.0 if group.get("capturable") else float(entry.get("step", 0))
                numbers = with_numbers(rule, group, p.device)
                states = ParamStates(rule, p, numbers, facts_of(p)._replace(step=count))
                changes, new = states.missing(entry, None)
                if not new:
                    entry.update(changes)
                    _apply_to(states, entry, function, position)
            position += 1
        group.update(modes)


def _apply_to(
    states: ParamStates, entry: Entry, function: Callable[..., Any], position: int
) -> None:
    rule, group, local = states.rule, states.group, states.placement.local
    weights, values = working_copies(states, entry, local)
    if (remainder := entry.pop(_REMAINDER, None)) is not None:
        # One beyond a weight's last place was kept for an earlier weight.
        rest, limits = real_view(local(remainder)), torch.finfo(states.p.dtype)
        fits = rest.abs() <= limits.eps * weights.abs().clamp(min=limits.tiny)
        weights = torch.where(fits, weights + rest, weights)
    new_weights, *new_values = function(group, states.facts, weights, *values)
    # Counted backwards, so that a method draws other random bits than any step.
    step, offset = -1 - states.facts.step, states.placement.offset()
    random_key = rule.formats.random_keys(group, step, position, offset)

    def write(index: int, key: str, storage: Storage, value: Tensor) -> None:
        data = real_view(local(entry[key] if key else states.p))
        counter = storage.first_counter(random_key, index)
        stored, rest = storage.encode(value.expand(data.shape).reshape(-1), counter)
        data.copy_(stored.view(data.shape))
        if rest is not None and (extra_key := storage.extra_key(key)):
            local(entry[extra_key]).copy_(rest.view(local(entry[extra_key]).shape))

    moves_in = states.p.dtype in NARROW and any(new_weights is x for x in values)
    if new_weights is not weights:
        kept = entry.pop(_ASIDE, None)
        is_kahan = moves_in and states.storage.rounding == "kahan"
        if is_kahan and kept is None:
            entry[_ASIDE] = states.p.detach().clone()
        write(PARAM, "", states.storage, new_weights)
        if is_kahan and kept is not None:
            _break_ties(states, entry, local(kept), new_weights)
    elif remainder is not None:
        entry[_REMAINDER] = remainder
    if moves_in:
        _keep_remainder(states, entry, new_weights)
    changed = zip(rule.like_param, values, new_values, strict=False)
    for index, (info, old, new) in enumerate(changed, GRAD):
        if old is not None and new is not old:
            write(index, info.key, states.checked(info, entry)[1], new)


def _break_ties(states: ParamStates, entry: Entry, kept: Tensor, moved: Tensor) -> None:
    """A weight and its compensation may add up to a tie. When that sum comes back from a
    state, it rounds to the weight that was `kept` aside, and not to the even one."""
    local, key = states.placement.local, states.storage.extra_key("") or ""
    p, compensation = local(states.p), local(entry[key])
    tied = (moved - kept).abs() == (moved - p).abs()
    p.copy_(torch.where(tied, kept, p))
    compensation.copy_(torch.where(tied, moved - kept, compensation))


def _keep_remainder(states: ParamStates, entry: Entry, moved: Tensor) -> None:
    """What 16-bit weights cannot hold of a state that was moved into them, as an average
    is for evaluation, waits in the entry until a method moves it back."""
    local, extra_key = states.placement.local, states.storage.extra_key("")
    extra = local(entry[extra_key]) if extra_key else None
    lost = moved - states.storage.decode(local(states.p), extra, moved.dtype)
    # Every rank must keep the same keys.
    anywhere = states.placement.whole if states.placement.sharded else torch.as_tensor
    remainder = torch.zeros_like(states.p, dtype=moved.dtype)
    local(remainder).copy_(lost.nan_to_num(0, 0, 0))
    if remainder.is_meta or anywhere(remainder.any()):
        entry[_REMAINDER] = remainder
