"""Code for hoisted values: Python floats, computed once for a batch, in float64."""

import functools
from collections.abc import Iterable

from optgen.backends.code import (
    COMPARISON,
    LONGEST_INLINE,
    Code,
    both,
    constant,
    either,
    fill,
    negate,
    python_tuple,
    use_counts,
)
from optgen.backends.conditions import Conditions
from optgen.backends.names import Names, describe, value_names
from optgen.ir.algorithm import Algorithm
from optgen.ir.guards import condition
from optgen.ir.nodes import FALSE, ONE, TRUE, Node, Type, postorder
from optgen.ir.stages import is_literal, schedule
from optgen.operations import COMPARISONS, LOGIC, OPERATIONS

HOST_ARGUMENTS = ["group: Group", "at: Facts"]
_TESTS = ("first", "given", "equals")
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
    "reduced_shape": "reduced_shape({0}, {1})",
    "length": "float(len({0} or ()))",
    "nesting": "nesting({0})",
    "is_tensor": "isinstance({0}, Tensor)",
}


def is_inline(node: Node) -> bool:
    return is_literal(node) or node.op == "const" and node.type is not Type.NUMBER


class HostWriter:
    """Writes hoisted values in terms of `group` and `at`."""

    def __init__(self, algorithm: Algorithm, names: Names) -> None:
        self.algorithm, self.names = algorithm, names
        self.conditions = Conditions(algorithm)
        self.known: dict[Node, Code] = {}
        self.lines: list[str] = []
        self.hints = value_names(algorithm)

    def name(self, node: Node, otherwise: str = "") -> str:
        return self.names.of(("host", node), self.hint(node, otherwise))

    def hint(self, node: Node, otherwise: str = "") -> str:
        node, algorithm = self.conditions.restated(node), self.algorithm
        otherwise = self.hints.get(node, "sizes" if node.op == "tuple" else otherwise)
        if node.op == "div" and node.args[0] is ONE and not otherwise:
            otherwise = f"one_over_{self.hint(node.args[1])}"
        if node.type is not Type.BOOL:
            return describe(node, algorithm.host_names, otherwise)
        words = describe(node, algorithm.host_names, "?", longest=44)
        if words != "?":
            return words
        return self._purposes.get(algorithm.guards.of(node), otherwise or "applies")

    @functools.cached_property
    def _purposes(self) -> dict[Node, str]:
        """A guard that takes too many words to say is named for what it guards."""
        algorithm, plan = self.algorithm, schedule(self.algorithm)
        guards, flow = algorithm.guards, algorithm.literal
        notes = [(note.value, note.path) for note in flow.notes]
        stored = [(flow.value(variable), TRUE) for variable in algorithm.results]
        needs = [*notes, *plan.need.items(), *guards.needs(notes).items()]
        needs += guards.needs(stored, lambda node: node.args).items()
        for slot in algorithm.slots:
            needs += guards.needs([(slot.init, TRUE)]).items()
        found = [(s.exists, f"{s.stored.name}_exists") for s in algorithm.slots]
        found.append((algorithm.rows_suffice, "other_rows_stay"))
        found += [(guard, f"needs_{self.hints.get(n, n.op)}") for n, guard in needs]
        found += [(guards.of(x.test), "is_allowed") for x in algorithm.requirements]
        for index, stage in enumerate(plan.stages):
            found.append((guards.of(stage.needed), f"runs_stage_{index}"))
            for output in stage.outputs:
                found.append(
                    (guards.of(output.narrow), f"stage_{index}_gives_bfloat16")
                )
            for node, test in stage.inputs.items():
                name = self.hints.get(node, node.op)
                found.append((guards.of(test), f"stage_{index}_reads_{name}"))
        return dict(reversed(found))

    def values(self, roots: Iterable[Node], named: bool = False) -> list[Code]:
        """Code for each root, after `lines`. With `named`, each gets its variable."""
        roots = list(map(self.conditions.restated, roots))
        nodes = [
            n
            for n in postorder(roots, lambda n: () if n in self.known else n.args)
            if n not in self.known
        ]
        uses = use_counts(nodes, roots, lambda node: node.args)
        wanted = set(roots if named else ())
        for node in nodes:
            code = self.operation(node)
            # A condition may be twice as long, as black wraps it well.
            too_long = len(code.text) > LONGEST_INLINE * (1 + (node.type is Type.BOOL))
            worth = node in wanted or too_long or self.is_worth_a_name(node, uses[node])
            is_part = node.type is Type.BOOL and node not in roots
            if worth and is_part and self.hint(node, "?") == "?":
                # A name that says nothing serves only to keep the code from swelling.
                worth = len(code.text) * uses[node] > 16 * LONGEST_INLINE
            if worth:
                wholes = (root for root in roots if node in postorder([root]))
                otherwise = f"{self.hint(next(wholes))}_part" if is_part else ""
                name = self.name(node, otherwise)
                self.lines.append(f"{name} = {code.text}")
                code = Code(name)
            self.known[node] = code
        return [self.known[root] for root in roots]

    def is_worth_a_name(self, node: Node, uses: int) -> bool:
        # A part of a hyperparameter gets no variable: the number made of it has its name.
        if not node.args or node.op == "item" and node.args[0].op == "hyper":
            return False
        if node in self.algorithm.host_names:
            return True
        # Several states often exist under one condition.
        exists = (condition(slot.exists) for slot in self.algorithm.slots)
        if node.op == "logical_and" and node in map(self.conditions.restated, exists):
            return True
        return uses > 1 and node.op != "logical_not"

    def operation(self, node: Node) -> Code:
        args = [self.known[arg] for arg in node.args]
        if node.op in ("item", "size") and node.args[1].op == "const":
            args[1] = Code(str(int(node.args[1].attr)))
        if node.op == "const":
            return constant(node)
        if node.op in ("hyper", "mode"):
            return Code(
                self.from_group(node.attr[0] if node.op == "hyper" else node.attr)
            )
        if node.op == "input":
            return Code(f"number(group.get('<{node.attr}>'))")
        if node.op == "option":
            return Code(f"bool(group.get({node.attr!r}))")
        if node.op in _TESTS:
            return self._test(node, True)
        if node.op in (*LOGIC, "where") and (code := self._logic(node, args)):
            return code
        if node.op == "tuple":
            return Code(python_tuple(arg.text for arg in args))
        code = (
            scalar_operation(node, args)
            if node.op in OPERATIONS
            else fill(_TEMPLATES[node.op], args)
        )
        if self.conditions.is_read(node):
            return Code(f"bool({code.text})")
        return Code(code.text, COMPARISON) if node.op in COMPARISONS else code

    def from_group(self, key: str) -> str:
        optional = key in self.algorithm.program.conventions.optional
        return f"group.get({key!r})" if optional else f"group[{key!r}]"

    def _test(self, node: Node, holds: bool) -> Code:
        sign = "in" if holds else "not in"
        if node.op == "first":
            return Code(f"{node.attr!r} {sign} at.new", COMPARISON)
        if node.op == "given":
            return Code(f"'<{node.attr}>' {sign} group", COMPARISON)
        sign = (("!=", "==") if isinstance(node.attr, str) else ("is not", "is"))[holds]
        value = self.known[node.args[0]].within(5)
        return Code(f"{value} {sign} {node.attr!r}", COMPARISON)

    def _logic(self, node: Node, args: list[Code]) -> Code | None:
        """Python's own operators, unless they would ask a tensor whether it is true."""
        first, *rest = args
        if self.conditions.may_be_tensor(node.args[0]):
            if len(args) != 2 or self.conditions.may_be_tensor(node.args[1]):
                return None
            first, *rest = args[::-1]
        if node.op == "where" and node.args[1:] == (FALSE, TRUE):
            return negate(first)
        if node.op == "where":
            text = f"{rest[0].within(1)} if {first.within(1)} else {rest[1].text}"
            return Code(text, 0)
        if node.op != "logical_not":
            return (both if node.op == "logical_and" else either)(first, *rest)
        if node.args[0].op in _TESTS and first.strength == COMPARISON:
            return self._test(node.args[0], False)
        return negate(first)


def scalar_operation(node: Node, args: list[Code]) -> Code:
    by_constant = node.op == "div" and is_literal(node.args[1]) and node.args[1].attr
    return fill("{0} / {1}" if by_constant else OPERATIONS[node.op].scalar, args)


class Hoisted:
    """Collects the hoisted values that other code refers to, to compute them before it."""

    def __init__(self, algorithm: Algorithm, names: Names, prefix: str = "") -> None:
        self.writer, self.prefix = HostWriter(algorithm, names), prefix
        self.wanted: dict[Node, str] = {}

    def __call__(self, node: Node) -> Code:
        conditions = self.writer.conditions
        node = conditions.restated(node)
        # With a prefix, each value may have to be a field of a record.
        if node.op == "logical_not" and not self.prefix:
            if not conditions.may_be_tensor(node):
                return negate(self(node.args[0]))
        if is_inline(node):
            return constant(node)
        if node.op == "tuple":
            return Code(python_tuple(self(arg).text for arg in node.args))
        return Code(self.prefix + self.wanted.setdefault(node, self.writer.name(node)))

    def lines(self) -> list[str]:
        self.writer.values(self.wanted, named=True)
        return self.writer.lines
