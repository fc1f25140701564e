"""Reads a checkpoint into copies that fit this optimizer."""

import copy
from typing import Any

import torch
from torch import Tensor

from .counting import new_step, step_count_kind
from .keywords import CHOOSING_KEYWORDS, KEYWORDS
from .options import check_group, with_numbers
from .rule import Rule, StepCount
from .states import ParamStates
from .terms import Entry, Group, StateInfo, StateShape


@torch.no_grad()
def read_checkpoint(
    rule: Rule, saved: dict[str, Any], live: list[Group]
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
        group = _filled_group(rule, old, current)
        familiar = all(name in old for name in rule.defaults)
        place = f"group {index}"
        try:
            check_group(rule, group)
            for key, p in zip(old["params"], current["params"], strict=True):
                if key in rest:
                    place = f"state of parameter {key!r}"
                    loaded[p] = _read_entry(rule, rest.pop(key), p, group, familiar)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the saved {place} does not fit {rule.name}: {error}"
            ) from None
        groups.append(group)
    return loaded, {**saved, "state": rest, "param_groups": groups}


def _filled_group(rule: Rule, saved: Group, live: Group) -> Group:
    """A saved group with the keys that it lacks. The live `state_dtype` holds."""
    # `maximize` is part of the saved run; the other keywords say how to carry it on.
    keywords = (k for k in KEYWORDS if k not in ("maximize", *CHOOSING_KEYWORDS))
    own = (*rule.defaults, *(info.key for info in rule.shared), *keywords)
    group = {key: live[key] for key in own if key in live}
    # A checkpoint from before a switch existed was made with that switch's default.
    group |= {key: KEYWORDS[key].default for key in rule.group_keys}
    group |= {k: v for k, v in rule.defaults.items() if isinstance(v, bool)}
    group |= {key: value for key, value in saved.items() if key != "state_dtype"}
    return group | dict(rule.group_constants)


def _read_entry(
    rule: Rule, saved: Any, p: Tensor, group: Group, familiar: bool
) -> Entry:
    """One parameter's saved state, or an error that names what does not fit.

    `familiar` says that the saved group had all of this optimizer's hyperparameters.
    """
    if not isinstance(saved, dict):
        raise TypeError(f"it is a {type(saved).__name__}, not a dict")
    if not saved:
        return {}
    states = ParamStates(rule, p, with_numbers(rule, group))
    own = [info for info in rule.states if info.shape is not StateShape.SHARED]
    infos = {info.key: info for info in (*rule.formats.companions, *own)}
    known = {"step", *infos}.union(*map(rule.formats.extra_keys, infos))
    count = saved.get("step", group.get("step"))  # Some peers count per group.
    required = [info.key for info in states.existing if not info.optional]
    missing = [key for key in required if key not in saved]
    if rule.step and count is None:
        missing.append("step")
    if missing:
        raise ValueError(f"it has the keys {list(saved)}, but lacks {missing}")
    # Users may keep tensors of their own in an entry, but then the rest is ours.
    foreign = [k for k, x in saved.items() if k not in known and isinstance(x, Tensor)]
    if foreign and not familiar:
        raise ValueError(
            f"it has {foreign}, and its group lacks some of {list(rule.defaults)}, "
            f"so another algorithm made it; this one keeps {[info.key for info in own]}"
        )

    saved = {k: x.detach() if isinstance(x, Tensor) else x for k, x in saved.items()}
    entry: Entry = {}
    for key, value in saved.items():
        if key not in known or value is None and key not in required:
            entry[key] = _copied_item(value, p)
        elif key == "step":
            entry[key] = None  # Keeps its place in the order.
        elif info := infos.get(key):
            entry |= states.copied(info, saved | _made_whole(states, info, saved))
    kind = step_count_kind(rule, group)
    if count is not None or kind:
        entry["step"] = _read_step(count, kind or StepCount.TENSOR, p, group)
    return entry


def _made_whole(states: ParamStates, info: StateInfo, saved: Entry) -> Entry:
    """A checkpoint's blocks run over the whole tensor, and not over each shard."""
    value, storage = states.checked(info, saved)
    if not storage.blockwise:
        return {}
    return {info.key: states.rule.placement(value).whole(value)}


def _copied_item(value: Any, p: Tensor) -> Any:
    """Someone else's item, which goes where the parameter is, as in torch."""
    if isinstance(value, Tensor):
        return value.to(p.device, copy=True)
    return copy.deepcopy(value)


def _read_step(count: Any, kind: StepCount, p: Tensor, group: Group) -> Tensor | int:
    if isinstance(count, Tensor) and count.is_meta:
        return count.clone()
    try:
        return new_step(float(count or 0), kind, p, group)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"'step' must be one number, not {count!r}") from None
