"""Out-of-place torch code for a graph: the glue between stages, dry runs and methods."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from optgen.backends.code import (
    LONGEST_INLINE,
    Code,
    fill,
    indented,
    negate,
    python_tuple,
    use_counts,
)
from optgen.backends.conditions import Conditions
from optgen.backends.hoisted import scalar_operation
from optgen.backends.names import Names, describe, value_names
from optgen.ir.algorithm import Algorithm
from optgen.ir.guards import condition
from optgen.ir.nodes import TRUE, Kind, Loop, Node, Type, postorder, tensor_args
from optgen.ir.rewrites import SYMMETRIC, addmm_unless_known
from optgen.ir.triangles import triangle_of
from optgen.operations import MATRIX_OPERATIONS, OPERATIONS

_TITLES = {
    "whole": "stack.of", "lift": "stack.lift", "reshape": "stack.reshape", "eye": "stack.eye",
    "entry": "table_entry",
}  # fmt: skip


def changes_rank(node: Node) -> bool:
    row = MATRIX_OPERATIONS.get(node.op)
    return row is not None and row.rank not in ("same", "matrix")


def uses_stack(lines: Iterable[str]) -> bool:
    return any(
        re.search(r"stack[.,]", line)
        for line in lines
        if not line.lstrip().startswith("#")
    )


def _is_costly(node: Node) -> bool:
    """Whether `node` works on tensors. Only such work is skipped where it is not needed."""
    return any(n.kind >= Kind.SHAPED for n in (node, *node.args))


class GraphWriter:
    """Appends to `lines`. A value that is not needed is None, or 0.0 for a scalar."""

    def __init__(
        self, algorithm: Algorithm, names: Names, host: Callable[[Node], Code]
    ) -> None:
        self.algorithm, self.names, self.host = algorithm, names, host
        self.lines: list[str] = []
        self.known: dict[Node, Code] = {}
        self.need: dict[Node, Node] = {}
        self.uses: Counter[Node] = Counter()
        self.hints = value_names(algorithm)
        self.conditions = Conditions(algorithm)
        self._assigned = {*algorithm.literal.names, *algorithm.flow.names}
        self._named: set[Node] = set()

    def variable(self, node: Node) -> str:
        return self.names.of(node, node.attr[0])

    def code(self, node: Node) -> Code:
        if node.kind is Kind.HOST:
            return self.host(node)
        if node not in self.known:
            return (
                Code(self.variable(node)) if node.op == "var" else self.operation(node)
            )
        return self.known[node]

    def expect(
        self, nodes: list[Node], roots: Iterable[Node], need: dict[Node, Node]
    ) -> None:
        """Announces the nodes that will be defined, and the `roots` that others use."""
        roots = list(roots)
        self.need |= need
        self.uses += use_counts(nodes, roots, tensor_args)
        self._named.update(roots)
        for node in nodes:
            self._named.update(
                arg
                for arg in tensor_args(node)
                if node.op == "loop"
                or need.get(arg) is not need.get(node)
                or need.get(arg) is not TRUE
                and _is_costly(arg)
                and not _is_costly(node)
            )

    def graph(self, roots: list[tuple[Node, Node]]) -> list[Code]:
        """Code for each root, which comes with the guard under which it is needed."""
        live = [(root, guard) for root, guard in roots if root.kind > Kind.HOST]
        nodes = postorder(
            [root for root, _ in live],
            lambda n: () if n in self.known else tensor_args(n),
        )
        self.expect(
            nodes, [root for root, _ in live], self.algorithm.guards.needs(live)
        )
        for node in nodes:
            self.define(node)
        return [self.code(root) for root, _ in roots]

    def define(self, node: Node) -> None:
        if node in self.known or node.op == "var":
            return
        guard = (
            condition(self.need[node])
            if _is_costly(node)
            else node.args[1] if node.op == "total" else TRUE
        )
        if node.op == "loop":
            self.known[node] = self._loop(node, guard)
            return
        user = self.uses[node] == 1 and node not in self._named
        if user and node.op in ("mul", "matmul") and node.kind is Kind.SHAPED:
            return  # Left to its one user, which may make an `addmm` of it.
        code = self.operation(node)
        if (
            user
            and node not in self._assigned
            and node.op != "total"
            and len(code.text) <= LONGEST_INLINE
        ):
            self.known[node] = code
            return
        if self.algorithm.is_skip(node):
            self.lines.append(self.guarded(code, guard, "None"))
            self.known[node] = Code("None")
            return
        name = self.names.fresh(
            self.hints.get(node) or describe(node, self.hints, node.op)
        )
        self.lines.append(
            f"{name}: Value = {self.guarded(code, guard, 'None' if node.kind > Kind.SCALAR else '0.0')}"
        )
        self.known[node] = Code(name)

    def guarded(self, code: Code, test: Node, otherwise: str) -> str:
        if test is TRUE:
            return code.text
        if self.conditions.may_be_tensor(test):
            text = f"possible({self.host(test).text})"
        else:
            text = self.holds(test).text
        return f"{code.within(1)} if {text} else {otherwise}"

    def holds(self, test: Node) -> Code:
        """Code for a hoisted test that is known to be a Python bool."""
        if test.op == "logical_not":
            return negate(self.host(test.args[0]))
        return self.host(test)

    def operation(self, node: Node) -> Code:
        node = addmm_unless_known(node, self.known) or node
        if node.op in OPERATIONS:
            return self._elementwise(node)
        if node.op == "loop":
            return self._loop(node, TRUE)
        args = [self.code(arg).text for arg in node.args]
        if node.op == "reduce":
            op, dim = node.attr
            along = [f"int({args[1]})" if args[1:] else repr(dim)] * (dim is not None)
            return Code(f"stack.reduce({', '.join([args[0], repr(op), *along])})")
        if node.op == "total":
            return Code(f"(yield stack.total({node.attr}, {args[0]}, {args[1]}))")
        if node.op == "spread":
            return self._as_tensor(node.args[0], Kind.PARAM)
        if node.op == "fit":
            return Code(f"{self.code(node.args[0]).within(9)}.expand_as({args[1]})")
        if node.op == "result":
            return Code(f"{self.code(node.args[0]).within(9)}[{node.attr}]")
        if node.op == "tuple":
            return Code(python_tuple(args))
        listed = ", ".join(args)
        if node.op == "stream":
            return Code(
                f"random_stream(stack, {listed}, {node.attr[0]}, {node.attr[1]})"
            )
        if node.op == "draw":
            p = self.variable(self.algorithm.param)
            return Code(f"draw_like({p}, {listed}, {node.attr})")
        if node.op == "draw_matrix":
            return Code(f"draw_matrix({listed}, {node.attr}, stack.dtype)")
        if node.op in _TITLES:
            return Code(f"{_TITLES[node.op]}({listed})")
        if node.op in ("matmul", "addmm"):
            listed += self._product_keywords(node)
        call = f"{node.op}({listed})"
        return Code(f"stack.restacked({call})" if changes_rank(node) else call)

    def _product_keywords(self, product: Node) -> str:
        """They tell the runtime which part of a product it may leave out."""
        if product.attr:
            return f", symmetric={product.attr == SYMMETRIC or product.attr!r}"
        operands = product.args[1:3] if product.op == "addmm" else product.args
        triangles = tuple(map(triangle_of, operands))
        return f", triangles={triangles!r}" if triangles[0] else ""

    def _as_tensor(self, node: Node, kind: Kind) -> Code:
        text = self.code(node).text
        if node.kind is kind:
            return self.code(node)
        if kind is Kind.SHAPED:
            return Code(f"stack.lift({text})")
        return Code(f"stack.spread({text}, {self.variable(self.algorithm.param)})")

    def _elementwise(self, node: Node) -> Code:
        if node.kind is Kind.SCALAR:
            return scalar_operation(node, [self.code(arg) for arg in node.args])
        if node.op == "where":
            arms = [self._as_tensor(arm, node.kind) for arm in node.args[1:]]
            return fill(OPERATIONS["where"].tensor, [self.code(node.args[0]), *arms])
        args = [self.code(arg) for arg in node.args]
        for index, arg in enumerate(node.args):
            if (
                arg.kind <= Kind.SCALAR
                and arg.op != "const"
                and arg.type is Type.NUMBER
            ):
                args[index] = self._narrowed(args[index], node, args[1 - index])
        return fill(OPERATIONS[node.op].tensor, args)

    def _narrowed(self, scalar: Code, node: Node, tensor: Code) -> Code:
        """A scalar that does not widen the tensor that it meets to float64."""
        if node.kind is Kind.PARAM and scalar.text.isidentifier():
            return scalar  # It is 0-d here, and 0-d tensors widen nothing.
        if "cast" in self.algorithm.ops and tensor.text.isidentifier():
            return Code(f"like({scalar.text}, {tensor.text}.dtype)")
        return Code(f"like({scalar.text}, stack.dtype)")

    def _loop(self, node: Node, test: Node) -> Code:
        loop = node.attr
        count, *args = [self.code(arg) for arg in node.args]
        inner = self._inner()
        carried = [self.names.fresh(holder.attr[0]) for holder in loop.carried]
        for name, first in zip(carried, args, strict=False):
            self.lines.append(f"{name}: Value = {first.text}")
        inner.known = dict(zip(loop.carried, map(Code, carried), strict=True))
        inner.known |= dict(zip(loop.free, args[len(carried) :], strict=True))
        used = loop.index in postorder(self._wanted_in(loop))
        index = self.names.fresh(loop.index.attr[0]) if used else "_"
        inner.known[loop.index] = Code(f"float({index})")
        results = inner._round(loop)
        rounds = self.guarded(Code(f"int({count.text})"), test, "0")
        update = (
            f"{', '.join(carried)} = {', '.join(r.text for r in results)}"
            if carried
            else "pass"
        )
        self.lines += [
            f"for {index} in {self._range(node, rounds)}:",
            *indented(inner.finished([*inner.lines, update])),
        ]
        name = self.names.fresh("loop")
        self.lines.append(f"{name} = {python_tuple(carried)}")
        return Code(name)

    def finished(self, lines: list[str]) -> list[str]:
        """A block of this writer's lines, once nothing more will be added to it."""
        return lines

    def _inner(self) -> "GraphWriter":
        return GraphWriter(self.algorithm, self.names, self.host)

    def _wanted_in(self, loop: Loop) -> list[Node]:
        return list(loop.results)

    def _round(self, loop: Loop) -> list[Code]:
        return self.graph([(result, TRUE) for result in loop.results])

    def _range(self, loop: Node, rounds: str) -> str:
        return f"range({rounds})"
