"""What is known of a value's type, which decides whether torch's own call will do."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from optgen.ir.nodes import Kind, Node
from optgen.operations import MATRIX_OPERATIONS, OPERATIONS

WORKING = "working"
"""Stands for the dtype of the arithmetic: float32 or float64."""


class Rank(IntEnum):
    UNKNOWN = 0
    LIKE_PARAM = 1
    """It has at least the parameter's dimensions."""
    MATRIX = 2


class Form(NamedTuple):
    is_number: bool = False
    """Whether it is a Python number, rather than a tensor."""
    rank: Rank = Rank.UNKNOWN
    dtype: str | None = None


NUMBER = Form(is_number=True)
LIKE_PARAM = Form(rank=Rank.LIKE_PARAM, dtype=WORKING)


def either(a: Form, b: Form) -> Form:
    """What holds for a value of one form or the other."""
    dtype = a.dtype if a.dtype == b.dtype else None
    return Form(a.is_number and b.is_number, min(a.rank, b.rank), dtype)


def _common_dtype(forms: Iterable[Form]) -> str | None:
    dtypes = {form.dtype for form in forms}
    return dtypes.pop() if len(dtypes) == 1 else None


def meets_one_variable(node: Node) -> Node | None:
    """The variable whose dtype the scalars in this operation take, if there is one."""
    tensors = [arg for arg in node.args if arg.kind >= Kind.SHAPED]
    if node.op != "where" and len(tensors) == 1 and tensors[0].op == "var":
        return tensors[0]
    return None


def form_of(node: Node, known: dict[Node, Form]) -> Form:
    if node in known:
        return known[node]
    if node.kind is Kind.HOST:
        return NUMBER
    if node.kind is Kind.PARAM or node.op == "whole":
        return LIKE_PARAM
    if node.op in ("var", "loop"):
        return Form()
    args = [form_of(arg, known) for arg in node.args]
    if node.kind is Kind.SCALAR:
        arithmetic = node.op in OPERATIONS or node.op == "entry"
        return Form(arithmetic and all(arg.is_number for arg in args))
    if node.op in OPERATIONS:
        return _elementwise(node, args)
    if node.op in ("lift", "eye"):
        return Form(False, Rank.MATRIX if node.op == "eye" else Rank.UNKNOWN, WORKING)
    if node.op == "draw_matrix":
        return Form(dtype=WORKING)
    first, row = args[0], MATRIX_OPERATIONS.get(node.op)
    if row and row.tensors != 1 and node.op != "take":
        tensors = args[: len(args) - len(row.hoisted)]
        first = Form(dtype=_common_dtype(tensors))
    if row and row.rank not in ("same", "sizes"):
        return first._replace(rank=Rank.MATRIX)
    if node.op == "cast":
        return first._replace(dtype=node.args[1].attr)
    if node.op == "argsort":
        return first._replace(dtype=WORKING if first.dtype == WORKING else None)
    if row and row.rank == "sizes":
        sizes = node.args[-1]
        rank = Rank.MATRIX if len(sizes.args) > 1 else Rank.UNKNOWN
        return first._replace(rank=Rank.LIKE_PARAM if sizes.op != "tuple" else rank)
    return first


def _elementwise(node: Node, args: list[Form]) -> Form:
    if node.op == "where" and args[0].is_number:
        lifted = Form(dtype=WORKING)
        pairs = zip(node.args[1:], args[1:], strict=True)
        return either(
            *(form if arm.kind is node.kind else lifted for arm, form in pairs)
        )
    dtypes = []
    for arg, form in zip(node.args, args, strict=True):
        if arg.kind >= Kind.SHAPED:
            dtypes.append(form)
        elif not form.is_number and not meets_one_variable(node):
            dtypes.append(Form(dtype=WORKING))
    return Form(False, max(form.rank for form in args), _common_dtype(dtypes))
