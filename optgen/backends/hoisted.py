"""Code for hoisted values: Python floats, computed once for a batch, in float64."""

from collections.abc import Iterable

from optgen.backends.code import (
    LONGEST_INLINE,
    Code,
    constant,
    fill,
    function,
    indented,
    python_tuple,
    use_counts,
)
from optgen.backends.names import Names, describe
from optgen.ir.algorithm import Algorithm, is_flag, leaves
from optgen.ir.guards import atoms
from optgen.ir.nodes import Node, Type, postorder
from optgen.ir.stages import is_literal
from optgen.operations import COMPARISONS, OPERATIONS

HOST_ARGUMENTS = ["group: Group", "at: Facts"]
_TEMPLATES = {
    "step": "at.step",
    "shape": "at.shape",
    "ndim": "len(at.shape)",
    "numel": "float(at.shape.numel())",
    "machine_eps": "torch.finfo(at.dtype).eps",
    "is_sparse": "at.sparse",
    "grad_factor": "at.grad_factor",
    "number": "number({0})",
    "truth": "truth({0})",
    "item": "item({0}, {1})",
    "size": "size({0}, {1})",
    "is_tensor": "isinstance({0}, Tensor)",
}


def is_inline(node: Node) -> bool:
    return is_literal(node) or node.op == "const" and node.type is not Type.NUMBER


class HostWriter:
    """Writes hoisted values in terms of `group` and `at`."""

    def __init__(self, algorithm: Algorithm, names: Names) -> None:
        self.algorithm, self.names = algorithm, names
        self.known: dict[Node, Code] = {}
        self.lines: list[str] = []

    def name(self, node: Node) -> str:
        return self.names.of(("host", node), describe(node, self.algorithm.host_names))

    def values(self, roots: Iterable[Node], named: bool = False) -> list[Code]:
        """Code for each root, after `lines`. With `named`, each gets its variable."""
        roots = list(roots)
        nodes = [
            n
            for n in postorder(roots, lambda n: () if n in self.known else n.args)
            if n not in self.known
        ]
        uses = use_counts(nodes, roots, lambda node: node.args)
        wanted = set(roots if named else ())
        for node in nodes:
            code = self._operation(node)
            known = uses[node] > 1 or node in self.algorithm.host_names
            # An unpacked hyperparameter leaves its name to the number made of it.
            unpacked = node.op == "item" and node.args[0].op == "hyper"
            worth_a_name = known and not unpacked or len(code.text) > LONGEST_INLINE
            if node in wanted or node.args and worth_a_name:
                self.lines.append(f"{self.name(node)} = {code.text}")
                code = Code(self.name(node))
            self.known[node] = code
        return [self.known[root] for root in roots]

    def _operation(self, node: Node) -> Code:
        args = [self.known[arg] for arg in node.args]
        if node.op in ("item", "size") and node.args[1].op == "const":
            args[1] = Code(str(int(node.args[1].attr)))
        if node.op == "const":
            return constant(node)
        if node.op in ("hyper", "mode"):
            return Code(f"group[{node.attr[0] if node.op == 'hyper' else node.attr!r}]")
        if node.op == "option":
            return Code(f"bool(group.get({node.attr!r}))")
        if node.op == "first":
            return Code(f"{node.attr!r} in at.new", 0)
        if node.op == "equals":
            return Code(f"equals({args[0].text}, {node.attr!r})")
        if node.op == "tuple":
            return Code(python_tuple(arg.text for arg in args))
        code = (
            scalar_operation(node, args)
            if node.op in OPERATIONS
            else fill(_TEMPLATES[node.op], args)
        )
        return Code(f"bool({code.text})") if self._must_be_known(node) else code

    def _must_be_known(self, node: Node) -> bool:
        """Whether this is a switch, even where its hyperparameter is a tensor."""
        of_number = node.op == "truth" and not is_flag(node.args[0])
        if not (node.op in COMPARISONS or of_number) or "hyper" not in leaves(node):
            return False
        return all(map(self.algorithm.is_switch, atoms(self.algorithm.guards.of(node))))


def scalar_operation(node: Node, args: list[Code]) -> Code:
    by_constant = node.op == "div" and is_literal(node.args[1]) and node.args[1].attr
    return fill("{0} / {1}" if by_constant else OPERATIONS[node.op].scalar, args)


class Hoisted:
    """Collects the hoisted values that other code refers to, to compute them before it."""

    def __init__(self, algorithm: Algorithm, names: Names, prefix: str = "") -> None:
        self.writer, self.prefix = HostWriter(algorithm, names), prefix
        self.wanted: dict[Node, str] = {}

    def __call__(self, node: Node) -> Code:
        if is_inline(node):
            return constant(node)
        if node.op == "tuple":
            return Code(python_tuple(self(arg).text for arg in node.args))
        return Code(self.prefix + self.wanted.setdefault(node, self.writer.name(node)))

    def lines(self) -> list[str]:
        self.writer.values(self.wanted, named=True)
        return self.writer.lines

    def record(
        self, class_name: str, function_name: str, extras: dict[str, list[Node] | Node]
    ) -> str:
        """A named tuple of all that was asked for, and the function that fills it."""
        fields = {}
        for name, value in extras.items():
            parts = [
                self(node).text.removeprefix(self.prefix)
                for node in (value if isinstance(value, list) else [value])
            ]
            fields[name] = python_tuple(parts) if isinstance(value, list) else parts[0]
        fields = {name: name for name in self.wanted.values()} | fields
        declaration = [
            f"class {class_name}(NamedTuple):",
            *indented(f"{name}: Value" for name in fields),
        ]
        body = [*self.lines(), f"return {class_name}({', '.join(fields.values())})"]
        return (
            "\n".join(declaration)
            + "\n"
            + function(function_name, HOST_ARGUMENTS, class_name, body)
        )
