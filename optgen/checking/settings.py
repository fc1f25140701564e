"""The values to try for a spec's hyperparameters."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from optgen.checking.cases import Settings
from optgen.checking.reference import declared_settings
from optgen.checking.reference_math import is_number
from optgen.checking.roles import SIZE, Roles
from optgen.language.program import REQUIRED, SEED, Program

_SMALL = (0.07, 0.13, 0.05, 0.11, 0.17, 0.09, 0.19, 0.06)
_NEAR_ONE = (0.71, 0.83, 0.62, 0.77, 0.88, 0.66)
_COUNTS = (3, 4, 2, 5)
_SEED = 2**40 + 7
"""Wider than 32 bits, as torch's own seeds are."""


class Change(NamedTuple):
    """Another value for a hyperparameter, or for one part of a tuple."""

    name: str
    value: Any
    part: int | None = None

    def of(self, settings: Settings) -> Settings:
        if self.part is None:
            return settings | {self.name: self.value}
        whole = settings[self.name]
        if not isinstance(whole, tuple) or self.part >= len(whole):
            return settings
        parts = (*whole[: self.part], self.value, *whole[self.part + 1 :])
        return settings | {self.name: parts}


def _short(value: float) -> float:
    """Few digits, for the reader of a report."""
    return float(f"{value:.4g}")


