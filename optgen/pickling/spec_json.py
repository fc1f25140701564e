"""A spec as it was read, to JSON and back. Users' pickles hold this text.

So the names of the records, of their fields and of the operations are a stored format.
A new field needs a default, which older pickles take. Any other change needs a new
`FORMAT`, and `from_json` must go on reading the older ones.

An array is a tuple. Whatever else JSON lacks is an object with one key, its kind.
"""

import ast
import dataclasses
import json
from typing import Any

import sympy

from optgen.errors import OptgenError, Position
from optgen.language.declarations import Conventions, Input, Peer, Shared, State
from optgen.language.expressions import call, literal, split
from optgen.language.program import (
    REQUIRED,
    Check,
    Choice,
    Equation,
    Hyperparameter,
    Method,
    Passed,
    Program,
    Repeat,
    Stored,
)

FORMAT = 1
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        Check, Choice, Conventions, Equation, Hyperparameter, Input, Method, Passed,
        Peer, Position, Program, Repeat, Shared, State, Stored,
    )
}  # fmt: skip


def to_json(program: Program) -> str:
    constants = program.conventions.group_constants
    # Warnings and advice on patches are for the spec's writer, and change no code.
    conventions = dataclasses.replace(
        program.conventions,
        group_constants={key: _as_generated(x) for key, x in constants.items()},
        unpatchable={},
    )
    spec = dataclasses.replace(program, conventions=conventions, warnings=())
    return json.dumps({"format": FORMAT, "spec": _encoded(spec)}, ensure_ascii=False)


def from_json(text: str) -> Program:
    stored = json.loads(text)
    if stored["format"] > FORMAT:
        raise _too_new(f"format {stored['format']}")
    return _decoded(stored["spec"])


def _too_new(what: str) -> OptgenError:
    return OptgenError(
        f"this class was pickled by a newer optgen, with {what}; upgrade optgen to open it"
    )


def _as_generated(constant: Any) -> Any:
    """A group constant, which may be any library's number, as generated code has it."""
    if isinstance(constant, tuple | list):
        kind = tuple if isinstance(constant, tuple) else list
        return kind(map(_as_generated, constant))
    try:
        return ast.literal_eval(repr(constant))
    except ValueError:  # Such as `inf` or `1/3`.
        return float(constant)


def _encoded(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, list):
        return {"list": _encoded(tuple(value))}
    if isinstance(value, dict):
        return {"dict": {key: _encoded(item) for key, item in value.items()}}
    if isinstance(value, sympy.Expr):
        return {"expression": _terms(value)}
    if value is REQUIRED:
        return {"required": None}
    if callable(value):
        return {"function": None}
    if type(value) in _RECORDS.values():
        names = (field.name for field in dataclasses.fields(value))
        return {type(value).__name__: {n: _encoded(getattr(value, n)) for n in names}}
    if hasattr(value, "item"):  # One of NumPy's scalars.
        return value.item()
    raise TypeError(f"a spec that holds a {type(value).__name__} cannot be stored")


def _already_read() -> bool:
    """Replaces each stored function, lambdas and `is_current` alike: all was read already."""
    return True


def _decoded(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decoded, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "list":
        return list(_decoded(content))
    if kind == "expression":
        return _expression(content)
    if kind in ("required", "function"):
        return REQUIRED if kind == "required" else _already_read
    if kind != "dict" and kind not in _RECORDS:
        raise _too_new(f"a `{kind}`")
    items = {key: _decoded(item) for key, item in content.items()}
    if kind == "dict":
        return items
    if unknown := items.keys() - {f.name for f in dataclasses.fields(_RECORDS[kind])}:
        raise _too_new(f"`{kind}.{min(unknown)}`")
    return _RECORDS[kind](**items)


def _terms(expr: sympy.Expr) -> list[Any]:
    """`expr` as a flat list in prefix order, as it may nest deeper than JSON's parser can."""
    terms: list[Any] = []
    waiting = [expr]
    while waiting:
        term = waiting.pop()
        name, args = split(term)
        if name == "symbol":
            terms.append(args[0])
        elif name == "text":
            terms.append({"text": args[0]})
        elif name != "number":
            terms.append([name, len(args)])
            waiting += reversed(args)
        elif term.is_Rational:
            terms.append(term.p if term.q == 1 else {"ratio": [term.p, term.q]})
        elif term.is_NumberSymbol:
            terms.append({"constant": type(term).__name__})
        else:
            terms.append(args[0])
    return terms


def _expression(terms: list[Any]) -> sympy.Expr:
    done: list[sympy.Expr] = []
    for term in reversed(terms):
        match term:
            case str():
                done.append(sympy.Symbol(term))
            case [name, count]:
                done.append(call(name, *[done.pop() for _ in range(count)]))
            case int():
                done.append(sympy.Integer(term))
            case {"ratio": ratio}:
                done.append(sympy.Rational(*ratio))
            case {"constant": name}:
                done.append(getattr(sympy.S, name))
            case {"text": text}:
                done.append(literal(text))
            case _:
                done.append(literal(term))
    return done.pop()
