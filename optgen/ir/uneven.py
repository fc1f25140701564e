"""Choices between a tensor and a single number.

Code holds such a value as a tensor in both arms, with the number repeated. A sum would
count each copy, so lowering keeps track of when a tensor stands for just one number.
"""

import functools
from collections.abc import Mapping, Sequence

from optgen.ir import build
from optgen.ir.nodes import FALSE, TRUE, Kind, Node, Type, make
from optgen.operations import OPERATIONS

Singles = Mapping[Node, Node]
"""For a variable or a choice, the condition under which it is one number."""

ARM = "arm"
_KEEP_SINGLE = frozenset([*OPERATIONS, "spread", "whole", "lift", "reduce", "cast"])


def is_single(node: Node, singles: Singles) -> Node:
    """The condition under which `node` stands for one number."""
    if node.kind <= Kind.SCALAR:
        return TRUE
    if node in singles or node.op not in _KEEP_SINGLE:
        return singles.get(node, FALSE)
    parts = dict.fromkeys(is_single(arg, singles) for arg in node.args)
    if FALSE in parts:
        return FALSE
    return functools.reduce(functools.partial(build.elementwise, "logical_and"), parts)


def either_single(test: Node, a: Node, b: Node) -> Node:
    """`a if test else b`, for two such conditions."""
    return a if a is b else build.where(test, a, b)


def in_own_shape(node: Node, singles: Singles) -> Node:
    """`node` as a tensor that has one element where it stands for one number."""
    single = is_single(node, singles)
    if single is FALSE or node.kind <= Kind.SCALAR:
        return node
    number = build.convert(build.reduction("amax", node, None), Kind.SHAPED)
    tensor = build.convert(build.number(node), Kind.SHAPED)
    return make("where", single, number, tensor, attr="own shape")


def broadcastable(operands: Sequence[Node], singles: Singles) -> list[Node]:
    """Operands in which no repeated number widens a row or a column."""
    tensors = [(x, is_single(x, singles)) for x in operands if x.kind > Kind.SCALAR]
    if (
        len({single for _, single in tensors}) < 2
        or all(x.kind is Kind.PARAM for x, _ in tensors)
        or any(x.kind is Kind.PARAM and single is FALSE for x, single in tensors)
    ):
        return list(operands)
    return [in_own_shape(operand, singles) for operand in operands]


def as_arms(a: Node, b: Node) -> list[Node]:
    """Marks a shaped arm that is spread only to meet the other, for the check of shapes."""
    if {a.kind, b.kind} != {Kind.SHAPED, Kind.PARAM} or a.type is b.type is Type.BOOL:
        return [a, b]
    return [
        (
            make("spread", build.number(x), attr=ARM, kind=Kind.PARAM)
            if x.kind is Kind.SHAPED
            else x
        )
        for x in (a, b)
    ]


def reduction(op: str, value: Node, dim: build.Dim, singles: Singles) -> Node:
    """`build.reduction`, which counts a repeated number once."""
    reduced, single = build.reduction(op, value, dim), is_single(value, singles)
    if op not in ("sum", "norm") or single is FALSE or value.kind <= Kind.SCALAR:
        return reduced
    number = build.reduction("amax", value, dim)
    return build.where(
        single, build.elementwise("abs", number) if op == "norm" else number, reduced
    )
