"""A spec as a paper would state it: helpers stay functions, and loops stay loops."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
from sympy import Expr

from optgen.errors import Position
from optgen.explaining.trees import mapped, mapped_block, nodes, nodes_in
from optgen.language.declarations import Shared, State
from optgen.language.program import Block, Passed

CALL = "call of "
"""The operation that calls a function is named with this, and then the function's key."""
STEP = sympy.Symbol("t@")
"""The step count, which no equation assigns."""
NOWHERE = Position("", 1, 1, "")
"""The place of an equation that no line of the spec has."""
_OLD = "@t-1"


def old(name: str) -> sympy.Symbol:
    """The parameter or a state, as the step found it."""
    return sympy.Symbol(name + _OLD)


def present(name: str) -> str:
    """The inverse of `old`. Any other name stays."""
    return name.removesuffix(_OLD)


def is_holder(name: str) -> bool:
    """Whether the reader made this name up, to keep a value that has none."""
    return name.startswith(("_.", "_#"))


def label(name: str) -> str:
    """The name as its writer spelt it."""
    if is_holder(name):
        return "value"
    own = name.partition("@")[0].rpartition(".")[2]
    return "value" if own.startswith("return") and "." in name else own


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[str, ...]
    body: Block
    result: str
    """The name that each path through the body ends by assigning."""


@dataclass(frozen=True)
class Argument:
    """A hyperparameter, or one part of a tuple."""

    key: str
    value: Any
    is_fixed: bool
    """Whether `value` is the user's setting, and not the default."""


@dataclass(frozen=True)
class Start:
    """A state's first value and its sizes. With `index`, it has a part for each dimension."""

    name: str
    declared: State | Shared
    value: Expr
    sizes: Expr | None
    index: str | None


@dataclass(frozen=True)
class Outline:
    """Its operations are the language's, a `CALL`, and three for states with parts:
    `dimensions`, `part(state, i)` and `with_part(state, i, value)`."""

    name: str
    param: str
    grad: str
    arguments: Mapping[str, Argument]
    starts: tuple[Start, ...]
    inputs: tuple[Passed, ...]
    body: Block
    methods: Mapping[str, Block]
    functions: Mapping[str, Function]
    """By the operation that calls each."""
    steps_rows: bool
    """Whether it steps only the rows that a sparse gradient has."""
    borrowed: tuple[str, ...] = ()
    """For a patch, the names that it takes from its base."""
    after: str = ""
    """For a patch, its place."""

    @property
    def stored(self) -> set[str]:
        """The names whose last values are the step's results."""
        return {self.param, *self.borrowed, *(start.name for start in self.starts)}

    def blocks(self) -> Iterator[Block]:
        yield self.body
        yield from self.methods.values()
        yield from (function.body for function in self.functions.values())

    def first_values(self) -> Iterator[Expr]:
        for start in self.starts:
            yield from (x for x in (start.value, start.sizes) if x is not None)

    def nodes(self) -> Iterator[Expr]:
        yield from (node for block in self.blocks() for node in nodes_in(block))
        yield from (node for value in self.first_values() for node in nodes(value))

    def with_blocks(self, change: Callable[[Block, set[str]], Block]) -> "Outline":
        """`change` gets each block, and the names that are its results."""
        return replace(
            self,
            body=change(self.body, self.stored),
            methods={k: change(x, self.stored) for k, x in self.methods.items()},
            functions={
                op: replace(each, body=change(each.body, {each.result}))
                for op, each in self.functions.items()
            },
        )

    def with_first_values(self, change: Callable[[Expr], Expr]) -> "Outline":
        starts = (
            replace(
                s,
                value=change(s.value),
                sizes=None if s.sizes is None else change(s.sizes),
            )
            for s in self.starts
        )
        return replace(self, starts=tuple(starts))

    def with_nodes(self, change: Callable[[Expr], Expr]) -> "Outline":
        changed = self.with_blocks(lambda block, _: mapped_block(block, change))
        return changed.with_first_values(lambda value: mapped(value, change))
