"""The C back end: a loop for each stage. The runtime's driver feeds it tiles."""

from optgen.backends.code import Code
from optgen.backends.kernel import Dialect, Kernel
from optgen.backends.templates import render
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Node, Type
from optgen.ir.stages import Schedule, Stage


def _literal(node: Node) -> Code:
    return Code(f"(real){node.attr!r}", 7)


_C = Dialect(lambda row: row.c, "{0} ? {1} : {2}", literal=_literal)


def c_source(algorithm: Algorithm, schedule: Schedule) -> str:
    return "\n".join(_stage(algorithm, schedule, stage) for stage in schedule.stages)


def _stage(algorithm: Algorithm, schedule: Schedule, stage: Stage) -> str:
    kernel = Kernel(algorithm, schedule, stage, _C)
    pointers: dict[int, str] = {}

    def pointer(place: int, hint: str) -> str:
        return pointers.setdefault(place, kernel.names.of(place, f"{hint}_data"))

    loads = [
        (kernel.operands[i], pointer(i, kernel.operands[i]), kernel.exists[i])
        for i in stage.reads
    ]
    place = len(kernel.operands)
    loads += [
        (name, pointer(i, name), None)
        for i, name in enumerate(kernel.inputs.values(), place)
    ]
    stores = []
    for index, (output, result) in enumerate(
        zip(stage.outputs, kernel.results, strict=True), place + len(kernel.inputs)
    ):
        stored = output.action == "store" and isinstance(output.where, int)
        target = (
            pointer(int(output.where or 0), kernel.operands[int(output.where or 0)])
            if stored
            else pointer(index, output.action)
        )
        stores.append((target, result, kernel.when(output.wanted)))
    return render(
        "stage.c.jinja",
        index=schedule.stages.index(stage),
        switches={
            name: schedule.switches.index(node)
            for node, name in kernel.switches.items()
        },
        pointers=dict(sorted(pointers.items())),
        scalars=list(kernel.scalars.values()),
        loads=loads,
        statements=[
            ("int" if kind is Type.BOOL else "real", name, text)
            for name, kind, text in kernel.statements
        ],
        stores=stores,
    )
