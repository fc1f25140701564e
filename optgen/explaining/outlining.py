"""From a spec or a patch to its outline, in which nothing is pruned yet."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from sympy import Expr

from optgen.errors import SpecError
from optgen.explaining.outline import STEP, Argument, Outline, Start, old
from optgen.explaining.outline_reader import Helpers, OutlineReader
from optgen.explaining.reading import Equations, asked_for, read_program, sources
from optgen.explaining.trees import WHOLE, mapped, names, parts, substituted
from optgen.language.declarations import Patch
from optgen.language.expressions import call, literal
from optgen.language.program import (
    REQUIRED,
    SKIP,
    Block,
    Check,
    Choice,
    Equation,
    Hyperparameter,
    Program,
    Repeat,
    assigned,
)
from optgen.language.read_lambdas import read_function
from optgen.language.read_signature import Signature
from optgen.language.read_statements import MakeReader, StatementReader
from optgen.language.scope import Budget

_PART = re.compile(r"([^.\[]+)\[(.+)\]")
_INDEX = "dim@first value"


def read_outline(spec: Equations, settings: Mapping[str, Any]) -> Outline:
    """`spec` is free of mistakes."""
    for keeps_loops in (True, False):
        helpers: Helpers = {}
        reader = functools.partial(
            OutlineReader, helpers=helpers, keeps_loops=keeps_loops
        )
        # What follows a loop may rest on its being unrolled.
        with suppress(SpecError):
            return _outline(spec, settings, reader, helpers)
    return _outline(spec, settings, StatementReader, {})


def _outline(
    spec: Equations, settings: Mapping[str, Any], reader: MakeReader, helpers: Helpers
) -> Outline:
    program = read_program(spec, reader)
    starts = tuple(_starts(spec, program, reader))
    arguments: dict[str, Argument] = {}
    given = {program.step: STEP}
    for hyper in program.hyperparameters:
        found = _arguments(hyper, settings)
        symbols = list(map(sympy.Symbol, found))
        given[hyper.name] = (
            call("tuple", *symbols) if _has_parts(hyper, settings) else symbols[0]
        )
        arguments |= found
    # A step may assign a hyperparameter's name, and the next one starts afresh.
    opening = tuple(
        Equation(k, x, program.position, implied=True) for k, x in given.items()
    )
    outline = Outline(
        program.name,
        program.param,
        program.grad,
        arguments,
        starts,
        program.inputs,
        opening + program.body,
        {method.name: opening + method.body for method in program.methods},
        dict(filter(None, helpers.values())),
        program.conventions.sparse == "only",
    )
    if isinstance(spec, Patch):
        taken = (arg.arg for arg in Signature(spec.source).plain)
        borrowed = tuple(name for name in taken if name != program.step)
        outline = replace(outline, borrowed=borrowed, after=spec.after)
    outline = outline.with_first_values(
        lambda x: mapped(substituted(x, given), _plain_node)
    )
    return outline.with_blocks(lambda block, _: _plain(block))


def _has_parts(hyper: Hyperparameter, settings: Mapping[str, Any]) -> bool:
    value = settings.get(hyper.name, hyper.default)
    fits = isinstance(value, tuple) and len(value) == len(hyper.parts)
    return bool(hyper.parts) and (fits or value is REQUIRED)


def _arguments(
    hyper: Hyperparameter, settings: Mapping[str, Any]
) -> dict[str, Argument]:
    key, value = hyper.name, settings.get(hyper.name, hyper.default)
    if not _has_parts(hyper, settings):
        return {f"{key}@{key}": Argument(key, value, key in settings)}
    return {
        f"{f'{key}_{i}' if part == '_' else part}@{key} {i}": Argument(
            key, value if value is REQUIRED else value[i], key in settings
        )
        for i, part in enumerate(hyper.parts)
    }


def _starts(spec: Equations, program: Program, reader: MakeReader) -> Iterator[Start]:
    keys = (hyper.name for hyper in program.hyperparameters)
    of_base = asked_for(Signature(spec.source)) if isinstance(spec, Patch) else []
    visible = {
        x: sympy.Symbol(x) for x in (program.param, program.grad, *keys, *of_base)
    }
    budget = Budget()
    for source in sources(spec):
        for arg, written, declared in Signature(source).stored:
            index = _INDEX if getattr(declared, "per_dim", False) else None
            known = visible | ({"dim": sympy.Symbol(index)} if index else {})
            value, sizes = (
                (
                    read_function(x, source, written, known, budget, reader)
                    if callable(x)
                    else None
                )
                for x in (declared.init, getattr(declared, "shape", None))
            )
            value = literal(declared.init) if value is None else value
            yield Start(arg.arg, declared, value, sizes, index)


def _plain(block: Block) -> Block:
    """Without asserts, and with a state's parts under the one name of the state."""
    result: list[Any] = []
    for statement in block:
        match statement:
            case Check():
                pass
            case Equation(target=target, value=value):
                value = mapped(value, _plain_node)
                if (part := _plain_node(sympy.Symbol(target))).args:
                    target, value = part.args[0].name, call(
                        "with_part", *part.args, value
                    )
                result.append(
                    replace(statement, target=target, value=value, whole=None)
                )
            case Choice(test=test, then=then, otherwise=otherwise):
                choice = replace(
                    statement,
                    test=mapped(test, _plain_node),
                    then=_plain(then),
                    otherwise=_plain(otherwise),
                )
                is_value = choice.elementwise and SKIP not in assigned((choice,))
                result += _as_value(choice) if is_value else [choice]
            case Repeat(count=count, body=body):
                count = mapped(count, _plain_node)
                result.append(replace(statement, count=count, body=_plain(body)))
    return tuple(result)


def _as_value(choice: Choice) -> Block:
    """`a if test else b`, whose arms have the equations of inlined helpers before them."""
    chosen, other = choice.then[-1], choice.otherwise[-1]
    assert isinstance(chosen, Equation) and isinstance(other, Equation)
    value = call("where", choice.test, chosen.value, other.value)
    return (*choice.then[:-1], *choice.otherwise[:-1], replace(chosen, value=value))


def _plain_node(node: Expr) -> Expr:
    op, args = parts(node)
    if op == "symbol" and (match := _PART.fullmatch(node.name)):
        index = (
            literal(int(match[2])) if match[2].isdecimal() else sympy.Symbol(match[2])
        )
        return call("part", sympy.Symbol(match[1]), index)
    if op == "first":
        return call("eq", STEP, literal(1))
    if op == "old" and names(args[0]):
        state = names(args[0])[0]
        return substituted(args[0], {state: old(state)})
    if op in (
        "shape",
        "ndim",
        "machine_eps",
        "dimensions",
        "reduced_shape",
        "is_sparse",
    ):
        return call(op, WHOLE, *args[1:])
    return node
