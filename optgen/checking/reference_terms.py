"""A spec's expressions as plain trees, which are many times quicker to walk than SymPy's."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from sympy import Expr

from optgen.checking.reference_math import FACTS
from optgen.checking.reference_matrices import MATRIX
from optgen.language.expressions import call, python_value, split
from optgen.language.printing import REDUCTIONS
from optgen.language.program import (
    Choice,
    Program,
    Statement,
    expression_of,
    statements,
)

Site = tuple[int, ...]
"""A statement's place in `statements(program)`, then the way down its expression."""
SPARSE = "<is_sparse>"
"""The name under which it is known whether the gradient is sparse."""


class Term(NamedTuple):
    op: str
    args: tuple["Term", ...]
    value: Any
    """A symbol's name, a constant, the name in `first` or `given`, the term of `numel`, or a
    reduction's `dim` and `over`. A `dim` that is computed is its second operand."""
    site: Site
    needs: frozenset[str | None]
    """The names that must be known to know it before the step; None is never known."""
    expr: Expr

    def walk(self) -> Iterator["Term"]:
        yield self
        for arg in self.args:
            yield from arg.walk()


def term(expr: Expr, site: Site = ()) -> Term:
    op, operands = split(expr)
    value, needs = None, set[str | None]()
    if op == "symbol":
        value, needs, operands = operands[0], {operands[0]}, ()
    elif op in ("number", "text", "none", "true", "false"):
        value = operands[0] if operands else python_value(expr)
        op, operands = "constant", ()
    elif op == "numel":
        value, operands = term(operands[0], (*site, 0)), ()
    elif op in ("first", "given", "is_sparse", *FACTS):
        value, operands = getattr(operands[0], "name", None), ()
    elif op in REDUCTIONS and operands[1].free_symbols:
        value, operands = (None, None), operands[:2]
    elif op == "reduced_shape":
        operands = (call("shape", operands[0]), operands[1])
    elif op in REDUCTIONS:
        value, operands = tuple(map(python_value, operands[1:])), operands[:1]
    if op == "given":
        needs.add(f"given({value})")
    elif op in ("first", "old", "skip", "rand", "randn", *REDUCTIONS, *MATRIX):
        needs.add(None)
    elif op == "is_sparse":
        needs.add(SPARSE)
    args = tuple(term(each, (*site, index)) for index, each in enumerate(operands))
    return Term(
        op, args, value, site, frozenset(needs.union(*(x.needs for x in args))), expr
    )


class Terms:
    """The expression of each of a program's statements."""

    _made: dict[int, "Terms"] = {}

    def __init__(self, program: Program) -> None:
        self._terms = {
            id(statement): term(expression_of(statement), (index,))
            for index, statement in enumerate(statements(program))
        }

        self.deciding = self._deciding(program)

    def _deciding(self, program: Program) -> set[str | None]:
        """The names that may decide which states a step reads or writes."""
        states = {state.name for state in program.stored}
        found: set[str | None] = set()
        for statement in reversed(statements(program)):
            root = self[statement]
            for each in root.walk():
                if each.op == "where" and each.needs & states:
                    found |= each.args[0].needs
            if (
                isinstance(statement, Choice)
                or getattr(statement, "target", "") in found
            ):
                found |= root.needs
        return found

    @classmethod
    def of(cls, program: Program) -> "Terms":
        if id(program) not in cls._made:
            cls._made[id(program)] = cls(program)
            weakref.finalize(program, cls._made.pop, id(program))
        return cls._made[id(program)]

    def __getitem__(self, statement: Statement) -> Term:
        return self._terms[id(statement)]

    def __iter__(self) -> Iterator[Term]:
        """Every term, nested ones included."""
        return (each for root in self._terms.values() for each in root.walk())
