"""The C back end: for each stage, a function of one element.

Its `values` are the operands, then the outputs that are not stores, then the inputs.
The runtime puts the loop, and the loads and stores for each format, around it.
"""

from optgen.backends.code import Code
from optgen.backends.kernel import Dialect, Kernel
from optgen.backends.templates import render
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Node, Type
from optgen.ir.stages import Schedule, Stage


def _literal(node: Node) -> Code:
    return Code(f"(real){node.attr!r}", 7)


_C = Dialect(
    lambda row: row.c,
    "{0} ? {1} : {2}",
    literal=_literal,
    reserved=("values", "word"),
)


def c_source(algorithm: Algorithm, schedule: Schedule) -> str:
    return "\n".join(_stage(algorithm, schedule, stage) for stage in schedule.stages)


def _stage(algorithm: Algorithm, schedule: Schedule, stage: Stage) -> str:
    kernel = Kernel(algorithm, schedule, stage, _C)
    first_output = len(kernel.operands)
    places = [
        output.where if output.action == "store" else place
        for place, output in enumerate(stage.outputs, first_output)
    ]
    first_input = first_output + sum(
        output.action != "store" for output in stage.outputs
    )
    return render(
        "stage.c.jinja",
        index=schedule.stages.index(stage),
        count=first_input + len(kernel.inputs),
        switches={
            name: schedule.switches.index(node)
            for node, name in kernel.switches.items()
        },
        scalars=list(kernel.scalars.values()),
        loads=[(i, kernel.operands[i]) for i in stage.reads]
        + list(enumerate(kernel.inputs.values(), first_input)),
        statements=[
            ("int" if kind is Type.BOOL else "real", name, text)
            for name, kind, text in kernel.statements
        ],
        stores=list(zip(places, kernel.results, strict=True)),
    )
