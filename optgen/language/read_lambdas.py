"""A state's `init` and `shape`, each as one expression, with its helpers put in."""

import ast
import inspect
import operator
from typing import Any

import sympy
from sympy import Expr

from optgen.errors import SpecError, suggestion
from optgen.language.expressions import call, literal, split
from optgen.language.program import Block, Choice, Equation
from optgen.language.read_expressions import Argument
from optgen.language.read_statements import MakeReader, StatementReader
from optgen.language.scope import Budget, Scope
from optgen.language.source import Source


def read_function(
    function: Any,
    source: Source,
    written: ast.expr,
    visible: dict[str, Expr],
    budget: Budget,
    make_reader: MakeReader = StatementReader,
) -> Expr:
    """The value of `function`, which is in the declaration `written`, or is named there.
    It may ask for the `visible` names."""
    node = _lambda_in(written, function)
    reader = make_reader(Scope(source, node or written), budget)
    given: dict[str, Argument] = {}
    with reader.located(node or written):
        for name, argument in inspect.signature(
            Source.of(function).function
        ).parameters.items():
            if name in visible:
                given[name] = visible[name]
            elif node or argument.default is argument.empty:
                place = (
                    next(x for x in node.args.args if x.arg == name)
                    if node
                    else written
                )
                raise source.error(
                    place,
                    f"this {'lambda' if node else 'function'} may take {', '.join(visible)}, but not `{name}`"
                    + suggestion(name, visible),
                )
        reader.scope.bound |= given
        value = reader.value(node.body) if node else reader.inline(function, [], given)
        return _substituted(value, _values(tuple(reader.block), {}, budget), budget)


def _lambda_in(written: ast.expr, function: Any) -> ast.Lambda | None:
    code = getattr(function, "__code__", None)
    if code is None or code.co_name != "<lambda>":
        return None
    # A line may hold two lambdas; the bytecode knows its columns.
    spans = [span for span in code.co_positions() if span[2] != span[3]]
    lambdas = (node for node in ast.walk(written) if isinstance(node, ast.Lambda))
    return next((x for x in lambdas if all(_within(x, s) for s in spans[-1:])), None)


def _within(node: ast.Lambda, span: tuple[Any, ...]) -> bool:
    line, _, column, _ = span
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= (line, column) <= end


def _values(block: Block, before: dict[str, Expr], budget: Budget) -> dict[str, Expr]:
    """Each name's value after `block`, in terms of the spec's arguments."""
    values = dict(before)
    for statement in block:
        if isinstance(statement, Equation):
            values[statement.target] = _substituted(statement.value, values, budget)
        elif isinstance(statement, Choice):
            test = _substituted(statement.test, values, budget)
            if not test.free_symbols and (known := _constant_test(test)) is not None:
                values = _values(
                    statement.then if known else statement.otherwise, values, budget
                )
                continue
            a, b = (
                _values(x, values, budget)
                for x in (statement.then, statement.otherwise)
            )
            for name in a.keys() & b.keys():
                same = a[name] is b[name]
                values[name] = (
                    a[name] if same else call("where", test, a[name], b[name])
                )
        else:
            message = (
                "a helper of `init` or `shape` can hold no assert and no counted loop"
            )
            raise SpecError(message, statement.position)
    return values


def _constant_test(test: Expr) -> bool | None:
    """The answer to a comparison of two numbers, as an unrolled loop leaves them."""
    op, args = split(test)
    if op in ("lt", "le", "gt", "ge", "eq", "ne") and all(x.is_Number for x in args):
        return bool(getattr(operator, op)(*map(float, args)))
    return None


def _substituted(expr: Expr, values: dict[str, Expr], budget: Budget) -> Expr:
    op, args = split(expr)
    if op == "symbol" and args[0] in values:
        budget.spend(terms=sum(1 for _ in sympy.preorder_traversal(values[args[0]])))
        return values[args[0]]
    if op in ("symbol", "number", "text"):
        return literal(expr)
    return call(op, *(_substituted(arg, values, budget) for arg in args))
