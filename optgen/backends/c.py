"""The C back end: for each stage, the equations of one element, and an entry point.

What only the runtime knows, it gives as macros: `SWITCH_n`, and each operand's
`FORMAT_n` and `ROUNDING_n`. A stage's places are the operands, then its results, then
its inputs.
"""

from optgen.backends.code import Code
from optgen.backends.kernel import Dialect, Kernel
from optgen.backends.templates import render
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import TRUE, Type
from optgen.ir.stages import Output, Schedule, Stage

_C = Dialect(
    lambda row: row.c,
    "{0} ? {1} : {2}",
    ("uniform(index, {0}, {1}, {2}, 0)", "normal(index, {0}, {1}, {2})"),
    literal=lambda node: Code(f"(real){node.attr!r}", 7),
    reserved=("values", "word"),
)


def c_header(schedule: Schedule) -> str:
    """An expression for the text that goes before the stages."""
    windows = (
        len(x.inputs) + sum(o.action != "store" for o in x.outputs)
        for x in schedule.stages
    )
    most = len(schedule.operands) + max(windows, default=0)
    return f'"#define MOST_OPERANDS {most}" + C_HEADER'


def c_source(algorithm: Algorithm, schedule: Schedule) -> str:
    return "\n".join(_stage(algorithm, schedule, stage) for stage in schedule.stages)


def _written(output: Output, schedule: Schedule) -> str:
    if output.wanted is TRUE:
        return "WRITE"
    return f"WRITE * SWITCH_{schedule.switches.index(output.wanted)}"


def _accesses(schedule: Schedule, stage: Stage, input_format: str) -> list[str]:
    """For each place, the fields of its `Access`."""
    stores = {x.where: x for x in stage.outputs if x.action == "store"}
    found = []
    for index in range(len(schedule.operands)):
        modes = ["READ"] if index in stage.reads else []
        if index in stores:
            modes.append(_written(stores[index], schedule))
        found.append(f"{' | '.join(modes) or 0}, FORMAT_{index}, ROUNDING_{index}")
    for output in () if stores else stage.outputs:
        form = "BFLOAT16" if output.keeps_bfloat16 else "REAL"
        found.append(f"{_written(output, schedule)}, {form}, NEAREST")
    return found + [f"READ, {input_format}, NEAREST" for _ in stage.inputs]


def _stage(algorithm: Algorithm, schedule: Schedule, stage: Stage) -> str:
    kernel, index = Kernel(algorithm, schedule, stage, _C), schedule.stages.index(stage)
    first_result = len(kernel.operands)
    first_input = first_result + sum(x.action != "store" for x in stage.outputs)
    entries = {f"stage_{index}": _accesses(schedule, stage, "REAL")}
    if stage.inputs and schedule.casts_to_bfloat16:
        entries[f"stage_{index}_bfloat16"] = _accesses(schedule, stage, "BFLOAT16")
    places = [
        output.where if output.action == "store" else place
        for place, output in enumerate(stage.outputs, first_result)
    ]
    return render(
        "c/stage.c.jinja",
        index=index,
        entries=entries,
        switches={x: schedule.switches.index(n) for n, x in kernel.switches.items()},
        scalars=list(kernel.scalars.values()),
        loads=[(place, kernel.operands[place]) for place in stage.reads]
        + list(enumerate(kernel.inputs.values(), first_input)),
        statements=[
            ("int" if kind is Type.BOOL else "real", target, text)
            for target, kind, text in kernel.statements
        ],
        stores=list(zip(places, kernel.results, strict=True)),
    )