class Space:
    """Every setting here has a value for each hyperparameter, and for `maximize`.

    Args:
        allowed: Whether the asserts allow some settings.
        pinned: Values that never change.

    Attributes:
        defaults: The defaults, with the pinned values and ones for those without any.
    """

    def __init__(
        self, program: Program, allowed: Callable[[Settings], bool], pinned: Settings
    ) -> None:
        self.allowed, self.roles = allowed, Roles(program)
        self.declared = declared_settings(program)
        pinned = {SEED: _SEED} | pinned if program.draws else pinned
        self.free = [name for name in self.declared if name not in pinned]
        self.defaults = self._with_required(self.declared | pinned)

    def _with_required(self, settings: Settings) -> Settings:
        names = [name for name, value in settings.items() if value is REQUIRED]
        tries = itertools.product(*map(self._for_required, names))
        candidates = [
            settings | dict(zip(names, values, strict=True))
            for values in itertools.islice(tries, 2000)
        ]
        return (
            next(filter(self.allowed, candidates), candidates[0]) if names else settings
        )

    def _for_required(self, name: str) -> list[Any]:
        if length := self.roles.lengths.get(name):
            return [each[:length] for each in (_NEAR_ONE, _SMALL, _COUNTS)]
        named = [value for value in self.roles.options[name] if value is not None]
        # Values just inside the bounds that the asserts name.
        bounds = sorted(x for x in self.roles.constants if math.isfinite(x))
        inside: list[float] = [
            int(x) + step for x in bounds if x % 1 == 0 for step in (1, 0, -1)
        ]
        inside += [_short((a + b) / 2) for a, b in itertools.pairwise(bounds)]
        counts = _COUNTS if self.roles.is_whole(name) else ()
        return [*named, *counts, 1e-2, 0.5, 2, *inside, 64, (0.9, 0.99)]

    def changed(self, settings: Settings) -> Settings:
        """The part of `settings` that a constructor must be told."""
        return {
            name: value
            for name, value in settings.items()
            if (type(value), value) != (type(self.declared[name]), self.declared[name])
        }

    def is_count(self, name: str) -> bool:
        value = self.defaults[name]
        is_whole = value is None or is_number(value) and value % 1 == 0
        return is_whole and self.roles.is_whole(name)

    def _numbers(self, settings: Settings) -> Iterator[tuple[str, int | None, Any]]:
        """Each number, or part of a tuple, that may change."""
        for name in self.free:
            value = settings[name]
            parts: Iterable[tuple[int | None, Any]] = [(None, value)]
            if isinstance(value, tuple):
                parts = enumerate(value)
            yield from ((name, part, x) for part, x in parts if is_number(x))

    def _plain_to_see(self, name: str, value: Any, turn: int) -> list[Any]:
        """Values at which a term is neither lost in the others, nor equal to another."""
        small, near_one, counts = (
            pool[turn % len(pool) :] + pool[: turn % len(pool)]
            for pool in (_SMALL, _NEAR_ONE, _COUNTS)
        )
        if self.is_count(name):
            return [count for count in (*counts, 8, 16, 64) if count != value]
        if value is None:
            return [_short(near_one[0] - 0.04), small[0], counts[0]]
        share = 0.01 + 0.005 * (turn % 5)
        above, below = (_short(value * (1 + each)) for each in (share, -share))
        if 0 <= value < 0.5:
            return [*small[:3], above, *counts]
        if 0.5 <= value < 1:
            return [*near_one[:3], below]
        if math.isinf(value):
            return [math.copysign(1.7, value)]
        near = [_short(1.3 + small[0]), near_one[0]] if value == 1 else [above, below]
        return [*near, value + 1]

    def _first_allowed(self, settings: Settings, changes: Iterable[Change]) -> Settings:
        return next(
            filter(self.allowed, (each.of(settings) for each in changes)), settings
        )

    def loud(self, start: int = 0) -> Settings:
        """The defaults' switches, with numbers that make each term count. Each `start`
        gives other numbers."""
        settings = self.defaults
        for turn, (name, part, value) in enumerate(self._numbers(settings), start):
            # A small limit on sizes would turn the spec's main path off.
            if self.roles.limits.get(name) != SIZE or value < 8:
                values = self._plain_to_see(name, value, turn)
                settings = self._first_allowed(
                    settings, (Change(name, x, part) for x in values)
                )
        return settings

    def loud_where_untested(self) -> Settings:
        """Loud numbers, but the defaults for those that a test reads."""
        tested = self.roles.tested & self.defaults.keys()
        return self.loud() | {name: self.defaults[name] for name in tested}

    def for_second_group(self) -> Settings:
        """Other loud numbers, for those that go into nothing that the groups share."""
        first, second = self.loud(), self.loud(start=3)
        own = {
            name: value
            for name, value in second.items()
            if value != first[name] and not self.is_count(name)
            if name not in self.roles.with_totals
        }
        return own if self.allowed(first | own) else {}

    def switches(self, settings: Settings) -> Iterator[list[Change]]:
        """What may choose another arm. Of each list, the first that is allowed will do."""
        for turn, name in enumerate(self.free):
            value = settings[name]
            if isinstance(value, bool):
                yield [Change(name, not value)]
                continue
            options = [x for x in self.roles.options[name] if x != value]
            if isinstance(value, tuple):
                for unset in (index for index, x in enumerate(value) if x is None):
                    yield [Change(name, x, unset) for x in _SMALL[:2]]
                if None in value or name in self.roles.lengths:
                    options = []
            yield from ([Change(name, option)] for option in options)
            if value is None and name in self.roles.lengths:
                yield [Change(name, _NEAR_ONE[2:][: self.roles.lengths[name]])]
            elif value is None and not any(isinstance(x, str) for x in options):
                yield [Change(name, x) for x in self._plain_to_see(name, value, turn)]
        for turn, (name, part, value) in enumerate(self._numbers(settings)):
            if value == 0 or self.is_count(name) and value > max(_COUNTS):
                yield [
                    Change(name, x, part) for x in self._plain_to_see(name, value, turn)
                ]
            if value != 0 and name in self.roles.turned_off_by_zero:
                yield [Change(name, type(value)(0), part)]

    def edits(self, settings: Settings) -> list[Settings]:
        """0 and 1 for each number that 0 turns off, to be given in mid-run."""
        found = []
        for name, part, value in self._numbers(settings):
            if name in self.roles.turned_off_by_zero and not self.is_count(name):
                edited = (
                    Change(name, x, part).of(settings) for x in (1.0, 0.0) if x != value
                )
                found += [{name: each[name]} for each in edited if self.allowed(each)]
        return found

    def edges(self, settings: Settings) -> Iterator[Change]:
        """Values at and beyond the thresholds that tests are likely to have."""
        for name, part, value in self._numbers(settings):
            values: list[Any] = [0, 1, 2, 6, value + 1]
            if not self.is_count(name):
                scaled = (_short(value * x) for x in (1e-3, 1e-2, 30))
                values = [*scaled, 0.3, 0.97, 1.0, 0.0]
            yield from (Change(name, x, part) for x in values if x != value)

    def turned(self, settings: Settings, changes: list[Change]) -> Settings | None:
        """`settings` after one of `changes`. One that is not allowed alone, as Nesterov
        without momentum, gets a companion or two."""
        if (alone := self._first_allowed(settings, changes)) is not settings:
            return alone
        name, wanted = changes[0].name, changes[0].of(settings)
        others = [each[0] for each in self.switches(settings) if each[0].name != name]
        others += [
            Change(other, self.defaults[other])
            for other in self.free
            if other != name and settings[other] != self.defaults[other]
        ]
        pairs = itertools.islice(itertools.combinations(others, 2), 50)
        candidates = itertools.chain(
            (other.of(wanted) for other in others),
            (a.of(b.of(wanted)) for a, b in pairs),
        )
        return next(filter(self.allowed, candidates), None)

    def combinations(self, settings: Settings, count: int, seed: int) -> list[Settings]:
        """A seeded sample, each with about half of the switches turned."""
        chance, switches = random.Random(seed), list(self.switches(settings))
        found: list[Settings] = []
        for _ in range(4 * count):
            mixed = settings
            for changes in chance.sample(switches, (len(switches) + 1) // 2):
                # With no step there would be nothing to see.
                if changes[0].name != "lr":
                    mixed = self._first_allowed(mixed, changes)
            if mixed != settings and mixed not in found:
                found.append(mixed)
            if len(found) == count:
                break
        return found
