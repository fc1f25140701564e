"""Checkpoints of the class that a spec follows, where its layout is not ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .terms import Entry, Group


@dataclass(frozen=True, kw_only=True)
class PeerLayout:
    """A spec's `Peer`, which documents the fields."""

    in_group: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    flat: Sequence[str] = ()
    unused: Sequence[str] = ()
    only: Mapping[str, Any] = field(default_factory=dict)
    outside: Sequence[str] = ()

    def made(self, group: Group, entries: Sequence[Any]) -> bool:
        """Whether the peer saved these, as far as a count in their group shows it."""
        count = group.get(self.in_group.get("step", "step"), {})
        own = any(isinstance(entry, dict) and "step" in entry for entry in entries)
        return not isinstance(count, dict) and not own

    def check(self, settings: Group) -> None:
        for key, value in self.only.items():
            if settings.get(key, value) != value:
                raise ValueError(
                    f"it comes from another class with {key}={settings[key]!r:.60}, "
                    f"and only a run with {key}={value!r} can be continued"
                )

    def group(self, saved: Group) -> Group:
        moved = self.in_group.values()
        return self._renamed({k: x for k, x in saved.items() if k not in moved})

    def entry(self, saved: Entry, group: Group, p: Tensor) -> Entry:
        entry = self._renamed(saved)
        # With no declaration, a count in the group is still taken for the parameter's.
        for ours, theirs in {"step": "step", **self.in_group}.items():
            if not isinstance(group.get(theirs, {}), dict):
                entry.setdefault(ours, group[theirs])
        for key in self.flat:
            value = entry.get(key)
            if isinstance(value, Tensor) and value.shape in ((), (p.numel(),)):
                entry[key] = value.expand(p.numel()).reshape(p.shape)
        return entry

    def _renamed(self, saved: dict[str, Any]) -> dict[str, Any]:
        items = {key: x for key, x in saved.items() if key not in self.unused}
        for ours, theirs in self.names.items():
            if isinstance(theirs, str):
                if not _is_placeholder(value := items.pop(theirs, None)):
                    items[ours] = value
            elif all(part in items for part in theirs):
                items[ours] = tuple(map(items.pop, theirs))
        return items

    def counts(self, entries: Sequence[Entry], export: bool) -> Group:
        """What a saved group needs, or the peer would count from 0 again in silence.

        A new key would keep `torch.distributed.checkpoint` from loading older files, but
        it does not see an empty dict, on which the peer fails.
        """
        if self.in_group.get("step") != "step":
            return {}
        if not export:
            return {"step": {}}
        return {"step": max((int(each.get("step", 0)) for each in entries), default=0)}


def _is_placeholder(value: Any) -> bool:
    return value is None or isinstance(value, Tensor) and not value.is_floating_point()
