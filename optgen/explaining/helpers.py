"""Decides which helpers stay functions, and what each of them must be passed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from sympy import Expr

from optgen.explaining.outline import NOWHERE, Function, Outline
from optgen.explaining.pruning import needed
from optgen.explaining.trees import (
    WHOLE,
    is_atom,
    is_constant,
    length,
    names,
    nodes_in,
    op_of,
    parts,
    substituted,
)
from optgen.language.expressions import call
from optgen.language.program import (
    Block,
    Choice,
    Equation,
    Repeat,
    Statement,
    assigned,
    rewritten,
    walk,
)

_TINY, _SHORT = 5, 25
"""Operations and atoms of a formula that is written out at each call, or at its only one."""
_FEW = 5
"""Statements of a function that is written out at its only call."""


def only_called(outline: Outline) -> Outline:
    """With only the functions that are still called, in the order of their first calls."""
    found: dict[str, Function] = {}

    def visit(expressions: Iterator[Expr]) -> None:
        for op in map(op_of, expressions):
            if op in outline.functions and op not in found:
                found[op] = outline.functions[op]
                visit(nodes_in(found[op].body))

    visit(replace(outline, functions={}).nodes())
    return replace(outline, functions=found)


def specialised(outline: Outline) -> Outline:
    """A parameter goes if it is not read, or is the same hyperparameter, size or constant
    at every call."""
    calls = [x for x in map(parts, outline.nodes()) if x[0] in outline.functions]
    everywhere = {WHOLE.name, *outline.arguments}
    functions, kept = dict(outline.functions), dict[str, list[int]]()
    for op, function in outline.functions.items():
        used, opening, kept[op] = needed(function.body, {function.result})[1], [], []
        for place, name in enumerate(function.parameters):
            value, *others = {args[place] for called, args in calls if called == op}
            is_plain = (
                is_constant(value) or is_atom(value) and {*names(value)} <= everywhere
            )
            if name in used and (others or not is_plain):
                kept[op].append(place)
            elif name in used:
                opening.append(Equation(name, value, NOWHERE, implied=True))
        parameters = tuple(function.parameters[place] for place in kept[op])
        functions[op] = replace(
            function, parameters=parameters, body=(*opening, *function.body)
        )

    def shortened(node: Expr) -> Expr:
        op, args = parts(node)
        return call(op, *(args[place] for place in kept[op])) if op in kept else node

    return replace(outline, functions=functions).with_nodes(shortened)


def with_small_ones_inlined(outline: Outline) -> Outline:
    calls = Counter(map(op_of, outline.nodes()))

    def as_formula(node: Expr) -> Expr:
        op, args = parts(node)
        match function := outline.functions.get(op):
            case Function(body=[Equation(value=formula)]):
                values = dict(zip(function.parameters, args, strict=True))
                repeats = any(
                    names(formula).count(k) > 1 and not is_atom(x)
                    for k, x in values.items()
                )
                is_sizes = op_of(formula) == "tuple" and not args
                is_small = length(formula) <= (_SHORT if calls[op] == 1 else _TINY)
                if (is_small or is_sizes) and not repeats:
                    return substituted(formula, values)
        return node

    changed = outline.with_nodes(as_formula)
    if changed != outline:  # The calls must be counted again.
        return changed

    def as_statements(block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Choice):
                then, otherwise = (
                    tuple(as_statements(x))
                    for x in (statement.then, statement.otherwise)
                )
                statement = replace(statement, then=then, otherwise=otherwise)
            elif isinstance(statement, Repeat):
                statement = replace(
                    statement, body=tuple(as_statements(statement.body))
                )
            elif isinstance(statement, Equation):
                op, args = parts(statement.value)
                function = outline.functions.get(op)
                if function and calls[op] == 1 and _is_brief(function):
                    for name, value in zip(function.parameters, args, strict=True):
                        yield Equation(name, value, NOWHERE, implied=True)
                    yield from _giving(function.body, function.result, statement)
                    continue
            yield statement

    return outline.with_blocks(lambda block, _: tuple(as_statements(block)))


def _is_brief(function: Function) -> bool:
    """One that assigns a parameter would leave a second name for the caller's value."""
    statements = list(walk(function.body))
    results = [
        s.value
        for s in statements
        if isinstance(s, Equation) and s.target == function.result
    ]
    return (
        len(statements) <= _FEW
        and {*function.parameters}.isdisjoint(assigned(function.body))
        and (len(results) == 1 or "tuple" not in map(op_of, results))
    )


def _giving(body: Block, result: str, caller: Equation) -> Block:
    """`body`, with the caller's name in place of each `return`."""

    def change(statement: Statement) -> Statement:
        if isinstance(statement, Equation) and statement.target == result:
            return replace(caller, value=statement.value)
        return statement

    return rewritten(body, change)
