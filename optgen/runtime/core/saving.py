"""Turns what torch would save into a checkpoint."""

import itertools
from typing import Any

from torch import Tensor

from .engine import Engine
from .operands import PARAM
from .placement import UNSHARDED
from .plain_data import plain
from .rule import Rule
from .storage import Storage
from .terms import Entry, Group


def write_checkpoint(
    engine: Engine, saved: dict[str, Any], live: list[Group], dequantize: bool
) -> None:
    """Replaces the groups and entries of `saved`. Every rank must call this."""
    rule, positions = engine.rule, itertools.count()
    states, groups = dict(saved["state"]), plain(saved["param_groups"])
    for group, current in zip(groups, live, strict=True):
        entries = []
        for key, p in zip(group["params"], current["params"], strict=True):
            batch = engine.routes.get(next(positions))
            if isinstance(entry := states.get(key), dict):
                entry = engine.dealer.whole(p, entry) if engine.dealer else entry
                if batch:
                    storage = rule.formats.for_parameter(p, current)
                    entry = _in_use(rule, entry, storage, batch.traits.storages[PARAM])
                states[key] = _saved_entry(rule, entry, dequantize)
                entries.append(states[key])
        group |= rule.peer.counts(entries, dequantize)
    saved.update(state=states, param_groups=groups)


def _in_use(rule: Rule, entry: Entry, *storages: Storage | None) -> Entry:
    """Without what a storage other than these kept of the weight. Steps have passed it
    over since, but loading would add it in."""
    kept = [x.extra_key("") for x in storages if x] + [info.key for info in rule.states]
    stale = {info.key for info in rule.formats.companions}.difference(kept)
    if stale.isdisjoint(entry):
        return entry
    return {key: value for key, value in entry.items() if key not in stale}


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
