"""Checks the values that `explain` is to take as fixed."""

from collections.abc import Collection, Mapping
from typing import Any

from optgen.errors import (
    OptgenError,
    SpecError,
    described,
    no_hyperparameter,
    suggestion,
)
from optgen.explaining.pruning import refused_asserts
from optgen.explaining.trees import nodes_in, op_of, parts
from optgen.language.expressions import python_value
from optgen.language.printing import expression_text
from optgen.language.program import REQUIRED, Check, Hyperparameter, Program, walk
from optgen.language.read_signature import plain_constant


def check_keys(programs: Collection[Program], keys: Collection[str]) -> None:
    """Each key must be a hyperparameter of at least one of the specs."""
    known = dict.fromkeys(
        h.name for program in programs for h in program.hyperparameters
    )
    for key in keys:
        if key not in known:
            if len(programs) > 1:
                raise OptgenError(
                    f"none of these specs has a hyperparameter `{key}`{suggestion(key, known)}"
                )
            raise no_hyperparameter([*programs][0].name, key, known)


def checked(
    program: Program, settings: Mapping[str, Any], defaults: bool
) -> dict[str, Any]:
    """The spec's own share of `settings`; with `defaults`, its other switches too.

    An assert refuses them only if no value of the other hyperparameters could meet it.
    """
    given = {
        h.name: _value(program, h, settings[h.name])
        for h in program.hyperparameters
        if h.name in settings
    }
    usual = {
        h.name: h.default
        for h in program.hyperparameters
        if defaults and h.name not in given and _is_switch(program, h)
    }
    for check in refused_asserts(program, given | usual) if given else ():
        others = " beside the defaults of its other switches" * (
            not refused_asserts(program, given)
        )
        raise SpecError(
            f"{program.name} refuses {described(given)}{others}: {_reason(check)}",
            check.position,
        )
    return given | usual


def _reason(check: Check) -> str:
    if check.message and all(isinstance(part, str) for part in check.message):
        return "".join(check.message)
    return f"it needs {expression_text(check.test)}"


def _is_switch(program: Program, hyper: Hyperparameter) -> bool:
    """A whole number is one if an assert lists its values, or it counts dimensions."""
    if hyper.default is None or isinstance(hyper.default, bool | str):
        return True
    asserts = tuple(s for s in walk(program.body) if isinstance(s, Check))
    choices = {
        args[1]
        for op, args in map(parts, nodes_in(asserts))
        if op == "eq" and getattr(args[0], "name", "") == hyper.name
    }
    return type(hyper.default) is int and (
        len(choices) > 2 or hyper.name in program.conventions.blockwise
    )


def _value(program: Program, hyper: Hyperparameter, given: Any) -> Any:
    try:
        value = plain_constant(given)
    except SpecError:
        wanted = "a number, bool, string, None or a tuple of these"
    else:
        named = {
            python_value(x)
            for x in nodes_in(program.body)
            if op_of(x) in ("text", "none")
        }
        is_table = any(op_of(x) in ("len", "nesting") for x in nodes_in(program.body))
        wanted = _misfit(value, hyper.default, named, is_table and not hyper.parts)
        if hyper.parts and hyper.default is REQUIRED:
            wanted = _misfit(value, (0.0,) * len(hyper.parts), named, False)
    if wanted:
        raise OptgenError(
            f"{program.name}'s `{hyper.name}` must be {wanted}, not {given!r}"
        )
    return value


def _misfit(value: Any, default: Any, named: Collection[Any], is_table: bool) -> str:
    """What `value` should be, if it is not. `named` has the strings and None that the
    equations mention."""
    if default is None or default is REQUIRED or isinstance(default, str):
        return ""
    if not isinstance(value, tuple) and value in named:
        return ""
    if isinstance(default, bool):
        return "" if value in (True, False) else "True or False"
    if not isinstance(default, tuple):
        return "" if isinstance(value, int | float) else "a number"
    if is_table:
        return "" if isinstance(value, tuple) else "a tuple"
    fits = isinstance(value, tuple) and len(value) == len(default)
    if fits and not any(
        _misfit(*pair, named, False) for pair in zip(value, default, strict=True)
    ):
        return ""
    return f"{len(default)} values like {default!r}"
