"""The docstring of a generated class."""

from optgen.ir.algorithm import Algorithm, Slot
from optgen.ir.nodes import TRUE
from optgen.language.declarations import State
from optgen.language.printing import block_lines
from optgen.language.program import REQUIRED

_SIZES = {
    None: "like the parameter",
    "scalar": "one number",
    "row": "one number for each row",
    "column": "one number for each column",
}


def state_size(slot: Slot) -> str:
    declared = slot.stored.declared
    if not isinstance(declared, State):
        return "shared, in every group"
    size = "of its own shape" if slot.sizes else _SIZES[declared.shape]
    return size if slot.exists is TRUE else f"{size}, where it is used"


def class_docstring(algorithm: Algorithm) -> str:
    program = algorithm.program
    arguments = [
        f"{h.name}: {'required' if h.default is REQUIRED else f'default {h.default!r}'}"
        for h in program.hyperparameters
    ]
    sections = {
        f"Equations, for parameter {program.param} with gradient {program.grad} at step {program.step}": block_lines(
            program.body
        ),
        "Args": ["params: the parameters, or dicts that define groups", *arguments],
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
