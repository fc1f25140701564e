"""Tells when in-place code would hold a temporary while it waits for a total.

All parameters wait there at once, so such temporaries add up to the model's size.
"""

import functools

from optgen.ir import build
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import FALSE, TRUE, Kind, Node
from optgen.ir.statements import Body, Branch, Let, is_total, live_after_each

_both = functools.partial(build.elementwise, "logical_and")


def _either(a: Node, b: Node) -> Node:
    return a if a is b else build.elementwise("logical_or", a, b)


def holds_temporaries(algorithm: Algorithm) -> Node:
    """The hoisted condition under which it may."""
    homes = frozenset([algorithm.param, *(x.variable for x in algorithm.tensor_slots)])
    owns: dict[Node, Node] = {}
    """For a variable, the condition under which it has memory of its own."""
    borrows: dict[Node, set[Node]] = {}
    waits: list[Node] = []

    def assign(variable: Node, path: Node, is_own: Node) -> None:
        elsewhere = _both(build.negated(path), owns.get(variable, FALSE))
        owns[variable] = _either(_both(path, is_own), elsewhere)

    def let(target: Node, value: Node, path: Node) -> None:
        if target in homes:  # Whatever may be a name for its old value gets a copy.
            for variable in (x for x, roots in borrows.items() if target in roots):
                assign(variable, path, TRUE)
        elif value.op == "var":
            borrows.setdefault(target, set()).update([value, *borrows.get(value, ())])
            assign(target, path, owns.get(value, FALSE))
        else:
            assign(target, path, TRUE)

    def follow(body: Body, live: frozenset[Node], path: Node) -> None:
        for step, after in zip(body, live_after_each(body, live), strict=True):
            if isinstance(step, Branch):
                follow(step.then, after, _both(path, step.test))
                follow(step.otherwise, after, _both(path, build.negated(step.test)))
            elif is_total(step):
                waits.extend(_both(path, owns[x]) for x in owns if x in after)
            elif isinstance(step, Let) and step.target.kind is Kind.PARAM:
                let(step.target, step.value, path)

    follow(algorithm.body, homes, TRUE)
    return functools.reduce(_either, waits, FALSE)
