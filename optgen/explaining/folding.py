"""Simplifies an expression by what is known of its names, in the algebra of real numbers."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from sympy import Expr, S

from optgen.explaining.kinds import FULL, NUMBER, Kinds
from optgen.explaining.trees import (
    CONSTANTS,
    FACTS,
    LOGIC,
    TESTS,
    is_constant,
    names,
    negated,
    op_of,
    parts,
    rebuilt,
)
from optgen.language.expressions import call, literal, python_value, split

UNKNOWN: Any = object()
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{x: getattr(operator, x) for x in "add sub mul neg lt le gt ge".split()},
    "div": operator.truediv, "pow": math.pow, "remainder": operator.mod,
    "floor_divide": operator.floordiv, "Max": max, "Min": min, "Abs": abs,
    "floor": math.floor, "ceiling": math.ceil, "sqrt": math.sqrt, "exp": math.exp,
    "log": math.log,
}  # fmt: skip
_ABOUT_A_NAME = (*FACTS, "first", "old", "given", "is_sparse", "is_tensor", "option")


def _nesting(value: Any) -> int:
    if not isinstance(value, tuple):
        return 0
    if value and all(isinstance(x, int | float) for x in value):
        return 1
    is_table = value and all(
        _nesting(x) == 1 and len(x) == len(value[0]) for x in value
    )
    return 2 if is_table else -1


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "eq": operator.eq, "ne": operator.ne, "is": operator.is_, "nesting": _nesting,
    "tuple": lambda *items: items, "len": lambda whole: len(whole or ()),
    "item": lambda whole, index, count=None: whole[int(index)],
}  # fmt: skip


def _computed(op: str, values: list[Any]) -> Any:
    if any(value is UNKNOWN for value in values):
        return UNKNOWN
    are_numbers = all(isinstance(x, int | float) and x == x for x in values)
    function = _ON_ANYTHING.get(op) or are_numbers and _ON_NUMBERS.get(op)
    try:
        return function(*values) if function else UNKNOWN
    except (ArithmeticError, ValueError, TypeError, IndexError):
        return UNKNOWN


def _is(expr: Expr, number: int) -> bool:
    return op_of(expr) == "number" and split(expr)[1][0] == number


@dataclass
class Knowledge:
    """What holds at one place in a block."""

    values: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Expr] = field(default_factory=dict)
    """For a name that only repeats an atom, that atom."""

    def without(self, changed: Iterable[str]) -> "Knowledge":
        gone = set(changed)
        return Knowledge(
            {name: x for name, x in self.values.items() if name not in gone},
            {
                name: x
                for name, x in self.copies.items()
                if name not in gone and gone.isdisjoint(names(x))
            },
        )

    def shared_with(self, other: "Knowledge") -> "Knowledge":
        return Knowledge(
            {
                name: x
                for name, x in self.values.items()
                if repr(x) == repr(other.values.get(name, UNKNOWN))
            },
            {name: x for name, x in self.copies.items() if x == other.copies.get(name)},
        )


@dataclass(frozen=True)
class Folder:
    """A number that is known decides tests, but keeps its name unless it is 0 or 1."""

    kinds: Kinds
    step: Expr | None
    """The step count, where no equation changes it."""
    switches: Collection[str]
    """The names that are true or false."""

    def folded(
        self, expr: Expr, known: Knowledge, is_test: bool = False
    ) -> tuple[Expr, Any]:
        """The simpler expression, and its value or `UNKNOWN`."""
        expr, value = self._folded(expr, known, is_test)
        if value is UNKNOWN or is_constant(expr):
            return expr, value
        is_plain = value is None or isinstance(value, str) or value in (0, 1)
        return (literal(value) if is_plain else expr), value

    def _folded(self, expr: Expr, known: Knowledge, is_test: bool) -> tuple[Expr, Any]:
        op, args = parts(expr)
        if op == "symbol":
            if expr.name in known.copies:
                return self._folded(
                    known.copies[expr.name], Knowledge(known.values), is_test
                )
            return expr, known.values.get(expr.name, UNKNOWN)
        if op in CONSTANTS:
            return expr, python_value(expr)
        if op in _ABOUT_A_NAME:
            return expr, UNKNOWN
        if op == "where":
            return self._choice(expr, known, is_test)
        if op in LOGIC:
            return self._logic(expr, known, is_test)
        pairs = [self.folded(arg, known) for arg in args]
        operands, values = [x for x, _ in pairs], [x for _, x in pairs]
        if op == "with_part":  # It changes the state itself, and no copy of it.
            operands[0] = args[0]
        value = _computed(op, values)
        is_whole = type(value) is int and all(x.is_Integer for x in operands)
        if value is not UNKNOWN and (is_whole or op in ("len", "nesting")):
            return literal(value), value
        if op == "item" and (element := self._element(operands, values)) is not None:
            return self._folded(element, Knowledge(known.values), is_test)
        simpler = self._neutral(op, operands) if len(operands) == 2 else None
        if simpler is None:
            return rebuilt(expr, operands), value
        return simpler, python_value(simpler) if is_constant(simpler) else value

    @staticmethod
    def _element(operands: list[Expr], values: list[Any]) -> Expr | None:
        op, items = parts(operands[0])
        if op == "tuple" and operands[1].is_Integer:
            index = int(operands[1])
            return items[index] if -len(items) <= index < len(items) else None
        # Any other index would stop the step.
        if _nesting(values[0]) == 2 and len(values[0]) == 1:
            return literal(values[0][0])
        return None

    def _choice(self, expr: Expr, known: Knowledge, is_test: bool) -> tuple[Expr, Any]:
        _, (test, chosen, other) = parts(expr)
        test, answer = self.folded(test, known, True)
        if answer is not UNKNOWN:
            return self.folded(chosen if answer else other, known, is_test)
        arms = [self.folded(arm, known, is_test) for arm in (chosen, other)]
        if arms[0][0] == arms[1][0] and self.kinds.is_number(test):
            return arms[0]
        return rebuilt(expr, [test, arms[0][0], arms[1][0]]), UNKNOWN

    def _logic(self, expr: Expr, known: Knowledge, is_test: bool) -> tuple[Expr, Any]:
        op, args = parts(expr)
        pairs = [self.folded(arg, known, True) for arg in args]
        answers = [bool(value) for _, value in pairs if value is not UNKNOWN]
        rest = [x for x, value in pairs if value is UNKNOWN]
        if op == "logical_not":
            if answers:
                return literal(not answers[0]), not answers[0]
            return negated(rest[0]) if is_test else rebuilt(expr, rest), UNKNOWN
        decisive = op == "logical_or"
        # With a tensor in it, the answer is a tensor too.
        if decisive in answers and all(map(self.kinds.is_number, rest)):
            return literal(decisive), decisive
        if not rest:
            return literal(not decisive), not decisive
        is_truth = (
            op_of(rest[0]) in TESTS or getattr(rest[0], "name", "") in self.switches
        )
        if answers == [not decisive] and (is_test or is_truth):
            return rest[0], UNKNOWN
        return rebuilt(expr, [x for x, _ in pairs]), UNKNOWN

    def _neutral(self, op: str, operands: list[Expr]) -> Expr | None:
        """What is left of an operation with 0 or 1."""
        a, b = operands
        if op in ("add", "sub") and self._adds_nothing(b, a):
            return a
        if op in ("add", "sub") and self._adds_nothing(a, b):
            return b if op == "add" else call("neg", b)
        if op in ("mul", "div", "pow") and _is(b, 1) and op_of(a) not in TESTS:
            return a
        if op == "mul" and _is(a, 1) and op_of(b) not in TESTS:
            return b
        if op == "pow" and b == self.step and (_is(a, 0) or _is(a, 1)):
            return a
        if self.kinds.is_number(a) and self.kinds.is_number(b):
            if op == "mul" and _is(b, 0) or op in ("mul", "div") and _is(a, 0):
                return S.Zero
            if op == "pow" and _is(b, 0):
                return S.One
        return None

    def _adds_nothing(self, term: Expr, other: Expr) -> bool:
        """A tensor of zeros still gives the sum its shape."""
        if op_of(other) in TESTS or not _is_zero(term):
            return False
        kind = self.kinds.of(term)
        return kind == NUMBER or kind == FULL == self.kinds.of(other)


def _is_zero(expr: Expr) -> bool:
    op, args = parts(expr)
    if op in ("mul", "div"):
        return _is_zero(args[0]) or op == "mul" and _is_zero(args[1])
    return _is(expr, 0)
