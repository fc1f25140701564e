"""What the full class refuses by the shapes at run time, and plain code as it is written."""

from optgen.errors import SpecError
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Kind, Node, postorder, tensor_args
from optgen.ir.uneven import ARM
from optgen.operations import MATRIX_OPERATIONS


def _is_repeated_arm(node: Node) -> bool:
    """Whether a row or a column is spread here, only to meet the other arm of a choice."""
    if node.op != "spread" or node.attr != ARM:
        return False
    inside = postorder(node.args, lambda n: n.args if n.kind is Kind.SHAPED else ())
    return not any(n.op in (*MATRIX_OPERATIONS, "loop", "whole") for n in inside)


def refuse_uneven_sums(algorithm: Algorithm) -> None:
    """A sum over such a choice would count each copy of the smaller arm."""
    repeated: set[Node] = set()
    for node in postorder(algorithm.results.values(), tensor_args):
        operands = [arg for arg in node.args if arg.kind is Kind.PARAM]
        if _is_repeated_arm(node):
            repeated.add(node)
        elif not repeated.intersection(operands):
            continue
        elif node.op == "reduce" and node.attr[0] in ("sum", "norm"):
            raise SpecError(
                "plain code cannot sum a choice that tensors make between a row or a "
                "column and a whole tensor; take the sum or the norm inside each arm",
                algorithm.program.position,
            )
        elif node.kind is Kind.PARAM:
            is_choice = node.op == "where" and node.args[0].kind <= Kind.SCALAR
            if is_choice or all(x in repeated or x.op == "spread" for x in operands):
                repeated.add(node)
