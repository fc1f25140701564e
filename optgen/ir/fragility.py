"""Finds the states that a narrow format would ruin, from how the equations use them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from optgen.ir.algorithm import Algorithm, Slot
from optgen.ir.guards import condition
from optgen.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    Kind,
    Node,
    Type,
    everything,
    postorder,
    tensor_args,
)
from optgen.language.declarations import State

_BOUNDED = ("sign", "atan2", "atan", "tanh", "erf", "sin", "cos", "argsort")
_SINGULAR = ("sqrt", "pow", "log")
"""These magnify an error near zero, and may give NaN below it."""


@dataclass(frozen=True)
class Fragility:
    """The fields of the runtime's `StateInfo` that say what a state cannot bear."""

    exact: bool = False
    avoids: tuple[str, ...] = ()
    precise: bool | str = False
    tracks_weights: bool = False
    faint: bool = False


def fragility(algorithm: Algorithm, slot: Slot) -> Fragility:
    declared, state = slot.stored.declared, slot.variable
    if not isinstance(declared, State):
        return Fragility()
    is_copy = algorithm.param in postorder([slot.init])
    exact = declared.exact or is_copy
    if state.kind < Kind.SHAPED:  # One number is never narrowed.
        return Fragility(exact)
    uses = _Uses(algorithm, state)
    if uses.holds_indices():
        return Fragility(exact=True, precise=True)
    is_copy = is_copy or uses.copies_weights()
    exact = exact or is_copy
    # A small state that declares a dtype is in float32 at least.
    if state.kind is Kind.SHAPED and declared.dtype:
        return Fragility(exact)
    products = uses.products() if state.kind is Kind.PARAM else []
    precise = any(map(uses.has_other_factor, products)) or uses.cancels()
    if precise is True:
        return Fragility(exact, precise=True)
    is_safe = is_copy or exact and declared.dtype
    underflows = not is_safe and uses.needs_range(directly=True)
    avoids = {"float16": underflows, "int8": uses.compounds()}
    moves = algorithm.results[state] is not state and uses.steers()
    faint = uses.needs_range(directly=False) or uses.holds_steps()
    return Fragility(
        exact,
        tuple(name for name, found in avoids.items() if found),
        precise,
        bool(is_safe and moves or products),
        faint and not (exact or underflows),
    )


def _arms(node: Node) -> list[Node]:
    """`node`, and what it may be by hoisted conditions."""
    return postorder(
        [node],
        lambda n: n.args[1:] if n.op == "where" and n.args[0].kind is Kind.HOST else (),
    )


def _values(node: Node) -> list[Node]:
    """The operands that a value is made of: no condition, and no divisor."""
    if node.op == "div":
        return [node.args[0]]
    return [arg for arg in tensor_args(node) if arg.type is not Type.BOOL]


def _degree(node: Node, known: dict[Node, float]) -> float:
    """The power of the gradient's size with which `node` shrinks, but for any epsilon."""
    found = [known.get(arg, 0.0) for arg in node.args]
    if _clips(node) or _is_bounded(node):
        return 0.0
    if node.op in ("mul", "matmul"):
        return sum(found)
    if node.op == "div":
        return found[0] - found[1]
    if node.op == "pow" and node.args[1].op == "const":
        return found[0] * float(node.args[1].attr)
    if node.op in ("square", "sqrt", "pow"):
        return found[0] * (2 if node.op == "square" else 0.5)
    return max((known.get(arg, 0.0) for arg in _values(node)), default=0.0)


def _degrees(algorithm: Algorithm, nodes: list[Node]) -> dict[Node, float]:
    # An input such as a Hessian scales with the loss, as the gradient does.
    known = dict.fromkeys(nodes, 0.0)
    known |= dict.fromkeys([algorithm.grad, *algorithm.tensor_inputs], 1.0)
    states = [state for state in algorithm.results if state is not algorithm.param]
    for _ in range(len(states) + 1):
        known |= {state: known[algorithm.results[state]] for state in states}
        for node in nodes:
            if node.op != "var":
                known[node] = _degree(node, known)
    return known


