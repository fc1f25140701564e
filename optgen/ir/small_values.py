"""Finds the arithmetic on rows and columns that kernels should not repeat for each element."""

from collections.abc import Container, Hashable, Iterable

from optgen.ir.nodes import Kind, Node, postorder, tensor_args
from optgen.operations import COMPARISONS, LOGIC, OPERATIONS

_QUICK = (
    "add", "sub", "mul", "neg", "square", "abs", "sign", "maximum", "minimum", "where",
    *COMPARISONS, *LOGIC,
)  # fmt: skip
"""These cost a kernel less than torch's call would."""


def slow_and_small(roots: Iterable[Node], glue: Container[Node]) -> list[Node]:
    """Roots, quotients and the like of a single shape, such as `sqrt(row / mean(row))`.
    Where a row meets a column, the result would be as large as the parameter."""
    # For each value, the shapes that broadcast to its own: a reduction's is named by its
    # dimension, and any other by the node that has it.
    shapes: dict[Node, frozenset[Hashable]] = {}
    for node in postorder(roots, tensor_args):
        if node.kind is not Kind.SHAPED:
            continue
        of_args = frozenset[Hashable]().union(*(shapes.get(x, ()) for x in node.args))
        if node.op == "reduce":
            along = node.attr[1], *node.args[1:]
            shapes[node] = of_args or frozenset([along])
        elif node.op in OPERATIONS and node not in glue:
            shapes[node] = of_args
        elif node.op == "whole":  # It counts as a row and a column.
            shapes[node] = frozenset([node, None])
        else:
            shapes[node] = frozenset([node])
    return [
        node
        for node, found in shapes.items()
        if len(found) == 1 and node.op in OPERATIONS and node.op not in _QUICK
    ]
