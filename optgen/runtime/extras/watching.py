"""Finds the first value of a dry run that is not finite."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..core.scalars import Value, both

NonFiniteKind = Literal[
    "hyperparameter",
    "weights",
    "state",
    "gradient",
    "input",
    "equation",
    "storing",
    "sum",
]
"""Causes stand before their effects: bad weights make a bad gradient."""
_PLACES = {
    "hyperparameter": "in the hyperparameter `{}`",
    "weights": "in the weights, before the step",
    "state": "in the state `{}`, before the step",
    "gradient": "in the gradient",
    "input": "in the input `{}`",
    "equation": "in `{}`",
    "sum": "from the sum over parameters in `{}`",
}


class NonFinite(NamedTuple):
    """Where the first NaN or infinity of one parameter's step arose."""

    kind: NonFiniteKind
    """With "sum", it came from a sum over parameters to which this one gave a finite part."""
    value: float
    """NaN if there is any; else infinity, whatever its sign."""
    name: str = ""
    """The equation's text, or the key of the state, input or hyperparameter."""
    rounds: tuple[int, ...] = ()
    """The round of each loop around the equation, from the outside in, counted from 1."""
    dtype: str = ""
    """That in which the value could not be stored."""

    def __str__(self) -> str:
        if self.kind == "storing":
            what = f"`{self.name}`" if self.name else "the weights"
            return f"overflow on storing {what} in {self.dtype}"
        value = "NaN" if math.isnan(self.value) else "inf"
        rounds = " of ".join(f"round {number}" for number in reversed(self.rounds))
        text = f"{value} {_PLACES[self.kind].format(self.name)}"
        return f"{text}, in {rounds}" if rounds else text


def nonfinite_in(value: Value, active: Value = True, unbounded: bool = False) -> float:
    """NaN or infinity, if `value` holds one where it is `active`; else 0. One that is
    `unbounded` may hold infinities."""
    if isinstance(value, tuple | list):
        return sum(nonfinite_in(part, active, unbounded) for part in value)
    if isinstance(value, float):
        if math.isfinite(value):
            return 0.0
        value = torch.tensor(value, device="cpu")
    # A finite sum settles it in one pass, with no temporary.
    if not isinstance(value, Tensor) or value.sum().isfinite():
        return 0.0
    if holds_anywhere(both(active, value.isnan())):
        return math.nan
    infinite = not unbounded and holds_anywhere(both(active, value.isinf()))
    return math.inf if infinite else 0.0


def holds_anywhere(test: Value) -> bool:
    return bool(test.any() if isinstance(test, Tensor) else test)


class Watcher:
    """What a generated trace shows its equations to. This one looks at none of them."""

    def __call__(
        self,
        name: str,
        equation: str,
        value: Value,
        active: Value = True,
        *,
        rounds: tuple[int, ...] = (),
        used: Value = True,
        unbounded: bool = False,
    ) -> None:
        """`rounds` has a 0 for each counted loop, whose round only `loop` knows."""

    def loop(self, count: int, active: Value = True) -> Iterator[int]:
        return iter(range(count))

    def total(self, equation: str, share: Value, active: Value, total: Value) -> None:
        """A sum over parameters, with this parameter's part of it."""

    def begin(self) -> None:
        """The equations start, or start again on further elements of the parameter."""


class NonFiniteWatcher(Watcher):
    """With `keep`, it also lists each equation that runs, as its name, text and value."""

    def __init__(self, keep: bool = False) -> None:
        self.found: NonFinite | None = None
        self.kept: list[tuple[str, str, Value]] = []
        self._keep, self._turn, self._turn_found = keep, 0, math.inf
        self._rounds: list[int] = []
        self._active: Value = True

    def begin(self) -> None:
        self._turn = 0

    def __call__(
        self,
        name: str,
        equation: str,
        value: Value,
        active: Value = True,
        *,
        rounds: tuple[int, ...] = (),
        used: Value = True,
        unbounded: bool = False,
    ) -> None:
        self._turn += 1
        active = both(self._active, active)
        if not holds_anywhere(active):
            return
        if self._keep:
            self.kept.append((name, equation, value))
        may_be_first = self._turn < self._turn_found and holds_anywhere(used)
        if may_be_first and (bad := nonfinite_in(value, active, unbounded)):
            counted = iter(self._rounds)
            rounds = tuple(number or next(counted) for number in rounds)
            self._note(NonFinite("equation", bad, equation, rounds))

    def loop(self, count: int, active: Value = True) -> Iterator[int]:
        rounds, outside = self._rounds, self._active
        self._active = both(outside, active)
        for index in range(count):
            self._rounds = [*rounds, index + 1]
            yield index
        self._rounds, self._active = rounds, outside

    def total(self, equation: str, share: Value, active: Value, total: Value) -> None:
        self._turn += 1
        if self._turn < self._turn_found and (bad := nonfinite_in(total, active)):
            own = nonfinite_in(share, active)
            self._note(NonFinite("equation" if own else "sum", own or bad, equation))

    def _note(self, found: NonFinite) -> None:
        self.found, self._turn_found = found, self._turn
