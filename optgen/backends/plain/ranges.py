"""Bounds on hoisted numbers, from a spec's asserts.

Python raises where IEEE 754 gives an infinity or a NaN. Plain code uses Python's own
operator wherever these bounds rule that out, and a helper elsewhere.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Node


class Range(NamedTuple):
    low: float
    high: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


_UNKNOWN = Range(-math.inf, math.inf)
_COUNT = Range(1, 2.0**53)
_FACTS = {"step": _COUNT, "size": _COUNT, "numel": _COUNT, "ndim": Range(0, 64)}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_NEVER_RAISE = ("add", "sub", "mul", "neg", "maximum", "minimum", "tanh", "atan", "erf")
_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a * b if a and b else 0.0,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": math.pow,
    "sqrt": math.sqrt,
    "maximum": max,
    "minimum": min,
}
"""In each operand, where `is_safe` holds. So their extremes lie at the corners."""


class Ranges:
    def __init__(self, algorithm: Algorithm, checked: bool = True) -> None:
        self._known: dict[Node, Range] = {}
        self.checked = checked
        for requirement in algorithm.requirements if checked else ():
            self._assume(requirement.test)

    def _assume(self, test: Node) -> None:
        if test.op == "logical_and":
            for part in test.args:
                self._assume(part)
        elif test.op in _MIRRORED:
            left, right = test.args
            if left.op == "number" and right.op == "const":
                self._narrow(left, test.op, right.attr)
            elif right.op == "number" and left.op == "const":
                self._narrow(right, _MIRRORED[test.op], left.attr)

    def _narrow(self, node: Node, op: str, bound: float) -> None:
        low, high = self._known.get(node, _UNKNOWN)
        if op in ("gt", "ge"):
            low = max(low, math.nextafter(bound, math.inf) if op == "gt" else bound)
        else:
            high = min(high, math.nextafter(bound, -math.inf) if op == "lt" else bound)
        if node.args[0].op == "hyper" and node.args[0].attr[0] == "lr":
            # The asserts run once, and schedulers then take `lr` where they like.
            low, high = min(low, 0.0), math.inf
        self._known[node] = Range(low, high)

    def of(self, node: Node) -> Range:
        if node not in self._known:
            self._known[node] = self._derived(node)
        return self._known[node]

    def _derived(self, node: Node) -> Range:
        if node.op == "const" and isinstance(node.attr, float):
            return _UNKNOWN if math.isnan(node.attr) else Range(node.attr, node.attr)
        if node.op == "where":
            a, b = map(self.of, node.args[1:])
            return Range(min(a.low, b.low), max(a.high, b.high))
        if node.op in _MONOTONIC and self.is_safe(node):
            return self._corners(node) or _UNKNOWN
        return _FACTS.get(node.op, _UNKNOWN) if self.checked else _UNKNOWN

    def _corners(self, node: Node) -> Range | None:
        corners = itertools.product(*map(self.of, node.args))
        try:
            values = [_MONOTONIC[node.op](*corner) for corner in corners]
        except (ValueError, OverflowError):
            return None
        return None if any(map(math.isnan, values)) else Range(min(values), max(values))

    def is_safe(self, node: Node) -> bool:
        """Whether Python's own form of this operation cannot raise."""
        if node.op in _NEVER_RAISE:
            return True
        first, last = self.of(node.args[0]), self.of(node.args[-1])
        if node.op in ("div", "remainder", "floor_divide"):
            return last.low > 0 or last.high < 0
        if node.op == "sqrt":
            return first.low >= 0
        if node.op == "log":
            return first.low > 0
        if node.op == "exp":
            return first.high < 700
        if node.op == "pow":
            powers = self._corners(node) if first.low >= 0 else None
            return powers is not None and powers.finite
        return first.finite