class _Uses:
    """What a step does with one state, short of what it puts into the other states."""

    def __init__(self, algorithm: Algorithm, state: Node) -> None:
        self.algorithm, self.state = algorithm, state
        self.result = algorithm.results[state]
        self.nodes = postorder(algorithm.results.values(), tensor_args)
        self.others = set(algorithm.results) - {state, algorithm.param}
        self._ends = {
            arm for other in self.others for arm in _arms(algorithm.results[other])
        } - set(_arms(self.result))
        self.reached = self._reached(lambda n: () if _clips(n) else n.args)

    def _reached(
        self, operands: Callable[[Node], Iterable[Node]], directly: bool = True
    ) -> set[Node]:
        found, ends = {self.state}, self._ends if directly else ()
        for node in self.nodes:
            if node not in ends and not found.isdisjoint(operands(node)):
                found.add(node)
        return found

    def steers(self) -> bool:
        """Whether the weights or another state read it."""
        results = (x for k, x in self.algorithm.results.items() if k is not self.state)
        return self.state in postorder(results, tensor_args)

    def needs_range(self, directly: bool) -> bool:
        """Whether it holds squares, divides, or shrinks with the gradient and either with
        the learning rate too or to be scaled back up. float16 underflows on all of these.
        `directly` leaves out the uses that make no step large: those such as its sign,
        and those by way of another state.
        """
        degrees = _degrees(self.algorithm, self.nodes)
        degree = degrees.get(self.state, degrees[self.result])
        divides = any(n.op == "div" and n.args[1] in self.reached for n in self.nodes)
        uses = self._reached(
            lambda n: () if _clips(n) or _is_bounded(n) and directly else n.args,
            directly,
        )
        lowest = min(degrees.get(node, degree) for node in uses)
        shrinks_twice = degree > 0 and self.holds_steps()
        return degree > 1 or divides or shrinks_twice or degree > max(lowest, 0)

    def holds_indices(self) -> bool:
        """Whether it is the order of a `take` or a `put`. bfloat16 counts only to 256."""
        orders = (n.args[1] for n in self.nodes if n.op in ("take", "put"))
        return self.state in postorder(
            orders, lambda n: () if n.op == "argsort" else _values(n)
        )

    def holds_steps(self) -> bool:
        """Whether the learning rate scales it, down to where float16 is coarse."""
        nodes = postorder([self.result])
        return any(node.op == "hyper" and node.attr[0] == "lr" for node in nodes)

    def cancels(self) -> bool | str:
        """Whether its difference from another state is rooted or divided by. If only
        under one switch, that switch's name."""
        risky = [n.args[0] for n in self.nodes if n.op in _SINGULAR]
        risky += [n.args[1] for n in self.nodes if n.op == "div"]
        # A square is as accurate as its difference, and other states speak for themselves.
        stored = self._ends | set(_arms(self.result))
        under = postorder(
            risky, lambda n: () if n.op == "square" or n in stored else _values(n)
        )
        guards, guard = self.algorithm.guards, FALSE
        roots = [(result, TRUE) for result in self.algorithm.results.values()]
        need = guards.needs(roots)
        for node in under:
            negated = node.op == "add" and any(a.op == "neg" for a in node.args)
            if (node.op == "sub" or negated) and node not in stored:
                for mine, other in (node.args, node.args[::-1]):
                    if mine in self.reached and self._reads_others(other):
                        guard = guards.either(guard, need[node])
        test = condition(guard)
        if test.op == "truth" and test.args[0].op == "hyper":
            return str(test.args[0].attr[0])
        return guard is not FALSE

    def _reads_others(self, node: Node) -> bool:
        return not self.others.isdisjoint(postorder([node], tensor_args))

    def products(self) -> list[Node]:
        """The matrix products by which it enters the weights. They can scale its smallest
        directions, which hold nothing but its rounding errors, up to the largest's size.
        """
        reached = self._reached(_values)
        step = postorder([self.algorithm.results[self.algorithm.param]], tensor_args)
        dividends = (n.args[0] for n in step if n.op == "div" and _by_tensor(n))
        magnified = set(postorder(dividends, tensor_args))
        return [
            node
            for node in step
            if node in reached
            and _multiplies_matrices(node)
            and (node in magnified or not self._rotates(node))
        ]

    def _rotates(self, product: Node) -> bool:
        """Whether a factor is orthogonal, so that errors keep their size."""
        return product.op == "matmul" and any(
            self._is_orthogonal(arg, frozenset()) for arg in product.args
        )

    def _is_orthogonal(self, node: Node, assumed: frozenset[Node]) -> bool:
        if node in self.others and node not in assumed:
            (slot,) = (x for x in self.algorithm.slots if x.variable is node)
            values = slot.init, self.algorithm.results[node]
            return all(self._is_orthogonal(x, assumed | {node}) for x in values)
        if node.op == "result":
            return (node.args[0].op, node.attr) in (("qr", 0), ("eigh", 1))
        if node.op in ("transpose", "fit"):
            return self._is_orthogonal(node.args[0], assumed)
        if node.op == "where" and node.args[0].kind is Kind.HOST:
            return all(self._is_orthogonal(x, assumed) for x in node.args[1:])
        if node.op == "put" and node.args[1].op == "argsort":
            return self._is_orthogonal(node.args[2], assumed)
        return node.op == "eye" or node in assumed

    def has_other_factor(self, product: Node) -> bool:
        """Whether the factor comes from another state, so that nothing bounds the step."""
        return any(
            arg not in self.reached and self._reads_others(arg) for arg in product.args
        )

    def compounds(self) -> bool:
        """Whether each step multiplies it by a tensor, so that its errors never fade."""
        return self.state.kind is Kind.PARAM and any(
            node.op == "mul"
            and self.state in node.args
            and all(arg.kind is Kind.PARAM for arg in node.args)
            for node in postorder([self.result], _values)
        )

    def copies_weights(self) -> bool:
        """Whether it is set to the weights, or moved towards them."""
        nodes = postorder([self.result], tensor_args)
        copies = {self.algorithm.param}
        for node in nodes:
            count = sum(arg in copies for arg in node.args)
            decays = node.op in ("mul", "div") and any(map(_is_near_one, node.args))
            # The difference of two copies is a step.
            shifts = node.op == "sub" and count == 1
            if shifts or count and (decays or node.op in ("add", "where")):
                copies.add(node)
        return self.result in copies or any(
            node.op == "sub" and node in copies and self.state in node.args
            for node in nodes
        )


def _clips(node: Node) -> bool:
    """A factor that is clipped at 1 is just 1 for small gradients."""
    return node.op in ("maximum", "minimum") and ONE in node.args


def _by_tensor(quotient: Node) -> bool:
    return quotient.args[1].kind > Kind.SCALAR


def _is_bounded(node: Node) -> bool:
    return node.op in _BOUNDED or node.type is Type.BOOL


def _is_near_one(node: Node) -> bool:
    return node.op in ("add", "sub") and node.args[0] is ONE


def _multiplies_matrices(node: Node) -> bool:
    inside = everything(node.attr.results) if node.op == "loop" else [node]
    return any(n.op in ("matmul", "svd", "qr", "eigh") for n in inside)
