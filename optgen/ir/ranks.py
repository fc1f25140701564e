"""Each value's number of dimensions, as a hoisted value.

Code pads values with leading sizes of 1, so a dimension that a spec counts from the
front must be counted from the end there.
"""

import functools
from collections.abc import Mapping

from optgen.ir import build
from optgen.ir.nodes import ONE, ZERO, Kind, Node, const, make
from optgen.operations import MATRIX_OPERATIONS

_TWO = const(2)


def _larger(a: Node, b: Node) -> Node:
    if a.op == b.op == "const":
        return max(a, b, key=lambda node: node.attr)
    if a is b or ZERO in (a, b):
        return b if a is ZERO else a
    return build.elementwise("maximum", a, b)


def rank_of(node: Node, known: Mapping[Node, Node]) -> Node:
    """`known` has the ranks of the variables."""
    if node.kind is not Kind.SHAPED:
        return make("ndim") if node.kind is Kind.PARAM else ZERO
    if node.op == "var":
        return known.get(node, make("ndim"))
    if node.op == "draw_matrix":
        return build.length(node.args[-1])
    ranks = [rank_of(arg, known) for arg in node.args]
    if node.op == "where" and node.args[0].kind is Kind.HOST:
        return build.where(node.args[0], *ranks[1:])
    rank = functools.reduce(_larger, ranks)
    rule = MATRIX_OPERATIONS[node.op].rank if node.op in MATRIX_OPERATIONS else "same"
    if rule in ("two", "sizes"):
        return _TWO if rule == "two" else build.length(node.args[-1])
    if rule == "one more":
        return build.elementwise("add", _larger(rank, _TWO), ONE)
    if rule == "one less":
        return _larger(build.elementwise("sub", rank, ONE), _TWO)
    return _larger(rank, _TWO) if rule == "matrix" else rank


def at_least_one(rank: Node) -> Node:
    return _larger(rank, ONE)


def from_the_end(dim: Node, rank: Node) -> Node:
    return dim if dim.attr < 0 else build.elementwise("sub", dim, at_least_one(rank))
