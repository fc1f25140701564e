"""The plain class's docstring, which says what each argument does."""

import textwrap
from collections.abc import Sequence

from sympy import Expr

from optgen.language.expressions import split
from optgen.language.printing import block_lines, equation_text, expression_text
from optgen.language.program import (
    Block,
    Check,
    Choice,
    Equation,
    Hyperparameter,
    Program,
    Repeat,
    read,
    walk,
)

_WIDTH = 88 - 4
_LONGEST_QUOTE = 140


def _own_reads(statement: Equation | Choice | Repeat) -> set[str]:
    if isinstance(statement, Equation):
        return read((statement,))
    expr = statement.count if isinstance(statement, Repeat) else statement.test
    return {symbol.name for symbol in expr.free_symbols}


def _first_equation(block: Block) -> str:
    equations = (s for s in walk(block) if isinstance(s, Equation))
    return next(map(equation_text, equations), "")


def _chosen_by(name: str, expr: Expr) -> Expr | None:
    """The first `a if name else b` within `expr`."""
    op, args = split(expr)
    if op == "where" and split(args[0]) == ("symbol", (name,)):
        return expr
    inner = (_chosen_by(name, arg) for arg in args if isinstance(arg, Expr))
    return next((found for found in inner if found is not None), None)


def _role(program: Program, hyper: Hyperparameter) -> str:
    """What a hyperparameter does, in the words of the first equation that reads it."""
    names, parts = {hyper.name}, ""
    for statement in walk(program.body):
        if isinstance(statement, Check) or not names & _own_reads(statement):
            continue
        if isinstance(statement, Repeat):
            return f"Sets the number of rounds of `{_first_equation(statement.body)}`."
        if isinstance(statement, Choice):
            if not (equation := _first_equation(statement.then)):
                continue
            test = expression_text(statement.test)
            if test in (hyper.name, f"{hyper.name} != 0", f"{hyper.name} is not None"):
                return f"If set, `{equation}`."
            return f"Where `{test}`, `{equation}`."
        # One of the names in `a, b = whole`, which has no line of its own.
        lines = block_lines((statement,))
        if not lines or lines[0] != equation_text(statement):
            names.add(statement.target)
            parts = parts or f"({', '.join(hyper.parts)})" if hyper.parts else ""
            continue
        if (chosen := _chosen_by(hyper.name, statement.value)) is not None:
            return f"Chooses `{expression_text(chosen)}`."
        return f"{parts}, as in `{lines[0]}`." if parts else f"As in `{lines[0]}`."
    for state in program.stored:
        if hyper.name in {symbol.name for symbol in state.init.free_symbols}:
            return f"Sets the first value of the state `{state.key}`."
    return "No equation reads it."


def _explanation(program: Program, hyper: Hyperparameter) -> str:
    if hyper.name == "lr":
        return "The learning rate."
    return textwrap.shorten(_role(program, hyper), _LONGEST_QUOTE, placeholder=" ...`")


def _choices(only: Sequence[str]) -> dict[str, str]:
    if len(only) == 1:
        return {"foreach, fused, implementation": f'This file has only "{only[0]}".'}
    *others, last = (f'"{name}"' for name in only)
    default = "foreach" if "foreach" in only else "single"
    return {
        "implementation": f'{", ".join(others)} or {last}; by default "{default}".',
        "foreach, fused": "The same choice, as torch spells it.",
    }


def class_docstring(program: Program, only: Sequence[str]) -> str:
    arguments = {
        "params": "The parameters, or dicts that define groups of them.",
        **{h.name: _explanation(program, h) for h in program.hyperparameters},
        "maximize": "Whether to climb the gradient.",
        **_choices(only),
    }
    lines = [program.doc or f"The {program.name} optimizer.", ""]
    if program.conventions.paper:
        lines += [*textwrap.wrap(program.conventions.paper, _WIDTH), ""]
    lines.append("Args:")
    for name, text in arguments.items():
        lines += textwrap.wrap(
            f"{name}: {text}", _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    return "\n".join(lines)
