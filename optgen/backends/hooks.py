"""The functions by which the runtime learns about a spec: its states and names."""

from dataclasses import asdict

from optgen.backends.code import (
    function,
    python_literal,
    python_tuple,
)
from optgen.backends.graph import GraphWriter, uses_stack
from optgen.backends.hoisted import HOST_ARGUMENTS, Hoisted, HostWriter
from optgen.backends.names import Names
from optgen.backends.trace import WATCH, TraceWriter
from optgen.ir.algorithm import Algorithm, LoweredMethod, Slot, leaves
from optgen.ir.fragility import fragility
from optgen.ir.guards import condition
from optgen.ir.nodes import TRUE, Node, postorder
from optgen.language.declarations import State


def layout_function(algorithm: Algorithm, name: str) -> str:
    writer = HostWriter(algorithm, Names())
    parts = []
    for slot in algorithm.slots:
        exists, *sizes = writer.values(
            [condition(slot.exists), *filter(None, [slot.sizes])]
        )
        parts.append(
            " and ".join(
                [exists.within(5)] * (slot.exists is not TRUE or not sizes)
                + [s.text for s in sizes]
            )
        )
    return function(
        name,
        HOST_ARGUMENTS,
        "tuple[Value, ...]",
        [*writer.lines, f"return {python_tuple(parts)}"],
    )


def shared_inputs_function(algorithm: Algorithm, name: str) -> str | None:
    """What all groups must agree on for each shared number to have one value."""
    writer = HostWriter(algorithm, Names())
    rows: dict[Node, tuple[str, tuple[str, ...]]] = {}
    for slot in algorithm.small_slots:
        inputs = (
            algorithm.shared_inputs(slot) if slot.shared and not slot.per_group else {}
        )
        for node, value in inputs.items():
            names = (n.attr[0] for n in postorder([node]) if n.op == "hyper")
            rows.setdefault(value, (slot.stored.key, tuple(names)))
    if not rows:
        return None
    codes = writer.values(rows)
    items = (
        f"({key!r}, {names!r}, {code.text}),"
        for (key, names), code in zip(rows.values(), codes, strict=True)
    )
    return function(
        name,
        HOST_ARGUMENTS,
        "list[tuple[str, tuple[str, ...], Value]]",
        [*writer.lines, f"return [{' '.join(items)}]"],
    )


class _WholeWriter:
    """A function of one parameter's tensors that computes its own hoisted values."""

    def __init__(
        self, algorithm: Algorithm, writer: type[GraphWriter] = GraphWriter
    ) -> None:
        names = Names(taken=[WATCH])
        self.host = Hoisted(algorithm, names)
        self.graph = writer(algorithm, names, self.host)
        self.states = [
            slot.variable for slot in algorithm.tensor_slots + algorithm.small_slots
        ]

    def arguments(self, variables: list[Node]) -> list[str]:
        return [f"{self.graph.variable(variable)}: Value" for variable in variables]

    def function(
        self, name: str, arguments: list[str], returns: str, result: str
    ) -> str:
        lines = [*self.graph.lines, f"return {result}"]
        if uses_stack(lines):
            p = self.graph.variable(self.graph.algorithm.param)
            if "stream" in self.graph.algorithm.ops:
                lines.insert(0, "stack.place = at.place")
            lines.insert(0, f"stack = Alone({p}.shape, {p}.dtype, {p}.device)")
        return function(name, arguments, returns, [*self.host.lines(), *lines])


def trace_function(algorithm: Algorithm, name: str) -> str:
    """For `inspect`: shows `watch` each equation, and returns what a step would store."""
    writer, flow = _WholeWriter(algorithm, TraceWriter), algorithm.literal
    arguments = writer.arguments(
        [algorithm.param, algorithm.grad, *writer.states, *algorithm.tensor_inputs]
    )
    slots = algorithm.tensor_slots + algorithm.small_slots
    stored = [(algorithm.param, TRUE), *((x.variable, x.exists) for x in slots)]
    assert isinstance(writer.graph, TraceWriter)
    results = writer.graph.watched(
        flow.watched, [(flow.value(variable), exists) for variable, exists in stored]
    )
    if algorithm.reach != "element":  # An elementwise one is run on small pieces.
        writer.graph.free_early(results)
    if algorithm.totals and not flow.totals:
        writer.graph.lines.append("yield from ()")
    return writer.function(
        name,
        [f"{WATCH}: Watcher", *HOST_ARGUMENTS, *arguments],
        "Steps" if algorithm.totals else "tuple[Value, ...]",
        python_tuple(code.text for code in results),
    )


def method_function(algorithm: Algorithm, method: LoweredMethod, name: str) -> str:
    writer = _WholeWriter(algorithm)
    arguments = writer.arguments([algorithm.param, *writer.states])
    targets = [
        (algorithm.param, TRUE),
        *((slot.variable, slot.exists) for slot in algorithm.tensor_slots),
    ]
    results = writer.graph.graph(
        [
            (method.results.get(variable, variable), exists)
            for variable, exists in targets
        ]
    )
    result = python_tuple(code.text for code in results)
    return writer.function(
        name,
        [*HOST_ARGUMENTS, *arguments],
        "tuple[Value, ...]",
        result,
    )


def start_function(algorithm: Algorithm, slot: Slot, name: str) -> str:
    """The first value of a state whose `init` is a lambda."""
    writer = _WholeWriter(algorithm)
    arguments = writer.arguments([algorithm.param, algorithm.grad])
    (result,) = writer.graph.graph([(slot.init, TRUE)])
    return writer.function(name, [*arguments, *HOST_ARGUMENTS], "Value", result.text)


def state_record(algorithm: Algorithm, slot: Slot, start: str | None) -> str:
    declared = slot.stored.declared
    shape, fields = "shared", dict[str, object](per_group=slot.per_group)
    if not slot.stored.is_mode and algorithm.results[slot.variable] is slot.variable:
        fields["constant"] = True
    if isinstance(declared, State):
        shape = "own" if slot.sizes else declared.shape
        fields = {
            "dtype": declared.dtype,
            **asdict(fragility(algorithm, slot)),
            "optional": "hyper" in leaves(slot.exists),
        }
    parts = [repr(declared.key), *([f"StateShape.{shape.upper()}"] if shape else [])]
    parts += [f"{key}={value!r}" for key, value in fields.items() if value]
    if not getattr(declared, "keepdim", True):
        parts.append("keepdim=False")
    if start or slot.init.attr or slot.stored.is_mode:
        parts.append(f"init={start or python_literal(slot.init.attr)}")
    return f"StateInfo({', '.join(parts)})"
