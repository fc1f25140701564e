"""`optgen explain`: specs as text and as a Markdown page."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optgen.backends.docstrings import (
    argument_lines,
    class_docstring,
    default_text,
    state_size,
)
from optgen.checking.verification import runnable
from optgen.errors import described
from optgen.explaining.costs import SHAPE, STEP, Costs, costs
from optgen.ir.algorithm import Algorithm
from optgen.language.liveness import without_asserts
from optgen.language.printing import block_lines
from optgen.language.program import REQUIRED, Block, Program

_CASE = f"for a {SHAPE[0]} x {SHAPE[1]} float32 parameter at step {STEP}"
_SETTING = f"{_CASE}, with the default arguments"


def _costs(algorithm: Algorithm) -> Costs:
    with runnable(algorithm):
        return costs(algorithm)


def _counts(counter: Counter[str]) -> str:
    ordered = sorted(counter.items(), key=lambda entry: (-entry[1], entry[0]))
    parts = ", ".join(f"{count} {name}" for name, count in ordered)
    return f"{counter.total()} ({parts})" if counter else "none"


def _bytes(cost: Costs) -> str:
    return f"{round(cost.state_bytes, 3):g}"


def _cost_lines(cost: Costs) -> list[str]:
    traffic = "; ".join(
        f"reads {reads}, writes {writes}" for reads, writes in cost.passes
    )
    return [
        f"state bytes per parameter: {_bytes(cost)}",
        f"operations per element: {_counts(cost.elementwise)}",
        f"reductions and matrix operations: {_counts(cost.others)}",
        f"passes over memory, fused or native: {len(cost.passes)} ({traffic})",
    ]


def _equations(program: Program, body: Block) -> list[str]:
    return block_lines(without_asserts(program, body))


def _under(title: str, lines: list[str]) -> str:
    return "\n    ".join([f"{title}:", *lines])


def _methods(program: Program) -> list[str]:
    return [_under(f"{m.name}()", _equations(program, m.body)) for m in program.methods]


def cost_section(algorithm: Algorithm, settings: Mapping[str, Any]) -> list[str]:
    """A heading, and its lines."""
    program = algorithm.program
    changed = (
        replace(h, default=settings.get(h.name, h.default))
        for h in program.hyperparameters
    )
    cost = _costs(
        replace(algorithm, program=replace(program, hyperparameters=tuple(changed)))
    )
    case = (
        f"{_CASE}, with {described(settings)} and the other defaults"
        if settings
        else _SETTING
    )
    return [f"Cost, {case}:", *_cost_lines(cost)]


def of_spec(algorithm: Algorithm, shown: Program, cost: list[str]) -> str:
    """`shown` is the algorithm's program, or what pruning has left of it."""
    slots = tuple(slot for slot in algorithm.slots if slot.stored in shown.stored)
    head = f"{shown.name}: {class_docstring(replace(algorithm, program=shown, slots=slots))}"
    return "\n\n".join([head, *_methods(shown), "\n    ".join(cost)])


def of_patch(program: Program, after: str) -> str:
    arguments = [
        line
        for h in program.hyperparameters
        for line in argument_lines(
            h.name, h.doc, f"({default_text(h)})" if h.doc else default_text(h)
        )
    ]
    sections = {
        f"Equations, after `{after}`": _equations(program, program.body),
        "Args": arguments,
        "State": [f"{state.key} ({state.name})" for state in program.stored],
        **{f"{m.name}()": _equations(program, m.body) for m in program.methods},
    }
    paper = program.conventions.paper
    parts = [
        f"{program.name}: {program.doc or 'A patch.'}",
        *(_under(title, lines) for title, lines in sections.items() if lines),
        paper and f"Paper: {paper}",
    ]
    return "\n\n".join(filter(None, parts))


def _signature(program: Program) -> str:
    arguments = ", ".join(
        h.name if h.default is REQUIRED else f"{h.name}={h.default!r}"
        for h in program.hyperparameters
    )
    lines = textwrap.wrap(arguments, 84, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([f"{program.name}(params,", *lines]).rstrip(",") + ")"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _argument_table(program: Program) -> str:
    rows = [
        f"| `{h.name}` | {_cell(h.doc)} |" for h in program.hyperparameters if h.doc
    ]
    return "\n".join(["| argument | means |", "| --- | --- |", *rows]) if rows else ""


def _section(algorithm: Algorithm, cost: Costs) -> str:
    program, conventions = algorithm.program, algorithm.program.conventions
    step = "\n".join(_equations(program, program.body))
    code = "\n\n".join([_signature(program), step, *_methods(program)])
    facts = [
        *([f"paper: {conventions.paper}"] if conventions.paper else []),
        *([f"follows: `{conventions.follows}`"] if conventions.follows else []),
        *(
            f"state `{s.stored.key}` (`{s.stored.name}`): {state_size(s)}"
            for s in algorithm.slots
        ),
        *_cost_lines(cost),
    ]
    parts = [
        f"## {program.name}",
        program.doc,
        f"```text\n{code}\n```",
        _argument_table(program),
        "\n".join(f"- {fact}" for fact in facts),
    ]
    return "\n\n".join(filter(None, parts))


def as_markdown(algorithms: list[Algorithm]) -> str:
    ordered = sorted(algorithms, key=lambda algorithm: algorithm.program.name.lower())
    found = [(algorithm, _costs(algorithm)) for algorithm in ordered]
    table = [
        "| optimizer | state bytes per parameter | passes | summary |",
        "| --- | --- | --- | --- |",
    ]
    for algorithm, cost in found:
        name, doc = algorithm.program.name, algorithm.program.doc
        first, *rest = doc.split("\n\n")
        summary = " ".join(
            [first, *(part for part in rest if part.startswith("With `"))]
        )
        table.append(
            f"| [{name}](#{name.lower()}) | {_bytes(cost)} | {len(cost.passes)} | {_cell(summary)} |"
        )
    return "\n\n".join(
        [
            "# Catalogue",
            "Written from the specs by `optgen explain TARGET --markdown`. Do not edit.",
            f"Costs are counted, not timed, {_SETTING}.",
            "\n".join(table),
            *(_section(algorithm, cost) for algorithm, cost in found),
        ]
    )
