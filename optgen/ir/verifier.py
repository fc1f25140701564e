"""Checks the IR against the table of operations, so that a pass's mistake shows at once."""

from collections.abc import Iterable

from optgen.ir.nodes import Kind, Node, Type
from optgen.operations import (
    COMPARISONS,
    LOGIC,
    MATRIX_OPERATIONS,
    OPERATIONS,
    STRUCTURE,
    MatrixOperation,
)

_KINDS = {
    "spread": Kind.PARAM, "draw": Kind.PARAM, "lift": Kind.SHAPED, "whole": Kind.SHAPED,
    "draw_matrix": Kind.SHAPED, "total": Kind.SCALAR, "stream": Kind.SCALAR,
    "entry": Kind.SCALAR, "number": Kind.HOST, "item": Kind.HOST, "size": Kind.HOST,
    "equals": Kind.HOST, "length": Kind.HOST, "nesting": Kind.HOST,
}  # fmt: skip


class MalformedIR(AssertionError):
    """A fault of the compiler's, never of a spec's."""


def verify(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if fault := _fault(node):
            raise MalformedIR(f"`{node.op}` {fault}: {node!r:.300}")


def _fault(node: Node) -> str | None:
    if node.op in OPERATIONS:
        return _elementwise_fault(node)
    if node.op in MATRIX_OPERATIONS:
        return _matrix_fault(node, MATRIX_OPERATIONS[node.op])
    if node.op not in STRUCTURE:
        return "is in no table"
    if STRUCTURE[node.op] not in (None, len(node.args)):
        return f"takes {STRUCTURE[node.op]} operands"
    if node.op == "reduce" and not _has_a_value_and_a_dim(node):
        return "takes one operand, and perhaps a hoisted dimension"
    if node.kind is not _KINDS.get(node.op, node.kind):
        return f"must be of the kind {_KINDS[node.op].name}"
    if node.kind is Kind.HOST and any(arg.kind > Kind.HOST for arg in node.args):
        return "is hoisted, but reads a tensor"
    return None


def _has_a_value_and_a_dim(node: Node) -> bool:
    return bool(node.args) and [x.kind for x in node.args[1:]] in ([], [Kind.HOST])


def _elementwise_fault(node: Node) -> str | None:
    kinds = {arg.kind for arg in node.args}
    if len(node.args) != OPERATIONS[node.op].arity:
        return f"takes {OPERATIONS[node.op].arity} operands"
    if node.kind < max(kinds):
        return "is of a lower kind than an operand"
    if {Kind.SHAPED, Kind.PARAM} <= kinds:
        return "mixes a shape of its own with the parameter's, with no `spread`"
    if node.op != "where" and (node.type is Type.BOOL) != (
        node.op in (*COMPARISONS, *LOGIC)
    ):
        return f"cannot give a {node.type.value}"
    tests = node.args if node.op in LOGIC else node.args[: node.op == "where"]
    if any(test.type is not Type.BOOL for test in tests):
        return "takes a number for a condition"
    return None


def _matrix_fault(node: Node, row: MatrixOperation) -> str | None:
    count = len(node.args) - len(row.hoisted)
    kinds = [Kind.SHAPED] * count + [Kind.HOST] * len(row.hoisted)
    if row.tensors not in (None, count) or [arg.kind for arg in node.args] != kinds:
        return f"takes {row.tensors or 'some'} tensors, and then {row.hoisted}"
    return None if node.kind is Kind.SHAPED else "must be of the kind SHAPED"
