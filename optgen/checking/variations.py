"""The cases that lie one change away from a given one."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from optgen.checking.admission import shapes_around
from optgen.checking.cases import Case
from optgen.checking.roles import SIZE, TIME
from optgen.checking.settings import Space

_ODD_SHAPES = ((70, 3), (3, 70), (4, 5), (5, 4), (1,), (1, 1), (5, 1), (2, 1, 3, 2, 2))
_LATE_STEPS = (30, 100, 1000, 10**4, 10**5, 10**7)
_LAST_STEP = 2**24 - 16
"""torch's float32 step count stops just after this."""
_LONGEST_RUN = 1200
"""Steps that a foreign class is taken through, whose count cannot be made to jump."""
_DATA: tuple[dict[str, Any], ...] = (
    {"zeros": 0.3, "zero_steps": (1, 4)},
    {"turns": True, "spike_steps": (4,), "noise": 0.1},
    {"gradients": 1e-3, "noise": 3.0},
    {"weights": 0.0},
    {"weights": 1e3},
    {"gradients": 1e3, "weights": 1e-3},
    {"gradients": 1e-6},
)


def switched(
    case: Case, space: Space, names: Collection[str] | None = None
) -> Iterator[Case]:
    for changes in space.switches(case.settings):
        if names is None or changes[0].name in names:
            if settings := space.turned(case.settings, changes):
                yield case.but(settings=settings)


def at_edges(case: Case, space: Space, names: Collection[str]) -> Iterator[Case]:
    for change in space.edges(case.settings):
        if change.name in names:
            yield case.but(settings=change.of(case.settings))


def with_one_number_zero(case: Case, space: Space) -> Iterator[Case]:
    changes = (change for change in space.edges(case.settings) if change.value == 0)
    return (case.but(settings=change.of(case.settings)) for change in changes)


def with_other_data(case: Case, may_be_sparse: bool) -> Iterator[Case]:
    for changes in (*_DATA, {"sparse": True}) if may_be_sparse else _DATA:
        yield case.but(data=dataclasses.replace(case.data, **changes))


def marks(numbers: Iterable[float], source: str) -> set[int]:
    """Step counts or sizes on both sides of the numbers that they are held against."""
    near = (-1, 0, 1, 2) if source == TIME else (-1, 0, 1)
    found = {int(x) + step for x in numbers if 0 < x < math.inf for step in near}
    return {mark for mark in found if mark > (1 if source == SIZE else 3)}


def later(case: Case, counts: set[int], can_jump: bool) -> Iterator[Case]:
    """The shortest first, as a class that cannot jump must take every step."""
    for limit in (30, _LAST_STEP) if can_jump else (30, 300, _LONGEST_RUN):
        late = [count for count in (*counts, *_LATE_STEPS) if count <= limit]
        yield case.with_counts([*case.counts[:3], *late])


def in_other_shapes(
    case: Case, sizes: Iterable[int], has_matrices: bool
) -> Iterator[Case]:
    short = case.with_counts(case.counts[:3] + case.counts[7:]).but(gaps=False)
    yield short.but(shapes=_ODD_SHAPES)
    for size in sizes:
        for shape in shapes_around(size, has_matrices):
            yield short.but(shapes=[shape])
