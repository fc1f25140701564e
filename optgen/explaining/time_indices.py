"""Tells a state's value before the step from its value after it."""

from dataclasses import replace

from optgen.explaining.outline import NOWHERE, Outline, old
from optgen.explaining.trees import names, op_of, substituted
from optgen.language.program import (
    Block,
    Choice,
    Equation,
    Repeat,
    Statement,
    assigned,
    expression_of,
    rewritten,
    walk,
    with_expression,
)


def with_time_indices(outline: Outline) -> Outline:
    """Afterwards a state's own name is read only where this step has assigned it."""
    body = outline.body
    for name in sorted(outline.stored - {*outline.borrowed}, reverse=True):
        if name in assigned(body) or name == outline.param:
            body = _indexed(body, name, False)
    return replace(outline, body=body)


def _indexed(block: Block, name: str, is_read_later: bool) -> Block:
    """For a block that starts before any assignment of `name`."""
    place = next((i for i, s in enumerate(block) if name in assigned((s,))), len(block))
    head = rewritten(block[:place], lambda statement: _reading_old(statement, name))
    carried = Equation(name, old(name), NOWHERE)
    if place == len(block):
        return (*head, carried) if is_read_later else head
    first, rest = block[place], block[place + 1 :]
    if isinstance(first, Equation) and op_of(first.value) != "with_part":
        return (*head, _reading_old(first, name), *rest)
    if isinstance(first, Choice):
        is_read = _is_read(rest, name, is_read_later)
        then, otherwise = (
            _indexed(x, name, is_read) for x in (first.then, first.otherwise)
        )
        choice = replace(first, then=then, otherwise=otherwise)
        # One line before the `if` says more briefly what several in its arms would.
        if list(walk((choice,))).count(carried) <= 1 and not _in_a_loop(first, name):
            test = substituted(first.test, {name: old(name)})
            return (*head, replace(choice, test=test), *rest)
    return (*head, carried, first, *rest)


def _in_a_loop(choice: Choice, name: str) -> bool:
    return any(
        isinstance(s, Repeat) and name in assigned((s,)) for s in walk((choice,))
    )


def _reading_old(statement: Statement, name: str) -> Statement:
    expr = expression_of(statement)
    if name not in names(expr):
        return statement
    return with_expression(statement, substituted(expr, {name: old(name)}))


def _is_read(block: Block, name: str, afterwards: bool) -> bool:
    """Whether some path reads `name` before it assigns it."""
    for statement in reversed(block):
        if isinstance(statement, Equation):
            afterwards &= statement.target != name
        elif isinstance(statement, Choice):
            arms = (statement.then, statement.otherwise)
            afterwards = any(_is_read(arm, name, afterwards) for arm in arms)
        elif isinstance(statement, Repeat):
            afterwards |= _is_read(statement.body, name, False)
        afterwards |= name in names(expression_of(statement))
    return afterwards


def always_assigned(block: Block) -> set[str]:
    found = {s.target for s in block if isinstance(s, Equation)}
    for choice in (s for s in block if isinstance(s, Choice)):
        found |= always_assigned(choice.then) & always_assigned(choice.otherwise)
    return found
