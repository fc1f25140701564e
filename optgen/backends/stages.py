"""The stages as torch functions, which `torch.compile` fuses."""

from optgen.backends.code import function, python_tuple
from optgen.backends.freeing import freeing
from optgen.backends.kernel import Dialect, Kernel
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import TRUE
from optgen.ir.stages import Schedule, Stage

_TORCH = Dialect(
    lambda row: row.tensor,
    "{1} if {0} else {2}",
    (
        "draw(index, {0}, {1}, {2}, False, zero.dtype)",
        "draw(index, {0}, {1}, {2}, True, zero.dtype)",
    ),
    "{0} + zero",
)


def stage_function(
    algorithm: Algorithm, schedule: Schedule, stage: Stage, name: str
) -> str:
    kernel = Kernel(algorithm, schedule, stage, _TORCH)
    tensors = [
        "zero",
        *["index"] * stage.draws,
        *(kernel.operands[index] for index in stage.reads),
        *kernel.inputs.values(),
    ]
    arguments = [f"{tensor}: Tensor" for tensor in tensors]
    arguments += [f"{scalar}: Value" for scalar in kernel.scalars.values()]
    arguments += [f"{switch}: bool" for switch in kernel.switches.values()]
    lines = [f"{target} = {text}" for target, _, text in kernel.statements]
    lines.append(f"return {python_tuple(kernel.results)}")
    # The function may run uncompiled.
    body = freeing(lines, {target for target, _, _ in kernel.statements})
    return function(name, arguments, "tuple[Tensor, ...]", body)


def stage_record(schedule: Schedule, stage: Stage, name: str) -> str:
    """How the runtime calls a stage."""
    outputs = []
    for output in stage.outputs:
        fields = [f"Action.{output.action.upper()}"]
        if output.action == "store":
            fields.append(f"operand={output.where}")
        elif output.keeps_bfloat16:
            fields.append("dtype=torch.bfloat16")
        elif output.action != "keep" and output.where is not None:
            fields.append(f"dim={output.where!r}")
        if output.wanted is not TRUE:
            fields.append(f"switch={schedule.switches.index(output.wanted)}")
        outputs.append(f"Output({', '.join(fields)})")
    switches = tuple(map(schedule.switches.index, stage.switches))
    index = schedule.stages.index(stage)
    traits = (
        ", draws=True" * stage.draws + ", copies_gradient=True" * stage.copies_gradient
    )
    return f"Stage({index}, {name}, reads={stage.reads}, outputs={python_tuple(outputs)}, switches={switches}{traits})"
