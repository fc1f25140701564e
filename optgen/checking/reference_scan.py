"""What the reference interpreter must know about the arms that it does not take."""

from collections.abc import Callable
from typing import Any

from sympy import Expr

from optgen.language.declarations import State
from optgen.language.expressions import python_value, split
from optgen.language.printing import REDUCTIONS
from optgen.language.program import (
    Block,
    Choice,
    Equation,
    Program,
    Repeat,
    Stored,
    assigned,
)

FIXED, SINGLE, OWN, FULL = range(4)
_KNOWN_EARLY = ("shape", "ndim", "numel", "machine_eps", "option", "is_tensor")
_OWN_SHAPE = (
    "matmul",
    "transpose",
    "reshape",
    "cast",
    "eye",
    "leading",
    "argsort",
    "take",
    "eigh",
    "qr",
    "svd",
)


class Extents:
    """Which values have an element for each of the parameter's.

    A name that is such a tensor in one arm is one in both, which a reduction notices.
    """

    def __init__(self, program: Program) -> None:
        self._stored = {program.param: FULL}
        for state in program.stored:
            shape = (
                state.declared.shape if isinstance(state.declared, State) else "scalar"
            )
            self._stored[state.name] = (
                FIXED
                if state.is_mode
                else FULL if shape is None else SINGLE if shape == "scalar" else OWN
            )
        self._before: dict[int, dict[str, int]] = {}
        self._block(program.body, self._stored | {program.grad: FULL})

    def of(self, expr: Expr, statement: Any) -> int:
        return self._extent(expr, self._before.get(id(statement), self._stored))

    @staticmethod
    def _merged(test: int, a: int, b: int) -> int:
        return OWN if test == FIXED and OWN in (a, b) else max(test, a, b)

    def _extent(self, expr: Expr, names: dict[str, int]) -> int:
        op, args = split(expr)
        if op == "symbol":
            return names.get(args[0], FIXED)
        if op in ("number", "text", "first", "is_sparse", *_KNOWN_EARLY):
            return FIXED
        if op in _OWN_SHAPE:
            return OWN
        inner = [self._extent(arg, names) for arg in args]
        if op in REDUCTIONS:
            along = python_value(args[1]) is not None and inner[0] > SINGLE
            return (
                OWN
                if along
                else SINGLE if python_value(args[2]) else min(inner[0], SINGLE)
            )
        return self._merged(*inner) if op == "where" else max(inner, default=FIXED)

    def _block(self, block: Block, names: dict[str, int]) -> dict[str, int]:
        for statement in block:
            self._before[id(statement)] = names
            if isinstance(statement, Equation):
                names = (
                    names
                    | {statement.target: self._extent(statement.value, names)}
                    | self._stored
                )
            elif isinstance(statement, Choice):
                test = self._extent(statement.test, names)
                a, b = self._block(statement.then, names), self._block(
                    statement.otherwise, names
                )
                changed = assigned(statement.then + statement.otherwise)
                names = (
                    names
                    | {
                        n: self._merged(test, a[n], b[n])
                        for n in changed
                        if n in a and n in b
                    }
                    | self._stored
                )
            elif isinstance(statement, Repeat):
                after = self._block(statement.body, names | {statement.index: SINGLE})
                names = (
                    names
                    | {
                        n: min(max(after[n], names[n], SINGLE), OWN)
                        for n in assigned(statement.body)
                        if n in names
                    }
                    | self._stored
                )
        return names


def states_called_for(
    program: Program,
    evaluate: Callable[[Expr, dict[str, Any]], Any],
    values: dict[str, Any],
) -> list[Stored]:
    """The states in arms that the hyperparameters and the shape do not rule out."""
    touched: set[str] = set()

    def known(expr: Expr, names: dict[str, Any]) -> bool:
        op, args = split(expr)
        if op in ("symbol", "number", "text"):
            return op != "symbol" or args[0] in names
        if op in _KNOWN_EARLY:
            return True
        return op not in ("first", "is_sparse", *REDUCTIONS, *_OWN_SHAPE) and all(
            known(arg, names) for arg in args
        )

    def answer(test: Expr, names: dict[str, Any]) -> bool | None:
        op, args = split(test)
        if known(test, names):
            return bool(evaluate(test, names))
        parts = (
            [answer(arg, names) for arg in args]
            if op.startswith("logical_")
            else [None]
        )
        if op == "logical_not" and parts[0] is not None:
            return not parts[0]
        decisive = op == "logical_or"
        return decisive if op != "logical_not" and decisive in parts else None

    def visit(expr: Expr, names: dict[str, Any]) -> None:
        op, args = split(expr)
        if op == "symbol":
            touched.add(args[0])
        elif op == "where" and (taken := answer(args[0], names)) is not None:
            visit(args[1 if taken else 2], names)
        elif op not in ("number", "text", "first"):
            for arg in args:
                visit(arg, names)

    def scan(block: Block, names: dict[str, Any]) -> None:
        for statement in block:
            if isinstance(statement, Equation):
                visit(statement.value, names)
                touched.add(statement.target)
                if statement.target not in stored and known(statement.value, names):
                    names[statement.target] = evaluate(statement.value, names)
                else:
                    names.pop(statement.target, None)
            elif (
                isinstance(statement, Choice)
                and (taken := answer(statement.test, names)) is not None
            ):
                scan(statement.then if taken else statement.otherwise, names)
            elif isinstance(statement, Choice | Repeat):
                choice = isinstance(statement, Choice)
                visit(
                    (
                        statement.test
                        if isinstance(statement, Choice)
                        else statement.count
                    ),
                    names,
                )
                arms = (
                    (statement.then, statement.otherwise)
                    if isinstance(statement, Choice)
                    else (statement.body,)
                )
                unsure = {name for arm in arms for name in assigned(arm)}
                for arm in arms:
                    scan(
                        arm,
                        {n: v for n, v in names.items() if choice or n not in unsure},
                    )
                for name in unsure:
                    names.pop(name, None)

    stored = {state.name for state in program.stored} | {program.param}
    scan(
        program.body,
        {hyper.name: values[hyper.name] for hyper in program.hyperparameters},
    )
    return [
        state
        for state in program.stored
        if isinstance(state.declared, State) and state.name in touched
    ]
