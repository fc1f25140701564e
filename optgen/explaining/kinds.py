"""Which values are single numbers, and which have the parameter's shape."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sympy import Expr

from optgen.explaining.outline import NOWHERE, STEP, Function, Outline, old
from optgen.explaining.trees import CONSTANTS, FACTS, op_of, parts
from optgen.language.declarations import Shared, State
from optgen.language.printing import REDUCTIONS
from optgen.language.program import (
    Block,
    Choice,
    Equation,
    Passed,
    Program,
    Repeat,
    assigned,
    walk,
)
from optgen.operations import MATRIX_OPERATIONS

NUMBER = "a number, a switch or a table of them"
FULL = "a tensor shaped like the parameter"
ANY = "anything"
Kind = str | tuple[Any, ...] | None
"""One of the three, a tuple of kinds, or None for a name that nothing has assigned yet."""

_ON_THE_HOST = (
    *CONSTANTS, *FACTS, "first", "given", "is_sparse", "is_tensor", "option", "len", "nesting",
    "reduced_shape",
)  # fmt: skip
_SIZES_AT = {"reshape": 1, "unblocks": 1, "fold": 2, "rand": 0, "randn": 0}
_USUAL_NUMBERS = ("lr", "weight_decay")
"""What a patch may take these to be, with no base to ask."""


def _joined(a: Kind, b: Kind) -> Kind:
    if a is None or b is None or a == b:
        return b if a is None else a
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_joined, a, b))
    return ANY


def _declared(declared: State | Shared) -> Kind:
    shape = getattr(declared, "shape", "scalar")
    return FULL if shape is None else NUMBER if shape == "scalar" else ANY


class Kinds:
    """A name has one kind throughout, which holds for every value that it is given."""

    def __init__(
        self,
        given: Mapping[str, Kind],
        stored: Mapping[str, Kind],
        blocks: Iterable[Block],
        functions: Mapping[str, Function],
    ) -> None:
        self._names, self._functions = {**given, **stored}, functions
        flows = [
            x for block in blocks for x in self._flows(block) if x[0] not in stored
        ]
        before = None
        while self._names != before:
            before = dict(self._names)
            for name, value in flows:
                kind = NUMBER if value is None else self.of(value)
                self._names[name] = _joined(self._names.get(name), kind)

    def _flows(self, block: Block) -> Iterator[tuple[str, Expr | None]]:
        for statement in walk(block):
            if isinstance(statement, Equation):
                yield statement.target, statement.value
            elif isinstance(statement, Repeat):
                yield statement.index, None
            elif isinstance(statement, Choice) and statement.elementwise:
                yield from ((x, statement.test) for x in assigned(statement.then[-1:]))

    def of(self, expr: Expr) -> Kind:
        op, args = parts(expr)
        if op == "symbol":
            return self._names.get(expr.name)
        if op in _ON_THE_HOST:
            return NUMBER
        if op in self._functions:
            return self._names.get(self._functions[op].result)
        if op in REDUCTIONS:
            return NUMBER if op_of(args[1]) == "none" else ANY
        if op in _SIZES_AT:
            return FULL if op_of(args[_SIZES_AT[op]]) == "shape" else ANY
        if op in ("cast", "old", "part"):
            return self.of(args[0])
        if op in (*MATRIX_OPERATIONS, "split"):
            return ANY
        kinds = list(map(self.of, args))
        if op == "item":
            whole = kinds[0]
            if not isinstance(whole, tuple):
                return ANY if whole == FULL else whole
            is_known = args[1].is_Integer and 0 <= args[1] < len(whole)
            return whole[int(args[1])] if is_known else ANY
        if None in kinds:
            return None
        if set(kinds) <= {NUMBER}:
            return NUMBER
        if op == "tuple":
            return tuple(kinds)
        if op == "where" and kinds[0] == NUMBER:
            return _joined(kinds[1], kinds[2])
        return FULL if set(kinds) <= {NUMBER, FULL} else ANY

    def is_number(self, expr: Expr) -> bool:
        return self.of(expr) == NUMBER


def _inputs(grad: str, inputs: Iterable[Passed]) -> dict[str, Kind]:
    return {grad: FULL, **{x.name: NUMBER if x.is_scalar else FULL for x in inputs}}


def kinds_of_program(program: Program) -> Kinds:
    numbers = (program.step, *(hyper.name for hyper in program.hyperparameters))
    stored = {state.name: _declared(state.declared) for state in program.stored}
    return Kinds(
        _inputs(program.grad, program.inputs) | dict.fromkeys(numbers, NUMBER),
        stored | {program.param: FULL},
        [program.body, *(method.body for method in program.methods)],
        {},
    )


def kinds_of_outline(outline: Outline) -> Kinds:
    given: dict[str, Kind] = {
        name: NUMBER if name in _USUAL_NUMBERS else ANY for name in outline.borrowed
    }
    numbers = (
        STEP.name,
        *outline.arguments,
        *(s.index for s in outline.starts if s.index),
    )
    given |= _inputs(outline.grad, outline.inputs) | dict.fromkeys(numbers, NUMBER)
    stored = {start.name: _declared(start.declared) for start in outline.starts}
    stored[outline.param] = FULL
    stored |= {old(name).name: kind for name, kind in stored.items()}
    passing = tuple(
        Equation(name, value, NOWHERE)
        for op, args in map(parts, outline.nodes())
        if op in outline.functions
        for name, value in zip(outline.functions[op].parameters, args, strict=True)
    )
    return Kinds(given, stored, [*outline.blocks(), passing], outline.functions)
