"""Reads a checkpoint into copies that fit this optimizer."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .counting import new_step, step_count_kind
from .folding import Fold, fold_of
from .keywords import CHOOSING_KEYWORDS, KEYWORDS
from .options import check_group, with_numbers
from .plain_data import restored
from .rule import Rule, StepCount
from .states import ParamStates
from .storage import NARROW
from .terms import Entry, Group, StateInfo, StateShape


@torch.no_grad()
def read_checkpoint(
    rule: Rule, saved: dict[str, Any], live: list[Group]
) -> tuple[dict[Any, Entry], list[Fold], dict[str, Any]]:
    """The parameters' entries, what must go into the weights, and the rest, for torch."""
    for key in ("state", "param_groups"):
        if key not in saved:
            raise ValueError(
                f"the checkpoint has no {key!r}; its keys are {list(saved)}"
            )
    olds = saved["param_groups"]
    if [len(g["params"]) for g in olds] != [len(g["params"]) for g in live]:
        return {}, [], saved  # torch refuses it, in its own words.
    loaded: dict[Any, Entry] = {}
    groups, folds = [], []
    rest = matched_states(saved, [info.key for info in rule.states])
    for index, (old, current) in enumerate(zip(olds, live, strict=True)):
        pairs = zip(old["params"], current["params"], strict=True)
        found = {key: (p, rest.pop(key)) for key, p in pairs if key in rest}
        by_peer = rule.peer.made(old, [entry for _, entry in found.values()])
        own = rule.peer.group(old)
        familiar = rule.defaults.keys() <= {*own, *rule.optional}
        place = f"group {index}"
        try:
            entries = {
                key: _in_our_layout(rule, entry, old, p)
                for key, (p, entry) in found.items()
            }
            own = rule.formats.implied(rule.states, entries.values()) | own
            group = _filled_group(rule, own, current, by_peer)
            # A hyperparameter of ours is restricted only in a run of the peer.
            foreign = {k: x for k, x in old.items() if k not in rule.defaults}
            rule.peer.check(group if by_peer else foreign)
            check_group(rule, group)
            for key, entry in entries.items():
                place, p = f"state of parameter {key!r}", found[key][0]
                states = ParamStates(rule, p, with_numbers(rule, group))
                spare = {i: entry.pop(i.key) for i in _spare_companions(states, entry)}
                loaded[p] = _read_entry(states, entry, familiar, by_peer)
                for info, value in spare.items():
                    folds.append(fold_of(states, info, value, loaded[p], len(loaded)))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the saved {place} does not fit {rule.name}: {error}"
            ) from None
        groups.append(group)
    return loaded, folds, {**saved, "state": rest, "param_groups": groups}


def matched_states(saved: dict[str, Any], state_keys: Collection[str]) -> Entry:
    """The saved states under their groups' keys, which JSON turns into strings. Someone
    else's items may stand beside them, but no states of an unknown parameter."""
    own = {str(key): key for group in saved["param_groups"] for key in group["params"]}
    states = {own.get(str(key), key): entry for key, entry in saved["state"].items()}
    if len(states) < len(saved["state"]):
        raise ValueError("the checkpoint has two states for one parameter")
    for key, entry in states.items():
        if str(key) in own or not isinstance(entry, dict) or not entry:
            continue
        if str(key).isdigit() or not entry.keys().isdisjoint(state_keys):
            raise ValueError(
                f"the checkpoint has states under {key!r}, which is in no group's 'params'"
            )
    return states


def _in_our_layout(rule: Rule, saved: Any, group: Group, p: Tensor) -> Entry:
    if not isinstance(saved, dict):
        raise TypeError(f"a parameter's state is a {type(saved).__name__}, not a dict")
    rule.formats.check_saved(rule.like_param, saved, group)
    own = {info.key for info in rule.states}
    rule.peer.check({key: x for key, x in saved.items() if key not in own})
    entry = rule.peer.entry(saved, group, p) if saved else {}
    return entry | rule.formats.unpacked(rule.like_param, entry)


def _filled_group(rule: Rule, saved: Group, live: Group, by_peer: bool) -> Group:
    """A saved group with the keys that it lacks, and the live memory settings."""
    # `maximize` is part of the saved run; the other keywords say how to carry it on.
    keywords = (k for k in KEYWORDS if k not in ("maximize", *CHOOSING_KEYWORDS))
    own = (*rule.defaults, *(info.key for info in rule.shared), *keywords)
    group = {key: live[key] for key in own if key in live}
    # A checkpoint from before a switch existed was made with that switch's default.
    switches = {key: KEYWORDS[key].default for key in rule.group_keys}
    switches |= {k: v for k, v in rule.defaults.items() if isinstance(v, bool)}
    outside = switches if by_peer else rule.peer.outside
    switches |= {key: live[key] for key in outside if key in live}
    group |= switches | {key: x for key, x in saved.items() if key != "state_dtype"}
    for key, value in live.items():
        if key == "rounding":
            group[key] = value
        elif key in saved and key not in ("params", "state_dtype"):
            group[key] = restored(saved[key], value)
    return group | dict(rule.group_constants)


def _spare_companions(states: ParamStates, entry: Entry) -> list[StateInfo]:
    """The saved parts of the weight that its storage here does not keep."""
    companions = [
        i for i in states.rule.formats.companions if entry.get(i.key) is not None
    ]
    # One in the other 16-bit dtype completes weights with another last place.
    others = set(NARROW) - {states.p.dtype}
    return [
        info
        for info in companions
        if all(info.key != own.key for own in states.rule.states)
        and (
            info.key != states.storage.extra_key("")
            or info.dtype is None
            and getattr(entry[info.key], "dtype", None) in others
        )
    ]


def _read_entry(
    states: ParamStates, saved: Entry, familiar: bool, by_peer: bool
) -> Entry:
    """One parameter's saved state, or an error that names what does not fit.

    `familiar` says that the saved group had all of this optimizer's hyperparameters.
    """
    if not saved:
        return {}
    rule, p, group = states.rule, states.p, states.group
    own = [info for info in rule.states if info.shape is not StateShape.SHARED]
    infos = {info.key: info for info in (*rule.formats.companions, *own)}
    known = {"step", *infos}.union(*map(rule.formats.extra_keys, infos))
    count = saved.get("step")
    # We allocate a state when its switch is turned on. A peer keeps it in another form.
    required = [info.key for info in states.existing if by_peer or not info.optional]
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
