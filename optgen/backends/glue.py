"""The torch code between the stages, which also launches them."""

from collections.abc import Callable

from optgen.backends.code import Code, function, indented, python_tuple
from optgen.backends.freeing import assigned, freeing
from optgen.backends.graph import GraphWriter
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm
from optgen.ir.build import COMPUTED
from optgen.ir.guards import condition
from optgen.ir.nodes import FALSE, TRUE, Kind, Node
from optgen.ir.stages import Schedule, Stage


class _GlueWriter(GraphWriter):
    def finished(self, lines: list[str]) -> list[str]:
        """Each value has a name of its own, so all matrices would live to the end."""
        scalars = {x.text for node, x in self.known.items() if node.kind <= Kind.SCALAR}
        return freeing(lines, assigned(lines) - scalars)

    def _product_keywords(self, product: Node) -> str:
        return f"{super()._product_keywords(product)}, kernel=stack.products"

    def _inner(self) -> GraphWriter:
        return _GlueWriter(self.algorithm, self.names, self.host)


def glue_function(
    algorithm: Algorithm,
    schedule: Schedule,
    host: Callable[[Node], Code],
    name: str,
) -> str:
    writer = _GlueWriter(algorithm, Names(), host)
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
    return function(name, arguments, returns, writer.finished(writer.lines))


def _by_output(writer: GraphWriter, stage: Stage) -> dict[str, dict[int, str]]:
    """The keywords of a launch, each with a value for the places of some outputs."""
    found: dict[str, dict[int, str]] = {"dims": {}, "narrow": {}, "read": {}}
    for place, x in enumerate(stage.outputs):
        if x.where == COMPUTED:
            found["dims"][place] = f"int({writer.code(x.node.args[1]).text})"
        if x.narrow not in (TRUE, FALSE):
            found["narrow"][place] = writer.host(x.narrow).text
        if x.action == "keep" and condition(x.need) not in (stage.needed, x.wanted):
            found["read"][place] = writer.host(condition(x.need)).text
    return found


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
    for keyword, codes in _by_output(writer, stage).items():
        if listed := ", ".join(f"{place}: {code}" for place, code in codes.items()):
            arguments.append(f"{keyword}={{{listed}}}")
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
