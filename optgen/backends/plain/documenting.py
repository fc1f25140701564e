"""The plain class's docstring, which says what each argument does."""

import textwrap
from collections.abc import Sequence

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
    does = {
        "single": '"single" (a tensor at a time)',
        "foreach": '"foreach" (many at a time)',
        "fused": '"fused" (by torch.compile)',
    }
    *others, last = (does[name] for name in only)
    default = "foreach" if "foreach" in only else "single"
    return {
        "implementation": f'{", ".join(others)} or {last}. The default is "{default}".',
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
