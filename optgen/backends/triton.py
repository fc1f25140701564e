"""The Triton back end: a kernel for each stage."""

import re
from dataclasses import replace

from optgen.backends.code import Code
from optgen.backends.kernel import Dialect, Kernel
from optgen.backends.templates import render
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Type
from optgen.ir.stages import Schedule, Stage
from optgen.kernel_text import TEMPLATES

_TRITON = Dialect(
    lambda row: row.triton,
    "{1} if {0} else {2}",
    ("uniform(part, {0}, {1}, {2}, 0)", "normal(part, {0}, {1}, {2})"),
    literal=lambda node: Code(f"real({node.attr!r})"),
)
_INPUT_ARGUMENTS = "input pitch itemsize outer per_outer inner per_inner".split()


def triton_source(algorithm: Algorithm, schedule: Schedule) -> str:
    return "\n".join(_stage(algorithm, schedule, stage) for stage in schedule.stages)


def _stage(algorithm: Algorithm, schedule: Schedule, stage: Stage) -> str:
    inputs = range(len(stage.inputs))
    # The runtime's check tells by these names which scalars are true or false.
    scalars = [
        f"scalar{j}{'_test' * (x.type is Type.BOOL)}, address{j}, stride{j}"
        for j, x in enumerate(stage.scalars)
    ]
    stored = [output.where for output in stage.outputs if output.action == "store"]
    outputs = {j: x for j, x in enumerate(stage.outputs) if x.action != "store"}
    slots = [j for j in range(len(schedule.operands)) if j in (*stage.reads, *stored)]
    rows = {
        j: "tl.int16" if x.keeps_bfloat16 else "REAL"
        for j, x in outputs.items()
        if x.action == "keep" or x.where is not None
    }
    # The other outputs are reductions of everything, with one value for each tile.
    reductions = {
        j: "amax" if x.action == "amax" else "sum"
        for j, x in outputs.items()
        if j not in rows
    }
    arguments = ["count", "sizes", "firsts", "keys", "skip"]
    arguments += [f"table{j}" for j in range(len(schedule.operands))]
    arguments += [f"{name}{j}" for j in inputs for name in _INPUT_ARGUMENTS]
    arguments += scalars
    arguments += [f"output{j}" for j in outputs]
    aligned = [f"at{j}[0] | at{j}[1]" for j in slots]
    aligned += [f"from{j} * (itemsize{j} != 0)" for j in inputs]
    aligned += [f"to{j}" for j in rows]
    # No variable of the spec may take a name that the kernel or Triton's interpreter uses.
    template = (TEMPLATES / "triton" / "stage.py.jinja").read_text(encoding="utf-8")
    others = ["interpreter_semantic running_sum running_amax"]
    others += [f"found{j}" for j in reductions]
    around = " ".join([template, *arguments, *aligned, *others])
    dialect = replace(_TRITON, reserved=tuple(re.findall(r"\w+", around)))
    return render(
        "triton/stage.py.jinja",
        index=schedule.stages.index(stage),
        kernel=Kernel(algorithm, schedule, stage, dialect),
        arguments=arguments,
        aligned=aligned,
        scalars=scalars,
        slots=slots,
        rows=rows,
        reductions=reductions,
    )
