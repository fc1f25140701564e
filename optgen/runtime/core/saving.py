"""Turns what torch would save into a checkpoint."""

from typing import Any

from torch import Tensor

from .placement import UNSHARDED
from .plain_data import plain
from .rule import Rule
from .terms import Entry


def write_checkpoint(rule: Rule, saved: dict[str, Any], dequantize: bool) -> None:
    """Replaces the groups and entries of `saved`. Every rank must call this."""
    states, groups = dict(saved["state"]), plain(saved["param_groups"])
    for group in groups:
        keys = [key for key in group["params"] if isinstance(states.get(key), dict)]
        entries = [_saved_entry(rule, states[key], dequantize) for key in keys]
        states.update(zip(keys, entries, strict=True))
        group |= rule.peer.counts(entries, dequantize)
    saved.update(state=states, param_groups=groups)


def _saved_entry(rule: Rule, entry: Entry, dequantize: bool) -> Entry:
    if unpacked := rule.formats.unpacked(rule.like_param, entry):
        entry = entry | unpacked
    for info in rule.like_param:
        key, state = info.key, entry.get(info.key)
        storage = isinstance(state, Tensor) and rule.formats.of_tensor(info, state, {})
        if not storage or not storage.blockwise:
            continue
        at = rule.placement(entry[key])
        if dequantize:
            entry = entry | {key: storage.values(key, entry, at)}
            entry = {k: x for k, x in entry.items() if k != storage.extra_key(key)}
            continue
        if at.sharded:
            # With the blocks laid over the whole tensor, any number of ranks can load it.
            whole = at.whole(storage.values(key, entry, at))
            items = storage.allocate(key, whole, whole, UNSHARDED)
            entry = entry | items | {key: at.place(items[key])}
        entry = entry | {key: rule.formats.packed(entry[key])}
    return entry
