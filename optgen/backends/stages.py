"""The stages as torch functions, which `torch.compile` fuses, and the glue between them."""

import re
from collections.abc import Callable

from optgen.backends.code import Code, function, indented, python_tuple
from optgen.backends.graph import GraphWriter
from optgen.backends.kernel import Dialect, Kernel
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm
from optgen.ir.build import COMPUTED
from optgen.ir.nodes import FALSE, TRUE, Kind, Node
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
    return function(
        name,
        arguments,
        "tuple[Tensor, ...]",
        _freeing_body(kernel),
    )


def _freeing_body(kernel: Kernel) -> list[str]:
    """Frees each temporary after its last use, as the function may run uncompiled."""
    lines = [f"return {python_tuple(kernel.results)}"]
    dead = {target for target, _, _ in kernel.statements} - _words(lines[0])
    for target, _, text in reversed(kernel.statements):
        last_used = sorted(dead & _words(text))
        dead.difference_update(last_used)
        if last_used and len(lines) > 1:
            lines.append(f"del {', '.join(last_used)}")
        lines.append(f"{target} = {text}")
    return lines[::-1]


def _words(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])\w+", text))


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


def glue_function(
    algorithm: Algorithm,
    schedule: Schedule,
    host: Callable[[Node], Code],
    name: str,
) -> str:
    writer = GraphWriter(algorithm, Names(), host)
    small = [slot.variable for slot in algorithm.small_slots]
    returns = "Steps" if algorithm.needs_stack else "None"
    arguments = ["s: Any", f"run: Callable[..., {returns}]"]
    if algorithm.needs_stack:
        arguments.append("stack: Stack")
    arguments += [f"{writer.variable(variable)}: Value" for variable in small]
    results = [algorithm.results[variable] for variable in small]
    taken = [
        node for stage in schedule.stages for node in (*stage.inputs, *stage.scalars)
    ]
    glue = [entry for entry in schedule.order if isinstance(entry, Node)]
    writer.expect(
        glue, [n for n in (*results, *taken) if n.kind > Kind.HOST], schedule.need
    )
    for entry in schedule.order:
        if isinstance(entry, Node):
            writer.define(entry)
        else:
            _launch(writer, entry, schedule.stages.index(entry))
    if algorithm.needs_stack and not schedule.stages:
        writer.lines.append("yield from ()")
    if small:
        writer.lines.append(
            f"return {python_tuple(writer.code(result).text for result in results)}"
        )
    return function(name, arguments, returns, writer.lines)


def _launch(writer: GraphWriter, stage: Stage, index: int) -> None:
    arguments = [
        str(index),
        python_tuple(writer.code(node).text for node in stage.scalars),
    ]
    if stage.inputs:
        arguments.append(
            python_tuple(
                writer.guarded(writer.code(n), test, "None")
                for n, test in stage.inputs.items()
            )
        )
    # A dimension that is computed comes by the place of its output.
    dims = (
        f"{place}: int({writer.code(x.node.args[1]).text})"
        for place, x in enumerate(stage.outputs)
        if x.where == COMPUTED
    )
    if listed := ", ".join(dims):
        arguments.append(f"dims={{{listed}}}")
    narrow = (
        f"{place}: {writer.host(x.narrow).text}"
        for place, x in enumerate(stage.outputs)
        if x.narrow not in (TRUE, FALSE)
    )
    if listed := ", ".join(narrow):
        arguments.append(f"narrow={{{listed}}}")
    line = f"run({', '.join(arguments)})"
    if writer.algorithm.needs_stack:
        line = f"yield from {line}"
    targets = []
    for output in stage.outputs:
        if output.action != "store":
            hint = f"{writer.hints.get(output.value, 'x')}_{output.action}"
            targets.append(writer.names.fresh(writer.hints.get(output.node, hint)))
            writer.known[output.node] = Code(targets[-1])
    line = f"{python_tuple(targets)} = {line}" if targets else line
    if stage.needed is TRUE:
        writer.lines.append(line)
    else:
        writer.lines += [f"{target}: Value = 0.0" for target in targets]
        writer.lines += [
            f"if possible({writer.host(stage.needed).text}):",
            *indented([line]),
        ]
