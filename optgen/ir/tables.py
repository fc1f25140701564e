"""Indices into tables that follow from a counted loop's own index."""

import functools

from optgen.errors import SpecError
from optgen.ir import build
from optgen.ir.build import elementwise
from optgen.ir.nodes import ONE, TRUE, ZERO, Kind, Node, make, postorder, tensor_args
from optgen.operations import OPERATIONS

Ends = tuple[Node, Node]


class LoopIndices:
    """Knows such a value in the loop's first round and in its last, as hoisted values."""

    def __init__(self) -> None:
        self._ends: dict[Node, Ends] = {}
        self._runs = TRUE
        self._counters: set[Node] = set()

    def start(self, index: Node, count: Node) -> None:
        self._ends[index] = ZERO, elementwise("sub", elementwise("floor", count), ONE)
        self._runs = elementwise("ge", count, ONE)
        self._counters.add(index)

    def assign(self, variable: Node, value: Node) -> None:
        self._counters.discard(variable)
        if self._ends and (ends := self._ends_of(value)):
            self._ends[variable] = ends
        else:
            self._ends.pop(variable, None)

    def _ends_of(self, root: Node) -> Ends | None:
        ends = dict(self._ends)
        for node in postorder([root], tensor_args):
            if node.op in OPERATIONS and node.kind is Kind.SCALAR:
                first, last = (
                    make(
                        node.op,
                        *(ends.get(x, (x, x))[end] for x in node.args),
                        type=node.type,
                    )
                    for end in (0, 1)
                )
                ends[node] = first, last
                if node.op == "remainder":  # In between, it may reach any remainder.
                    most = elementwise("maximum", first.args[0], last.args[0])
                    ends[node] = ZERO, elementwise(
                        "minimum", most, elementwise("sub", last.args[1], ONE)
                    )
            elif node not in ends:
                return None
        return ends[root]

    def lies_within(self, index: Node, table: Node) -> Node:
        """The test that `table[index]` exists, in the first round and in the last."""
        hoisted = index.kind is Kind.HOST
        ends = (index, index) if hoisted else self._ends_of(index)
        if ends is None or table.kind > Kind.HOST and table.op != "entry":
            raise SpecError(
                "an index must be known before the step, or follow from the index of a "
                "counted loop into a table of numbers"
            )
        if table.op == "entry":  # A row, for which the first one stands.
            table = functools.reduce(
                lambda x, _: build.item(x, ZERO, None), table.args[1:], table.args[0]
            )
        size = build.length(table)
        if ends == (ZERO, elementwise("sub", elementwise("floor", size), ONE)):
            return TRUE
        tests = [elementwise("lt", end, size) for end in ends]
        tests += [elementwise("ge", end, elementwise("neg", size)) for end in ends]
        if self._is_clamped(index, elementwise("sub", size, ONE)):
            tests = [elementwise("ge", size, ONE)]
        inside = functools.reduce(functools.partial(elementwise, "logical_and"), tests)
        idle = build.negated(TRUE if hoisted else self._runs)
        return elementwise("logical_or", idle, inside)

    def _is_clamped(self, index: Node, last: Node) -> bool:
        """As `Min(i + 2, len(table) - 1)` is."""
        orders = (index.args, index.args[::-1]) if index.op == "minimum" else ()
        return any(a is last and self._is_never_negative(b) for a, b in orders)

    def _is_never_negative(self, node: Node) -> bool:
        if node.op == "add":
            return all(map(self._is_never_negative, node.args))
        return node in self._counters or node.op == "const" and node.attr >= 0
