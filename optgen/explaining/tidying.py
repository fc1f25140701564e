"""Leaves out of an outline what only a program needs: shortcuts and passing names."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace

import sympy
from sympy import Expr

from optgen.explaining.folding import Knowledge
from optgen.explaining.kinds import FULL, Kinds
from optgen.explaining.outline import is_holder
from optgen.explaining.pruning import Pruner, indices, needed
from optgen.explaining.trees import (
    is_constant,
    is_part,
    length,
    mapped_block,
    names,
    nodes,
    nodes_in,
    op_of,
    parts,
    substituted,
)
from optgen.language.expressions import call, python_value
from optgen.language.program import (
    SKIP,
    Block,
    Choice,
    Equation,
    Repeat,
    Statement,
    assigned,
    expression_of,
    read,
    walk,
    with_expression,
)

_LONGEST_JOINED = 30
"""Operations and atoms in one equation of the parameter that is made of two."""


def without_shortcuts(
    block: Block, pruner: Pruner, arguments: Collection[str]
) -> Block:
    """Drops a test such as `weight_decay != 0`, where the general case covers it."""

    def special(test: Expr, op: str, general: list[Expr]) -> Knowledge | None:
        found, args = parts(test)
        name = getattr(args[0], "name", "") if found == op else ""
        if name not in arguments or op_of(args[1]) != "number":
            return None
        # Twice in one expression, it may be a case of 0/0 that the test guards against.
        is_simple = all(names(expr).count(name) <= 1 for expr in general)
        return Knowledge({name: python_value(args[1])}) if is_simple else None

    def of_value(node: Expr) -> Expr:
        op, args = parts(node)
        if op == "where":
            for sign, general, case in (("ne", *args[1:]), ("eq", *args[:0:-1])):
                known = special(args[0], sign, [general])
                if known and pruner.folder.folded(general, known)[0] == case:
                    return general
        return node

    def does_nothing(then: Block, test: Expr) -> bool:
        known = special(test, "ne", list(map(expression_of, walk(then))))
        return known is not None and not pruner.block(then, known)[0]

    def of_block(block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Repeat):
                statement = replace(statement, body=tuple(of_block(statement.body)))
            elif isinstance(statement, Choice):
                then, otherwise = (
                    tuple(of_block(x)) for x in (statement.then, statement.otherwise)
                )
                tests = [
                    test
                    for test in _conjuncts(statement.test)
                    if otherwise or not does_nothing(then, test)
                ]
                if not tests:
                    yield from then
                    continue
                test = functools.reduce(functools.partial(call, "logical_and"), tests)
                statement = replace(
                    statement, test=test, then=then, otherwise=otherwise
                )
            yield statement

    return tuple(of_block(mapped_block(block, of_value)))


def _conjuncts(test: Expr) -> list[Expr]:
    op, args = parts(test)
    return [*_conjuncts(args[0]), args[1]] if op == "logical_and" else [test]


def with_tuples_apart(block: Block) -> Block:
    """Gives each element of a tuple that is about to be unpacked a name of its own."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Choice):
            arms = map(with_tuples_apart, (statement.then, statement.otherwise))
            statement = replace(statement, then=next(arms), otherwise=next(arms))
        elif isinstance(statement, Repeat):
            statement = replace(statement, body=with_tuples_apart(statement.body))
        elif isinstance(statement, Equation) and is_holder(statement.target):
            op, items = parts(statement.value)
            if (
                op == "tuple"
                and not is_constant(statement.value)
                and not all(x.is_Symbol for x in items)
            ):
                held = [f"{statement.target}#{i}" for i in range(len(items))]
                result += (
                    replace(statement, target=k, value=x)
                    for k, x in zip(held, items, strict=True)
                )
                statement = replace(
                    statement, value=call("tuple", *map(sympy.Symbol, held))
                )
        result.append(statement)
    return tuple(result)


class Joiner:
    """Puts a value that is read once in the place where it is read, if its name says
    nothing. Two short changes of the parameter become one equation too."""

    def __init__(self, kinds: Kinds, param: str, stored: Collection[str]) -> None:
        self.kinds, self.param, self.stored = kinds, param, stored

    def block(self, block: Block, live: set[str]) -> Block:
        later: list[tuple[Statement, set[str]]] = []
        """The statements so far, in order, each with the names that are live after it."""
        for statement in reversed(block):
            before = needed((statement,), live)[1]
            if isinstance(statement, Choice):
                then, otherwise = (
                    self.block(x, live) for x in (statement.then, statement.otherwise)
                )
                statement = replace(statement, then=then, otherwise=otherwise)
            elif isinstance(statement, Repeat):
                statement = replace(
                    statement, body=self.block(statement.body, live | before)
                )
            if not (isinstance(statement, Equation) and self._joins(statement, later)):
                later.insert(0, (statement, live))
            live = before
        return tuple(statement for statement, _ in later)

    def _joins(
        self, equation: Equation, later: list[tuple[Statement, set[str]]]
    ) -> bool:
        name, inputs = equation.target, set(names(equation.value))
        for place, (statement, live) in enumerate(later):
            if name in read((statement,)):
                if not self._fits(equation, statement, live):
                    return False
                joined = substituted(expression_of(statement), {name: equation.value})
                later[place] = with_expression(statement, joined), live
                later[:place] = [
                    (each, alive | inputs) for each, alive in later[:place]
                ]
                return True
            changed = {*assigned((statement,)), *indices((statement,))}
            if not changed.isdisjoint([name, SKIP, *inputs]):
                return False
        return False

    def _fits(self, equation: Equation, user: Statement, live: set[str]) -> bool:
        name, expr = equation.target, expression_of(user)
        target = getattr(user, "target", None)
        readings = [x for x in nodes_in((user,)) if x == sympy.Symbol(name)]
        if (
            len(readings) != 1
            or name not in names(expr)
            or name in live
            and target != name
        ):
            return False
        if name in self.stored:
            is_short = length(equation.value) + length(expr) <= _LONGEST_JOINED
            is_whole = self.kinds.of(equation.value) == FULL
            return name == target == self.param and is_short and is_whole
        if any(is_part(x) and parts(x)[1][0] == readings[0] for x in nodes(expr)):
            return False
        if is_part(equation.value):
            return is_holder(name) and expr.is_Symbol
        return (
            is_holder(name) or equation.implied or expr.is_Symbol and target is not None
        )
