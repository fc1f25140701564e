"""The search for an entrant's best rate, which is the same for all."""

import math
from collections.abc import Callable

_DECADE = 4
"""Rates lie on a grid with this many points to a factor of 10."""
WIDENINGS = 3
LEAST_RATES = 7
"""Three a decade apart, and two more for each halving of the gap."""


def best_rate(centre: float, loss_at: Callable[[float], float]) -> float | None:
    """None if no rate gives a finite loss."""
    losses: dict[int, float] = {}

    def rate(place: int) -> float:
        return float(f"{centre * 10 ** (place / _DECADE):.3g}") if place else centre

    def visit(*places: int) -> int:
        losses.update({place: loss_at(rate(place)) for place in places})
        if min(losses.values()) == math.inf:
            return min(losses)
        # Where the rate makes no difference, there is no reason to move.
        return min(losses, key=lambda place: (losses[place], abs(place)))

    best = visit(0, -_DECADE, _DECADE)
    for _ in range(WIDENINGS):
        if best in (min(losses), max(losses)):
            best = visit(best + (_DECADE if best > 0 else -_DECADE))
    if losses[best] == math.inf:
        return None
    for gap in (_DECADE // 2, _DECADE // 4):
        inside = range(min(losses), max(losses))
        best = visit(*(place for place in (best - gap, best + gap) if place in inside))
    return rate(best)
