"""Marks the matrix products that are provably symmetric, so that one triangle will do.

Those are `x @ x.T`, `x @ S @ x.T` for a symmetric `S`, and the products of two polynomials
in one symmetric matrix, as these commute. States are never taken to be symmetric.
"""

import dataclasses
from collections.abc import Callable, Mapping

from optgen.ir.dataflow import Flow
from optgen.ir.nodes import Kind, Loop, Node, make, postorder, tensor_args, transform
from optgen.ir.rewrites import SYMMETRIC, product_in_sum
from optgen.ir.statements import Body, Branch, Let, Step
from optgen.operations import OPERATIONS

Family = object | None
"""A token for one symmetric matrix and all polynomials in it; None where nothing is known."""
_IDENTITY = object()
"""That of the identity's multiples, which belong to every family."""


def with_symmetry(body: Body) -> Body:
    return _marked_body(body, Flow(), _Families({}))


def _marked_body(body: Body, flow: Flow, families: "_Families") -> Body:
    steps: list[Step] = []
    for step in body:
        if isinstance(step, Let):
            value = families.marked(step.value, flow.value)
            step = dataclasses.replace(step, value=value)
        elif isinstance(step, Branch):
            arms = (
                _marked_body(arm, Flow(dict(flow.values)), families)
                for arm in (step.then, step.otherwise)
            )
            step = Branch(step.test, *arms)
        flow.run((step,))
        steps.append(step)
    return tuple(steps)


def _common(a: Family, b: Family) -> Family:
    if a is _IDENTITY or b is _IDENTITY:
        return b if a is _IDENTITY else a
    return a if a is b else None


def _are_transposes(a: Node, b: Node) -> bool:
    return any(x.op == "transpose" and x.args[0] is y for x, y in ((a, b), (b, a)))


def _is_number(node: Node) -> bool:
    """Whether it has one value for each matrix."""
    if node.kind <= Kind.SCALAR or node.op == "lift":
        return True
    if node.op == "reduce" and node.args[0].op == "reduce":
        return {node.attr[1], node.args[0].attr[1]} == {-1, -2}
    return node.op in (*OPERATIONS, "cast") and all(map(_is_number, node.args))


class _Families:
    def __init__(self, known: Mapping[Node, Family]) -> None:
        self._known = dict(known)

    def of(self, root: Node) -> Family:
        def unknown_args(node: Node) -> list[Node]:
            return [] if node in self._known else tensor_args(node)

        for node in postorder([root], unknown_args):
            if node not in self._known:
                self._known[node] = self._family(node)
        return self._known[root]

    def marked(self, root: Node, value: Callable[[Node], Node]) -> Node:
        """`value` gives a term in the graph for one that reads variables."""

        def mark(node: Node) -> Node:
            if node.op == "loop":
                attr: object = self._marked_loop(value(node))
            elif _ends_in_a_product(node) and self.of(value(node)):
                attr = SYMMETRIC
            else:
                return node
            return make(node.op, *node.args, attr=attr, kind=node.kind, type=node.type)

        return root if root.kind is Kind.HOST else transform(root, mark)

    def _family(self, node: Node) -> Family:
        if node.kind is not Kind.SHAPED:
            return None
        if node.op == "eye":
            return _IDENTITY
        if node.op in ("transpose", "cast"):
            return self.of(node.args[0])
        if node.op == "matmul":
            return self._of_product(*node.args)
        if node.op == "result" and node.args[0].op == "loop":
            loop = node.args[0]
            return self._within(loop)[loop.attr.carried[node.attr]]
        return self._of_elementwise(node) if node.op in OPERATIONS else None

    def _of_product(self, a: Node, b: Node) -> Family:
        if family := _common(self.of(a), self.of(b)):
            return family
        sides = [(a, b)]
        if a.op == "matmul" and self.of(a.args[1]):
            sides.append((a.args[0], b))
        if b.op == "matmul" and self.of(b.args[0]):
            sides.append((a, b.args[1]))
        return object() if any(_are_transposes(*pair) for pair in sides) else None

    def _of_elementwise(self, node: Node) -> Family:
        matrices = [arg for arg in node.args if not _is_number(arg)]
        families = list(map(self.of, matrices))
        if not families or not all(families):
            return None
        scales = (
            node.op in ("neg", "mul") or node.op == "div" and node.args[0] in matrices
        )
        if scales and len(matrices) == 1:
            return families[0]
        is_linear = (
            node.op in ("add", "sub") or node.op == "where" and _is_number(node.args[0])
        )
        return is_linear and len(matrices) == 2 and _common(*families) or object()

    def _within(self, node: Node) -> dict[Node, Family]:
        """The families of a loop's variables that hold in every round."""
        loop: Loop = node.attr
        holders = (*loop.carried, *loop.free)
        known = dict(zip(holders, map(self.of, node.args[1:]), strict=True))
        lone: set[Node] = set()
        """Those that stay symmetric, but are polynomials in no fixed matrix."""
        while True:
            inner, before = _Families(known), dict(known)
            for holder, result in zip(loop.carried, loop.results, strict=True):
                first, later = known[holder], inner.of(result)
                if not (first and later):
                    known[holder] = None
                elif holder not in lone and later not in (first, _IDENTITY):
                    fixed = [x for y, x in before.items() if y not in lone]
                    if first is _IDENTITY and later in fixed:
                        known[holder] = later
                    else:
                        known[holder] = object()
                        lone.add(holder)
            if known == before:
                return known

    def _marked_loop(self, node: Node) -> Loop:
        loop: Loop = node.attr
        inner = _Families(self._within(node))

        def marked(term: Node) -> Node:
            return inner.marked(term, lambda each: each)

        return dataclasses.replace(
            loop,
            results=tuple(map(marked, loop.results)),
            origins={marked(term): origin for term, origin in loop.origins.items()},
        )


def _ends_in_a_product(node: Node) -> bool:
    """A sum that is marked may be one `addmm` on the triangle."""
    found = product_in_sum(node)
    return node.op == "matmul" or found is not None and found[2].attr == SYMMETRIC
