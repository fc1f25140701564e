"""A spec after reading: SymPy equations, each with its place in the source."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sympy import Expr

from optgen.errors import Position
from optgen.language.declarations import Conventions, Shared, State

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Equation:
    target: str
    value: Expr
    position: Position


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
    parts: tuple[str, ...] = ()
    """The names into which the spec unpacks it."""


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


def walk(block: Block) -> Iterator[Statement]:
    """Every statement of `block`, nested ones included."""
    for statement in block:
        yield statement
        if isinstance(statement, Choice):
            yield from walk(statement.then + statement.otherwise)
        elif isinstance(statement, Repeat):
            yield from walk(statement.body)


def assigned(block: Block) -> list[str]:
    """The names that `block` assigns, in order."""
    targets = (s.target for s in walk(block) if isinstance(s, Equation))
    return list(dict.fromkeys(targets))


def read(block: Block) -> set[str]:
    """The names that `block` reads."""
    names: set[str] = set()
    for statement in walk(block):
        if isinstance(statement, Equation):
            expr = statement.value
        else:
            expr = statement.count if isinstance(statement, Repeat) else statement.test
        names.update(symbol.name for symbol in expr.free_symbols)
    return names
