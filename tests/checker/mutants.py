"""Plants one error at a time in a spec's equations, to be compiled in place of the spec."""

import dataclasses
import re
from typing import NamedTuple

from optgen.compiler import analyse
from optgen.errors import SpecError
from optgen.language.expressions import call, literal, split
from optgen.language.printing import expression_text, statement_text
from optgen.language.program import (
    Check,
    Equation,
    Program,
    Repeat,
    expression_of,
    rewritten,
    statements,
    with_expression,
)

FACTOR = literal(1.02)
ONE = literal(1)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
SWAPS = {
    "add": ["sub"], "sub": ["add"], "mul": ["div"], "div": ["mul"], "Max": ["Min"],
    "Min": ["Max"], "sum": ["mean"], "mean": ["sum"], "norm": ["sum"], "sqrt": ["Abs"],
    "Abs": ["neg"], "neg": ["Abs"], "sign": ["tanh"], "exp": ["Abs"], "log": ["neg"],
    "logical_and": ["logical_or"], "logical_or": ["logical_and"], "eq": ["ne"], "ne": ["eq"],
    "lt": ["ge", "le"], "le": ["gt", "lt"], "gt": ["le", "ge"], "ge": ["lt", "gt"],
}  # fmt: skip
NOT_NUMBERS = (*COMPARISONS, "logical_and", "logical_or", "logical_not", "first", "is")
LEAVES = ("symbol", "number", "text", "shape", "ndim", "numel", "machine_eps", "first")


class Mutant(NamedTuple):
    kind: str
    text: str
    program: Program


def _variants(expr, in_test=False):
    """Each change to one part of `expr`, with its kind."""
    op, args = split(expr)
    if op == "number" and args[0] and not in_test:
        yield "factor", call("mul", FACTOR, expr)
    if op in LEAVES or op == "item":
        return
    for other in SWAPS.get(op, ()):
        yield "operator", call(other, *args)
    if op in COMPARISONS and split(args[1])[0] not in ("none", "text"):
        # Below 0 lie the values that the asserts refuse.
        for shift in ("add", "sub") if args[1] != 0 else ("add",):
            yield "comparison", call(op, args[0], call(shift, args[1], ONE))
    if op == "remainder":
        yield "period", call(op, args[0], call("add", args[1], ONE))
    is_reduction = op in ("sum", "mean", "norm", "amax", "amin")
    for index, arg in enumerate(args[:1] if is_reduction or op == "reshape" else args):
        tested = in_test or op in NOT_NUMBERS or (op, index) == ("where", 0)
        changes = list(_variants(arg, tested))
        is_term = op in ("add", "sub", "Max", "Min") or op == "where" and index
        if is_term and not tested and split(arg)[0] != "number":
            changes.append(("factor", call("mul", FACTOR, arg)))
        for kind, changed in changes:
            yield kind, call(op, *args[:index], changed, *args[index + 1 :])


def _changes(statement):
    """What may take the statement's place; None drops it."""
    expr = expression_of(statement)
    for kind, changed in _variants(expr, not isinstance(statement, Equation)):
        yield kind, with_expression(statement, changed)
    if isinstance(statement, Repeat):
        yield "period", with_expression(statement, call("sub", expr, ONE))
    if isinstance(statement, Equation):
        yield "dropped", None
        if split(expr)[0] not in (*NOT_NUMBERS, "number", "true", "false"):
            yield "factor", with_expression(statement, call("mul", FACTOR, expr))


def _with(program, old, new):
    def change(statement):
        return new if statement is old else statement

    methods = tuple(
        dataclasses.replace(method, body=rewritten(method.body, change))
        for method in program.methods
    )
    return dataclasses.replace(
        program, body=rewritten(program.body, change), methods=methods
    )


def _is_no_code(statement):
    """Asserts, names that serve only them, and what is thrown away as `_`."""
    text = statement_text(statement)
    return (
        isinstance(statement, Check)
        or "option(" in text
        or re.match(r"_(_\d+)? =", text)
    )


def candidates(program):
    """Some are no valid spec, such as one that drops a name's only equation."""
    for statement in statements(program):
        if _is_no_code(statement):
            continue
        for kind, changed in _changes(statement):
            becomes = "nothing" if changed is None else f"`{statement_text(changed)}`"
            text = f"`{statement_text(statement)}` becomes {becomes}"
            yield Mutant(kind, text, _with(program, statement, changed))
    for state in program.stored:
        if state.init != 0 and not state.is_mode:
            changed = dataclasses.replace(state, init=call("mul", FACTOR, state.init))
            stored = tuple(
                changed if each is state else each for each in program.stored
            )
            text = f"`{state.name}` starts at `{expression_text(changed.init)}`"
            yield Mutant("factor", text, dataclasses.replace(program, stored=stored))


def compiles(mutant):
    try:
        analyse(mutant.program)
    except (SpecError, KeyError):
        return False
    return True
