"""The IR as one graph, without variables: the form that kernels are cut from."""

import dataclasses
from dataclasses import dataclass, field

from optgen.ir import build
from optgen.ir.nodes import Kind, Node, make, transform
from optgen.ir.statements import Body, Branch, Let, Note, Origin, is_total


@dataclass
class Flow:
    """What a body computes, in terms of its variables' first values."""

    values: dict[Node, Node] = field(default_factory=dict)
    totals: list[Node] = field(default_factory=list)
    watched: list[Note] = field(default_factory=list)
    """All notes, in the spec's order."""
    names: dict[Node, str] = field(default_factory=dict)
    origins: dict[Node, list[Origin]] = field(default_factory=dict)

    @property
    def notes(self) -> list[Note]:
        """Those of the equations."""
        return [note for note in self.watched if note.name]

    def value(self, node: Node) -> Node:
        return node if node.kind is Kind.HOST else transform(node, self._substitute)

    def _substitute(self, node: Node) -> Node:
        if (
            node.op == "reduce"
            and node.attr[0] == "norm"
            and node.args[0].kind is Kind.PARAM
        ):
            # As a sum, it can be taken in parts: by threads, and by ranks.
            squares = build.elementwise("square", node.args[0])
            dim = node.args[1] if node.args[1:] else node.attr[1]
            return build.elementwise("sqrt", build.reduction("sum", squares, dim))
        return self.values.get(node, node)

    def run(self, body: Body) -> "Flow":
        for step in body:
            if isinstance(step, Let):
                value = self.values[step.target] = self.value(step.value)
                self.names.setdefault(value, step.target.attr[0])
                if step.origin:
                    self.origins.setdefault(value, []).append(step.origin)
                if is_total(step):
                    self.totals.append(value)
            elif isinstance(step, Branch):
                self._branch(step)
            else:
                value, active = self.value(step.value), self.value(step.active)
                note = dataclasses.replace(step, value=value, active=active)
                self.watched.append(note)
        return self

    def _branch(self, branch: Branch) -> None:
        before = self.values
        arms = []
        for body in (branch.then, branch.otherwise):
            self.values = dict(before)
            arms.append(self.run(body).values)
        self.values = {}
        for variable in arms[0] | arms[1]:
            a, b = (arm.get(variable, variable) for arm in arms)
            if a is not b:
                a = make(
                    "where", branch.test, a, b, kind=variable.kind, type=variable.type
                )
                self.names.setdefault(a, variable.attr[0])
            self.values[variable] = a
