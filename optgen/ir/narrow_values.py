"""Keeps a step from being rounded to 16 bits where a spec has cast a matrix to them."""

import dataclasses

from optgen.ir import build
from optgen.ir.nodes import Kind, Node, everything, transform
from optgen.ir.statements import Body, Branch, Let, Step, flattened


def with_wide_steps(body: Body) -> Body:
    """In `p - lr * x`, `x` gets the parameter's dtype before the product, as in kernels."""
    values = [step.value for step in flattened(body)]
    has_casts = any(node.op == "cast" for node in everything(values))
    return _widened(body) if has_casts else body


def _widened(body: Body) -> Body:
    return tuple(map(_widened_step, body))


def _widened_step(step: Step) -> Step:
    if isinstance(step, Branch):
        return Branch(step.test, _widened(step.then), _widened(step.otherwise))
    if isinstance(step, Let) and step.value.kind is Kind.PARAM:
        return dataclasses.replace(step, value=transform(step.value, factor_outside))
    return step


def factor_outside(node: Node) -> Node:
    if node.op == "spread" and node.attr is None and node.args[0].op == "mul":
        factor, matrix = node.args[0].args
        if factor.kind <= Kind.SCALAR:
            return build.elementwise("mul", factor, build.convert(matrix, Kind.PARAM))
    return node
