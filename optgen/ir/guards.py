"""Hoisted conditions in a canonical form, a binary decision diagram.

Guards say under which switches a state exists or a value is needed. Their cost
grows with the spec, where listing the switches' combinations would double with each.
"""

from collections.abc import Callable, Iterable

from optgen import limits
from optgen.errors import SpecError
from optgen.ir import build
from optgen.ir.nodes import FALSE, TRUE, Kind, Node, Type, make, postorder, tensor_args


class Guards:
    """A guard is TRUE, FALSE or a "decide" node of an atom and two guards."""

    def __init__(self) -> None:
        self._order: dict[Node, int] = {}
        self._choices: dict[tuple[Node, Node, Node], Node] = {}
        self._converted: dict[Node, Node] = {}

    def of(self, condition: Node) -> Node:
        if condition not in self._converted:
            self._converted[condition] = self._convert(condition)
        return self._converted[condition]

    def _convert(self, node: Node) -> Node:
        if node.op == "const":
            return TRUE if node.attr else FALSE
        if node.op == "logical_and":
            return self.both(*map(self.of, node.args))
        if node.op == "logical_or":
            return self.either(*map(self.of, node.args))
        if node.op in ("logical_not", "ne"):
            return self.negate(self.of(build.negated(node)))
        if node.op == "where":
            return self.choose(*map(self.of, node.args))
        self._order.setdefault(node, len(self._order))
        return make("decide", node, TRUE, FALSE, type=Type.BOOL)

    def both(self, a: Node, b: Node) -> Node:
        return self.choose(a, b, FALSE)

    def either(self, a: Node, b: Node) -> Node:
        return self.choose(a, TRUE, b)

    def negate(self, a: Node) -> Node:
        return self.choose(a, FALSE, TRUE)

    def choose(self, test: Node, a: Node, b: Node) -> Node:
        if test is TRUE or a is b:
            return a
        if test is FALSE:
            return b
        key = (test, a, b)
        if key not in self._choices:
            if len(self._choices) > limits.CONDITIONS:
                raise SpecError("this spec's conditions are too entangled to compile")
            atom = min((g.args[0] for g in key if g.args), key=self._order.__getitem__)
            high, low = (
                self.choose(
                    *(g.args[side] if g.args and g.args[0] is atom else g for g in key)
                )
                for side in (1, 2)
            )
            self._choices[key] = (
                high if high is low else make("decide", atom, high, low, type=Type.BOOL)
            )
        return self._choices[key]

    def possible(self, guard: Node, known: Callable[[Node], bool]) -> Node:
        """Whether `guard` can hold, where only the `known` atoms are given."""
        done: dict[Node, Node] = {TRUE: TRUE, FALSE: FALSE}
        for node in _decisions(guard):
            atom, high, low = node.args[0], done[node.args[1]], done[node.args[2]]
            done[node] = (
                self.choose(self.of(atom), high, low)
                if known(atom)
                else self.either(high, low)
            )
        return done[guard]

    def needs(
        self,
        roots: Iterable[tuple[Node, Node]],
        children: Callable[[Node], Iterable[Node]] = tensor_args,
    ) -> dict[Node, Node]:
        """For each node under the `roots`, which come with guards, when it is needed."""
        need: dict[Node, Node] = {}
        for root, guard in roots:
            need[root] = self.either(need.get(root, FALSE), guard)
        for node in reversed(postorder(list(need), children)):
            for child in children(node):
                guard = need[node]
                if node.op == "where" and node.args[0].kind is Kind.HOST:
                    test = self.of(node.args[0])
                    arms = [TRUE if child is arm else FALSE for arm in node.args[1:]]
                    guard = self.both(guard, self.choose(test, *arms))
                need[child] = self.either(need.get(child, FALSE), guard)
        return need


def _decisions(guard: Node) -> list[Node]:
    return [node for node in postorder([guard], lambda n: n.args[1:]) if node.args]


def atoms(guard: Node) -> list[Node]:
    return list(dict.fromkeys(node.args[0] for node in _decisions(guard)))


def condition(guard: Node) -> Node:
    """`guard` as an ordinary hoisted condition."""
    done: dict[Node, Node] = {TRUE: TRUE, FALSE: FALSE}
    for node in _decisions(guard):
        atom, high, low = node.args[0], done[node.args[1]], done[node.args[2]]
        if high is TRUE:
            done[node] = build.elementwise("logical_or", atom, low)
        elif high is FALSE:
            done[node] = build.elementwise("logical_and", build.negated(atom), low)
        elif low is TRUE:
            done[node] = build.elementwise("logical_or", build.negated(atom), high)
        elif low is FALSE:
            done[node] = build.elementwise("logical_and", atom, high)
        else:
            done[node] = build.where(atom, high, low)
    return done[guard]
