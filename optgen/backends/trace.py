"""The code of a dry run, which shows each equation to a watcher as soon as it has run."""

import ast
import functools
import math
from collections.abc import Callable, Sequence

from optgen.backends.code import Code, python_tuple
from optgen.backends.graph import GraphWriter
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm
from optgen.ir.guards import condition
from optgen.ir.narrow_values import factor_outside
from optgen.ir.nodes import FALSE, TRUE, Kind, Loop, Node, postorder, tensor_args
from optgen.ir.statements import Note

WATCH = "watch"
"""The argument that holds the runtime's `Watcher`."""


def _is_meant_infinite(node: Node) -> bool:
    """Whether the spec writes this value, or one arm of it, as `oo`."""
    if node.op == "const":
        return isinstance(node.attr, float) and math.isinf(node.attr)
    parts = node.args[1:] if node.op == "where" else node.args[:1]
    passes_on = node.op in ("where", "neg", "spread", "lift")
    return passes_on and any(map(_is_meant_infinite, parts))


class TraceWriter(GraphWriter):
    def __init__(
        self, algorithm: Algorithm, names: Names, host: Callable[[Node], Code]
    ) -> None:
        super().__init__(algorithm, names, host)
        self._marks: dict[Node, Note] = {}
        """The notes of the loops and totals."""

    def watched(
        self, notes: Sequence[Note], results: list[tuple[Node, Node]]
    ) -> list[Code]:
        """Writes the equations in their order. `results` come with their guards."""
        self._marks = {note.value: note for note in notes if not note.name}
        roots = [(x, note.path) for note in notes for x in (note.active, note.value)]
        live = [(x, guard) for x, guard in roots + results if x.kind > Kind.HOST]
        tensors = [x for x, _ in live]
        self.expect(self._unknown(tensors), tensors, self.algorithm.guards.needs(live))
        for note in notes:
            self._define_all([note.active, note.value])
            if note.name:
                self.lines.append(self._call(note))
        self._define_all([x for x, _ in results])
        return [self.code(x) for x, _ in results]

    def free_early(self, results: list[Code]) -> None:
        """Deletes each tensor after its last use. Else they would all live to the end."""
        tensors = {x.text for node, x in self.known.items() if node.kind > Kind.SCALAR}
        tensors -= {x.text for x in results}
        last_uses = {
            part.id: statement.end_lineno or 0
            for statement in ast.parse("\n".join(self.lines)).body
            for part in ast.walk(statement)
            if isinstance(part, ast.Name) and part.id in tensors
        }
        for line in sorted({*last_uses.values()} - {len(self.lines)}, reverse=True):
            names = (name for name, last in last_uses.items() if last == line)
            self.lines.insert(line, f"del {', '.join(names)}")

    def _unknown(self, roots: list[Node]) -> list[Node]:
        return postorder(
            (x for x in roots if x.kind > Kind.HOST),
            lambda node: () if node in self.known else tensor_args(node),
        )

    def _define_all(self, roots: list[Node]) -> None:
        for node in self._unknown(roots):
            self.define(node)

    def _applies(self, note: Note) -> list[str]:
        """The argument that says where the note counts, unless that is everywhere."""
        tests = (condition(note.path), note.active)
        codes = [self.code(test).text for test in tests if test is not TRUE]
        return [f"both({', '.join(codes)})"] if len(codes) == 2 else codes

    def _call(self, note: Note) -> str:
        arguments = [repr(note.name), repr(note.equation), self.code(note.value).text]
        arguments += self._applies(note)
        if note.rounds:
            arguments.append(f"rounds={python_tuple(map(str, note.rounds))}")
        # A hoisted value may be NaN by design, on the steps that do not use it.
        used = self._used.get(note.value, FALSE)
        if note.value.kind is Kind.HOST and used is not note.path:
            arguments.append(f"used={self.host(condition(used)).text}")
        if _is_meant_infinite(note.value):
            arguments.append("unbounded=True")
        return f"{WATCH}({', '.join(arguments)})"

    @functools.cached_property
    def _used(self) -> dict[Node, Node]:
        """For each value, the guard under which a stored one is made of it."""
        algorithm = self.algorithm
        return algorithm.guards.needs(
            [(algorithm.literal.value(x), TRUE) for x in algorithm.results],
            lambda n: n.args + n.attr.results if n.op == "loop" else n.args,
        )

    def operation(self, node: Node) -> Code:
        is_unnamed = node.op == "spread" and node.args[0] not in self.known
        if is_unnamed and "cast" in self.algorithm.ops:
            node = factor_outside(node)  # The step does not round this product either.
        if node.op != "total":
            return super().operation(node)
        share, applies = (self.code(arg).text for arg in node.args)
        request = f"stack.total({node.attr}, {share}, {applies})"
        if self.algorithm.is_skip(node):
            return Code(f"(yield {request}, 'skip()')")
        return Code(f"(yield {request}, {self._marks[node].equation!r})")

    def _inner(self) -> GraphWriter:
        return TraceWriter(self.algorithm, self.names, self.host)

    def _wanted_in(self, loop: Loop) -> list[Node]:
        return [*loop.results, *(x for n in loop.notes for x in (n.active, n.value))]

    def _round(self, loop: Loop) -> list[Code]:
        return self.watched(loop.notes, [(result, TRUE) for result in loop.results])

    def _range(self, loop: Node, rounds: str) -> str:
        arguments = [rounds, *self._applies(self._marks[loop])]
        return f"{WATCH}.loop({', '.join(arguments)})"
