"""The Triton back end: each stage's arithmetic on a tile. The runtime loads and stores."""

from optgen.backends.code import Code
from optgen.backends.kernel import Dialect, Kernel
from optgen.backends.templates import render
from optgen.ir.algorithm import Algorithm
from optgen.ir.stages import Schedule, Stage

_TRITON = Dialect(
    lambda row: row.triton,
    "{1} if {0} else {2}",
    literal=lambda node: Code(f"real({node.attr!r})"),
)


def triton_source(algorithm: Algorithm, schedule: Schedule) -> str:
    return "\n".join(_stage(algorithm, schedule, stage) for stage in schedule.stages)


def _stage(algorithm: Algorithm, schedule: Schedule, stage: Stage) -> str:
    kernel = Kernel(algorithm, schedule, stage, _TRITON)
    return render(
        "stage.triton.jinja",
        index=schedule.stages.index(stage),
        arguments=[
            [*(kernel.operands[i] for i in stage.reads), *kernel.inputs.values()],
            list(kernel.scalars.values()),
            [f"{name}: tl.constexpr" for name in kernel.switches.values()],
        ],
        statements=kernel.statements,
        results=kernel.results,
    )
