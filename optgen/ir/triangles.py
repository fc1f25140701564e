"""Tells which operands of a product are triangular, so that their zeros can be passed over."""

from optgen.ir.nodes import Kind, Node

_MIRRORED = {"upper": "lower", "lower": "upper", "": ""}


def triangle_of(node: Node) -> str:
    """The half that may hold more than zeros: "upper", "lower", or "" for both."""
    if node.op == "triu":
        diagonal = node.args[1]
        return "upper" if diagonal.op == "const" and diagonal.attr >= 0 else ""
    if node.op == "transpose":
        return _MIRRORED[triangle_of(node.args[0])]
    if node.op == "mul" and node.args[0].kind <= Kind.SCALAR:
        return triangle_of(node.args[1])
    if node.op == "div" and node.args[1].kind <= Kind.SCALAR:
        return triangle_of(node.args[0])
    return ""
