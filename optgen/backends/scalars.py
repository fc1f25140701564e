"""The class that holds a step's hoisted scalars, for single, foreach and the stages."""

from collections.abc import Mapping, Sequence

from optgen.backends.code import function, indented, python_tuple
from optgen.backends.hoisted import HOST_ARGUMENTS, Hoisted, HostWriter
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Node


class _AttributeWriter(HostWriter):
    attributes: Mapping[Node, str] = {}

    def name(self, node: Node, otherwise: str = "") -> str:
        name = super().name(node, otherwise)
        return f"self.{name}" if node in self.attributes else name


class Scalars(Hoisted):
    """Other code reads each value as an attribute of `s`."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(algorithm, Names(taken=["self"]), "s.")
        self._writer = self.writer = _AttributeWriter(algorithm, self.writer.names)

    def source(self, name: str, extras: Mapping[str, Sequence[Node] | Node]) -> str:
        """To be called last. `extras` are attributes that the runtime reads by name."""
        self._writer.attributes = self.wanted
        lines = self.lines()
        for attribute, value in extras.items():
            if isinstance(value, Node):
                text = self.writer.values([value])[0].text
            else:
                text = python_tuple(code.text for code in self.writer.values(value))
            lines.append(f"self.{attribute} = {text}")
        constructor = function("__init__", ["self", *HOST_ARGUMENTS], "None", lines)
        doc = '"""What depends only on the hyperparameters and the step count, in float64."""'
        return "\n".join(
            [f"class {name}:", *indented([doc, "", *constructor.split("\n")])]
        )
