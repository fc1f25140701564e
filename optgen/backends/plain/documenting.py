"""The plain class's docstring, which says what each argument does."""

import textwrap
from collections.abc import Sequence

from optgen.backends.docstrings import PARAMS, argument_lines, default_text
from optgen.language.program import Program

_WIDTH = 88 - 4


def _choices(only: Sequence[str]) -> dict[str, str]:
    if len(only) == 1:
        return {"foreach, fused, implementation": f'this file has only "{only[0]}"'}
    *others, last = (f'"{name}"' for name in only)
    default = "foreach" if "foreach" in only else "single"
    return {
        "implementation": f'{", ".join(others)} or {last}; by default "{default}"',
        "foreach, fused": "the same choice, as torch spells it",
    }


def class_docstring(program: Program, only: Sequence[str]) -> str:
    arguments = {
        "params": PARAMS,
        **{h.name: h.doc or default_text(h) for h in program.hyperparameters},
        "maximize": "whether to climb the gradient",
        **_choices(only),
    }
    lines = [program.doc or f"The {program.name} optimizer.", ""]
    if program.conventions.paper:
        lines += [*textwrap.wrap(program.conventions.paper, _WIDTH), ""]
    lines.append("Args:")
    for name, text in arguments.items():
        lines += [f"    {line}" for line in argument_lines(name, text)]
    return "\n".join(lines)
