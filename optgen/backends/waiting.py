"""Tells when in-place code would hold a temporary while it waits for a total.

All parameters wait there at once, so such temporaries add up to the model's size.
"""

import functools

from optgen.ir import build
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import FALSE, TRUE, Kind, Node
from optgen.ir.statements import Body, Branch, Let, is_total, live_after_each

_OWN = None
_both = functools.partial(build.elementwise, "logical_and")


def _either(a: Node, b: Node) -> Node:
    return a if a is b else build.elementwise("logical_or", a, b)


def holds_temporaries(algorithm: Algorithm) -> Node:
    """The hoisted condition under which it may."""
    homes = frozenset([algorithm.param, *(x.variable for x in algorithm.tensor_slots)])
    memory: dict[Node, dict[Node | None, Node]] = {x: {x: TRUE} for x in homes}
    """For a variable, the conditions under which it lies in each home, or in `_OWN`."""
    waits: list[Node] = []

    def let(target: Node, value: Node, path: Node) -> None:
        if target in homes:  # Other names for its old value get a copy.
            for places in (x for name, x in memory.items() if name not in homes):
                copied = _both(path, places.get(target, FALSE))
                places[_OWN] = _either(places.get(_OWN, FALSE), copied)
            return
        old = memory.get(target, {})
        new = memory.get(value, {}) if value.op == "var" else {_OWN: TRUE}
        memory[target] = {
            place: _either(
                _both(path, new.get(place, FALSE)),
                _both(build.negated(path), old.get(place, FALSE)),
            )
            for place in old | new
        }

    def follow(body: Body, live: frozenset[Node], path: Node) -> None:
        for step, after in zip(body, live_after_each(body, live), strict=True):
            if isinstance(step, Branch):
                follow(step.then, after, _both(path, step.test))
                follow(step.otherwise, after, _both(path, build.negated(step.test)))
            elif is_total(step):
                held = (
                    x.get(_OWN, FALSE) for name, x in memory.items() if name in after
                )
                waits.extend(_both(path, each) for each in held)
            elif isinstance(step, Let) and step.target.kind is Kind.PARAM:
                let(step.target, step.value, path)

    follow(algorithm.body, homes, TRUE)
    return functools.reduce(_either, waits, FALSE)
