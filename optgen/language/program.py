"""A spec after reading: SymPy equations, each with its place in the source."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from sympy import Expr
from sympy.core.function import AppliedUndef

from optgen.errors import Position, SpecWarning
from optgen.language.declarations import Conventions, Input, Shared, State

REQUIRED = inspect.Parameter.empty
SKIP = "skip()"
"""The target of the equation that stands for that statement."""
SEED = "seed"
"""The hyperparameter of a spec that draws random numbers."""


@dataclass(frozen=True)
class Equation:
    target: str
    value: Expr
    position: Position
    in_place: bool = False
    """Whether it is written with `+=` or the like, which torch would do in place."""
    implied: bool = False
    """Whether the reader made it, as for a helper's argument or a loop's variable."""
    whole: Expr | None = None
    """For a part of `a, b = whole`, what the equation before the parts computes."""
    rounds: tuple[int, ...] = ()
    """For each loop around it, from the outside in: its round, counted from 1, where
    that loop is unrolled, and 0 where it is counted."""


@dataclass(frozen=True)
class Choice:
    """An `if`. Only one that stands for `a if test else b` may test tensors."""

    test: Expr
    then: "Block"
    otherwise: "Block"
    position: Position
    elementwise: bool = False


@dataclass(frozen=True)
class Repeat:
    """A loop whose count is known only at run time."""

    index: str
    count: Expr
    body: "Block"
    position: Position


@dataclass(frozen=True)
class Check:
    """An `assert`. The message alternates text and values."""

    test: Expr
    message: tuple[str | Expr, ...]
    position: Position


Statement = Equation | Choice | Repeat | Check
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Hyperparameter:
    name: str
    default: Any
    position: Position
    parts: tuple[str, ...] = ()
    """The names into which the spec unpacks it."""
    doc: str = ""
    """What it is for, on one line."""


@dataclass(frozen=True)
class Stored:
    """A state or a shared number, with its lambdas read."""

    name: str
    declared: State | Shared
    init: Expr
    sizes: Expr | None
    position: Position

    @property
    def key(self) -> str:
        return self.declared.key

    @property
    def is_mode(self) -> bool:
        return isinstance(self.declared, Shared) and isinstance(
            self.declared.init, bool
        )


@dataclass(frozen=True)
class Passed:
    """An input of the step."""

    name: str
    declared: Input
    position: Position

    @property
    def key(self) -> str:
        return self.declared.key

    @property
    def is_scalar(self) -> bool:
        return self.declared.shape == "scalar"


@dataclass(frozen=True)
class Method:
    name: str
    doc: str
    body: Block


@dataclass(frozen=True)
class Program:
    name: str
    doc: str
    param: str
    grad: str
    step: str
    stored: tuple[Stored, ...]
    hyperparameters: tuple[Hyperparameter, ...]
    body: Block
    methods: tuple[Method, ...]
    conventions: Conventions
    position: Position
    warnings: tuple[SpecWarning, ...]
    """Those that need the syntax tree. `slips.py` finds the others."""
    is_current: Callable[[], bool]
    """Whether the helpers and constants that it was read with are still the same."""
    inputs: tuple[Passed, ...] = ()
    draws: bool = False


def walk(block: Block) -> Iterator[Statement]:
    """Every statement of `block`, nested ones included."""
    for statement in block:
        yield statement
        if isinstance(statement, Choice):
            yield from walk(statement.then + statement.otherwise)
        elif isinstance(statement, Repeat):
            yield from walk(statement.body)


def statements(program: Program) -> list[Statement]:
    """Every statement of the step, and then of the methods."""
    return list(walk(sum((method.body for method in program.methods), program.body)))


def assigned(block: Block) -> list[str]:
    """The names that `block` assigns, in order."""
    targets = (s.target for s in walk(block) if isinstance(s, Equation))
    return list(dict.fromkeys(targets))


def expression_of(statement: Statement) -> Expr:
    """The value of an equation, the count of a loop, or the test of another statement."""
    if isinstance(statement, Equation):
        return statement.value
    return statement.count if isinstance(statement, Repeat) else statement.test


def names_in(expr: Expr) -> set[str]:
    return {symbol.name for symbol in expr.free_symbols}


def calls_in(found: Iterable[Statement]) -> Iterator[Expr]:
    """The calls of named operations in these statements' own expressions."""
    for statement in found:
        yield from expression_of(statement).atoms(AppliedUndef)


def read(block: Block) -> set[str]:
    """The names that `block` reads."""
    return set().union(*(names_in(expression_of(s)) for s in walk(block)))


def with_expression(statement: Statement, expr: Expr) -> Statement:
    """`statement` with `expr` in place of its own expression."""
    if isinstance(statement, Equation):
        return replace(statement, value=expr)
    if isinstance(statement, Repeat):
        return replace(statement, count=expr)
    return replace(statement, test=expr)


def rewritten(block: Block, change: Callable[[Statement], Statement | None]) -> Block:
    """`block` after `change` to each statement, nested ones included. None drops one."""
    result = []
    for statement in filter(None, map(change, block)):
        if isinstance(statement, Choice):
            statement = replace(
                statement,
                then=rewritten(statement.then, change),
                otherwise=rewritten(statement.otherwise, change),
            )
        elif isinstance(statement, Repeat):
            statement = replace(statement, body=rewritten(statement.body, change))
        result.append(statement)
    return tuple(result)
