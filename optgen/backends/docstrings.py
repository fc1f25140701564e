"""The docstring of a generated class."""

import textwrap
from collections.abc import Mapping
from types import MappingProxyType

from optgen.ir.algorithm import Algorithm, Slot
from optgen.ir.nodes import TRUE
from optgen.language.declarations import State
from optgen.language.liveness import without_asserts
from optgen.language.printing import block_lines
from optgen.language.program import REQUIRED, Hyperparameter

PARAMS = "the parameters, or dicts that define groups"
_ARGUMENT_WIDTH = 88 - 8

_SIZES = {
    None: "like the parameter",
    "scalar": "one number",
    "row": "one number for each row",
    "column": "one number for each column",
}


def state_size(slot: Slot) -> str:
    declared = slot.stored.declared
    if not isinstance(declared, State):
        return "one for each group" if slot.per_group else "shared, in every group"
    size = "of its own shape" if slot.sizes else _SIZES[declared.shape]
    return size if slot.exists is TRUE else f"{size}, where it is used"


def default_text(hyper: Hyperparameter) -> str:
    return "required" if hyper.default is REQUIRED else f"default {hyper.default!r}"


def argument_lines(name: str, text: str, note: str = "") -> list[str]:
    """An entry of `Args:`, wrapped for a class's docstring. The `note` stays whole."""
    *lines, last = textwrap.wrap(
        f"{name}: {text}",
        _ARGUMENT_WIDTH,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    if note and len(f"{last} {note}") > _ARGUMENT_WIDTH:
        return [*lines, last, f"    {note}"]
    return [*lines, f"{last} {note}".rstrip()]


def class_docstring(
    algorithm: Algorithm, keywords: Mapping[str, str] = MappingProxyType({})
) -> str:
    """`keywords` describes the arguments that follow the hyperparameters."""
    program = algorithm.program
    arguments = argument_lines("params", PARAMS)
    for hyper in program.hyperparameters:
        note = f"({default_text(hyper)})" if hyper.doc else default_text(hyper)
        arguments += argument_lines(hyper.name, hyper.doc, note)
    for name, text in keywords.items():
        arguments += argument_lines(name, text)
    sections = {
        f"Equations, for parameter {program.param} with gradient {program.grad} at step {program.step}": block_lines(
            without_asserts(program, program.body)
        ),
        "Args": arguments,
        "Inputs of `step`": [
            f"{each.key} ({each.name}): {'one number' if each.is_scalar else _SIZES[None]}"
            for each in program.inputs
        ],
        "State": [
            f"{slot.stored.key} ({slot.stored.name}): {state_size(slot)}"
            for slot in algorithm.slots
        ],
    }
    parts = [program.doc or f"The {program.name} optimizer."]
    parts += [
        "\n    ".join([f"{title}:", *lines])
        for title, lines in sections.items()
        if lines
    ]
    credits = {
        "Paper": program.conventions.paper,
        "Follows": program.conventions.follows,
    }
    parts.append(
        "\n".join(f"{title}: {text}" for title, text in credits.items() if text)
    )
    return "\n\n".join(filter(None, parts))
