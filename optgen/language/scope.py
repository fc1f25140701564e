"""What the names of one function mean while it is read."""

import ast
import builtins
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy

from optgen import limits
from optgen.errors import Position, SpecError, SpecWarning, suggestion
from optgen.language import vocabulary
from optgen.language.dependencies import Dependencies
from optgen.language.expressions import SYMPY_FUNCTIONS, call
from optgen.language.source import Source


@dataclass(frozen=True)
class Outer:
    """A Python object from outside the equations: a constant, function or module."""

    value: Any


def parts_of(name: str) -> sympy.Expr:
    """What the name of a state with a part for each dimension stands for."""
    symbols = (sympy.Symbol(f"{name}[{dim}]") for dim in range(limits.DIMENSIONS))
    return call("parts", *symbols)


@dataclass
class Budget:
    """What all the functions of one spec share: its size, unique names and warnings."""

    statements: int = 0
    terms: int = 0
    depth: int = 0
    draws: int = 0
    """The calls of `rand` and `randn` so far."""
    over_dimensions: Position | None = None
    """The first loop over the parameter's dimensions."""
    labels: Counter[str] = field(default_factory=Counter)
    shown: set[str] = field(default_factory=set)
    """The names that the equations show, which a helper's must not look like."""
    warnings: list[SpecWarning] = field(default_factory=list)
    outside: Dependencies = field(default_factory=Dependencies)

    def spend(self, statements: int = 0, terms: int = 0) -> None:
        self.statements += statements
        self.terms += terms
        if self.statements > limits.EQUATIONS or self.terms > limits.TERMS:
            raise SpecError(
                f"the spec is too large: the limit is {limits.EQUATIONS} statements "
                f"and {limits.TERMS} terms, with helpers inlined and loops unrolled"
            )

    def prefix(self, label: str) -> str:
        """A prefix that no name of the user's can have."""
        self.labels[label] += 1
        count = self.labels[label]
        return f"{label}." if count == 1 else f"{label}#{count}."

    def private(self, name: str) -> str:
        """A helper's own symbol. It prints without the dot, which hides it from patches."""
        numbered = (f"{name}_{count}" for count in itertools.count(2))
        free = next(n for n in itertools.chain([name], numbered) if n not in self.shown)
        self.shown.add(free)
        return f".{free}"


@dataclass
class Scope:
    source: Source
    tree: ast.AST
    prefix: str = ""
    bound: dict[str, sympy.Expr | Outer] = field(default_factory=dict)
    """Names that stand for something of the caller's, or of a patch's base."""
    defined: set[str] = field(default_factory=set)
    partly_defined: dict[str, str] = field(default_factory=dict)
    """For each name that only some paths set, the remedy."""
    spent: dict[str, str] = field(default_factory=dict)
    """For each name that a counted loop has overwritten with its index, the remedy."""
    callers: tuple[Any, ...] = ()
    rename: Callable[[str], str] | None = None
    """Gives each name its symbol, in place of `prefix`."""

    def __post_init__(self) -> None:
        self.outer = self.source.outer_names()
        names = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        self.assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        self.loaded = {node.id for node in names if isinstance(node.ctx, ast.Load)}

    def symbol(self, name: str) -> str:
        return self.rename(name) if self.rename else self.prefix + name

    def define(self, name: str) -> str:
        """The symbol that an assignment to `name` sets."""
        self.defined.add(name)
        self.spent.pop(name, None)
        meaning = self.bound.get(name)
        return meaning.name if isinstance(meaning, sympy.Symbol) else self.symbol(name)

    def look_up(self, name: str) -> sympy.Expr | Outer:
        if name in self.spent:
            raise SpecError(f"`{name}` {self.spent[name]}")
        if name in self.bound:
            return self.bound[name]
        if name in self.defined:
            return sympy.Symbol(self.symbol(name))
        if name in self.partly_defined:
            raise SpecError(f"`{name}` {self.partly_defined[name]}")
        if name in self.assigned:
            raise SpecError(
                f"`{name}` is read before it is set; to carry it from step to step, "
                f'make it an argument: `{name}=State("{name}")`'
            )
        if name in self.outer:
            return Outer(self.outer[name])
        if hasattr(builtins, name):
            return Outer(getattr(builtins, name))
        raise SpecError(f"`{name}` is not defined{self._remedy(name)}")

    def _remedy(self, name: str) -> str:
        if name in vocabulary.WORDS:
            return f"; add `from optgen import {name}`"
        if name in SYMPY_FUNCTIONS:
            return f"; add `from sympy import {name}`"
        if name in ("torch", "math", "np", "numpy"):
            return "; equations use SymPy's functions, as in `from sympy import sqrt`"
        own = suggestion(name, [*self.bound, *self.defined])
        return own or suggestion(name, self.outer)
