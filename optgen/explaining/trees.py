"""Walking and rebuilding expressions, without SymPy simplifying them."""

import functools
from collections.abc import Callable, Iterator, Mapping

from sympy import Expr, S, Symbol

from optgen.language.expressions import call, split
from optgen.language.program import (
    Block,
    expression_of,
    rewritten,
    walk,
    with_expression,
)

WHOLE = Symbol("@parameter")
"""In an outline, the operand of `shape` and the like, which all describe the parameter."""
CONSTANTS = ("number", "text", "none", "true", "false")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "is")
LOGIC = ("logical_and", "logical_or", "logical_not")
TESTS = (*COMPARISONS, *LOGIC, "isfinite", "first", "given", "is_sparse")
FACTS = ("shape", "ndim", "numel", "machine_eps", "dimensions")
_ROWS = call("item", call("shape", WHOLE), S.Zero)
_WIDTHS = [(call("numel", WHOLE), rows) for rows in (_ROWS, call("Max", _ROWS, S.One))]


@functools.lru_cache(maxsize=1 << 14)
def parts(expr: Expr) -> tuple[str, tuple[Expr, ...]]:
    """The operation and its operands. A name or a constant has none."""
    op, args = split(expr)
    return op, () if op == "symbol" or op in CONSTANTS else args


def op_of(expr: Expr) -> str:
    return parts(expr)[0]


def nodes(expr: Expr) -> Iterator[Expr]:
    waiting = [expr]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(parts(node)[1])


def nodes_in(block: Block) -> Iterator[Expr]:
    return (node for each in walk(block) for node in nodes(expression_of(each)))


@functools.lru_cache(maxsize=1 << 14)
def names(expr: Expr) -> tuple[str, ...]:
    """The names that `expr` reads, from left to right, once for each reading."""
    return tuple(node.name for node in nodes(expr) if node.is_Symbol)


def is_constant(expr: Expr) -> bool:
    return all(op_of(node) in (*CONSTANTS, "tuple") for node in nodes(expr))


def is_size(expr: Expr) -> bool:
    """Whether it is `shape(p)[i]`."""
    op, args = parts(expr)
    return op == "item" and op_of(args[0]) == "shape"


def is_width(expr: Expr) -> bool:
    """Whether it is `numel(p) // shape(p)[0]`, with or without a guard for no rows."""
    op, args = parts(expr)
    return op == "floor_divide" and args in _WIDTHS


def is_atom(expr: Expr) -> bool:
    """Whether it is as short to write out as a name for it would be."""
    op, args = parts(expr)
    if op == "tuple":
        are_few = len(args) <= 4 or all(x.is_Symbol for x in args)
        return are_few and all(op_of(x) != "tuple" and is_atom(x) for x in args)
    is_fact = op in FACTS or is_size(expr) and is_atom(args[1]) or is_width(expr)
    return op == "symbol" or op in CONSTANTS or is_fact


def length(expr: Expr) -> int:
    """The number of its operations and atoms."""
    return 1 if is_atom(expr) else 1 + sum(map(length, parts(expr)[1]))


def rebuilt(expr: Expr, args: list[Expr]) -> Expr:
    op, before = parts(expr)
    return expr if tuple(args) == before else call(op, *args)


def mapped(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` after `change` to each node, from the leaves up."""
    return change(rebuilt(expr, [mapped(arg, change) for arg in parts(expr)[1]]))


def mapped_block(block: Block, change: Callable[[Expr], Expr]) -> Block:
    return rewritten(
        block, lambda s: with_expression(s, mapped(expression_of(s), change))
    )


def substituted(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    return mapped(expr, lambda x: values.get(x.name, x) if x.is_Symbol else x)


def negated(test: Expr) -> Expr:
    op, args = parts(test)
    if op in ("eq", "ne"):
        return call("ne" if op == "eq" else "eq", *args)
    return args[0] if op == "logical_not" else call("logical_not", test)


def is_part(expr: Expr) -> bool:
    """Whether it is one of the parts in `a, b = whole`, which share a line."""
    op, args = parts(expr)
    return op == "item" and len(args) == 3 and op_of(args[0]) != "shape"
