"""The C back end: for each stage, the loop over a run of elements.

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
    literal=lambda node: Code(f"(real){node.attr!r}", 7),
    reserved=("at", "load", "store", "word", "int32_t"),
)


def c_source(algorithm: Algorithm, schedule: Schedule) -> str:
    return "\n".join(_stage(algorithm, schedule, stage) for stage in schedule.stages)


def _format(output: Output) -> str:
    if output.action == "store":
        return f"FORMAT_{output.where}, ROUNDING_{output.where}"
    return f"{'BFLOAT16' if output.keeps_bfloat16 else 'REAL'}, NEAREST"


def _stage(algorithm: Algorithm, schedule: Schedule, stage: Stage) -> str:
    kernel, name = Kernel(algorithm, schedule, stage, _C), schedule.stages.index(stage)
    first_result = len(kernel.operands)
    first_input = first_result + sum(x.action != "store" for x in stage.outputs)
    entries = {f"stage_{name}": "REAL"}
    if stage.inputs and any(
        x.keeps_bfloat16 for s in schedule.stages for x in s.outputs
    ):
        entries[f"stage_{name}_bfloat16"] = "BFLOAT16"
    outputs = zip(stage.outputs, kernel.results, strict=True)
    return render(
        "c/stage.c.jinja",
        entries=entries,
        switches={x: schedule.switches.index(n) for n, x in kernel.switches.items()},
        scalars=list(kernel.scalars.values()),
        operands=[(index, kernel.operands[index]) for index in stage.reads],
        inputs=list(enumerate(kernel.inputs.values(), first_input)),
        statements=[
            ("int" if kind is Type.BOOL else "real", target, text)
            for target, kind, text in kernel.statements
        ],
        stores=[
            (
                output.where if output.action == "store" else place,
                "" if output.wanted is TRUE else kernel.switches[output.wanted],
                _format(output),
                value,
            )
            for place, (output, value) in enumerate(outputs, first_result)
        ],
    )
