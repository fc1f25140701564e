"""Remembers the Python objects that a spec was read with, to notice when one changes."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from optgen.language.source import Source


def _likeness(value: Any) -> tuple[Any, ...]:
    """A snapshot of `value`. Two are equal only if a spec would read both values alike."""
    if isinstance(value, FunctionType):
        # A notebook's autoreload keeps the function, and replaces its code.
        return value, value.__code__, repr((value.__defaults__, value.__kwdefaults__))
    if isinstance(value, list | tuple):
        return tuple(map(_likeness, value))
    # An object's own `==` may not give a bool. With the id first, a tuple never asks it.
    return id(value), value


class Dependencies:
    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[Callable[[], Any], tuple[Any, ...]]] = {}

    def on_name(self, source: Source, name: str) -> None:
        self._add((source.function, name), lambda: source.outer_names().get(name))

    def on_attribute(self, owner: Any, name: str) -> None:
        self._add((id(owner), name), lambda: getattr(owner, name, None))

    def _add(self, key: Hashable, fetch: Callable[[], Any]) -> None:
        if key not in self._seen:
            self._seen[key] = fetch, _likeness(fetch())

    def unchanged(self) -> bool:
        return all(_likeness(fetch()) == was for fetch, was in self._seen.values())
