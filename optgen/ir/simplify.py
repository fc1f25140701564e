"""Passes over statements: dead code, gathered scalars, common terms."""

import itertools
from dataclasses import dataclass, field

from optgen.ir.build import elementwise
from optgen.ir.nodes import (
    ONE,
    Kind,
    Node,
    Type,
    const,
    make,
    transform,
    variables,
    with_args,
)
from optgen.ir.statements import (
    Body,
    Branch,
    Let,
    Step,
    flattened,
    is_total,
    live_after_each,
    targets,
)

_PRODUCTS = ("mul", "div", "neg")


def simplify(body: Body, outputs: frozenset[Node]) -> Body:
    body, _ = drop_dead(body, outputs)
    return share_common_terms(gather_scalars(inline_products(body, outputs, outputs)))


def drop_dead(body: Body, live: frozenset[Node]) -> tuple[Body, frozenset[Node]]:
    kept: list[Step] = []
    for step in reversed(body):
        if isinstance(step, Branch):
            then, a = drop_dead(step.then, live)
            otherwise, b = drop_dead(step.otherwise, live)
            if then or otherwise:
                kept.append(Branch(step.test, then, otherwise))
            live = a | b
        elif isinstance(step, Let) and (step.target in live or is_total(step)):
            if step.value is not step.target:
                kept.append(step)
                live = live - {step.target} | frozenset(variables(step.value))
    return tuple(reversed(kept)), live


def inline_products(
    body: Body, live: frozenset[Node], outputs: frozenset[Node]
) -> Body:
    """Moves a product into the one product that uses it, so that scalars can meet."""
    steps: list[Step | None] = list(body)
    after = live_after_each(body, live)
    for index, step in enumerate(steps):
        if isinstance(step, Branch):
            arms = (
                inline_products(arm, after[index], outputs)
                for arm in (step.then, step.otherwise)
            )
            steps[index] = Branch(step.test, *arms)
        elif (
            isinstance(step, Let)
            and step.value.op in _PRODUCTS
            and step.target not in outputs
        ):
            place = _only_use(step, steps, after, index)
            user = steps[place] if place else None
            if place and isinstance(user, Let):
                value = _replaced(user.value, step.target, step.value)
                steps[place] = Let(user.target, value, step.comments + user.comments)
                steps[index] = None
                sources = frozenset(variables(step.value))
                after[index:place] = [names | sources for names in after[index:place]]
    return tuple(step for step in steps if step is not None)


def _replaced(root: Node, variable: Node, value: Node) -> Node:
    return transform(root, lambda node: value if node is variable else node)


def _only_use(
    let: Let, steps: list[Step | None], after: list[frozenset[Node]], start: int
) -> int | None:
    if let.value.kind is not Kind.PARAM or len(let.comments) > 3:
        return None
    sources = {let.target, *variables(let.value)}
    for place in range(start + 1, min(start + 20, len(steps))):
        step = steps[place]
        if step is None:
            continue
        if isinstance(step, Let) and let.target in variables(step.value):
            last = step.target is let.target or let.target not in after[place]
            return (
                place
                if last and _users(step.value, let.target) in (["mul"], ["div"])
                else None
            )
        is_read = any(let.target in variables(s.value) for s in flattened((step,)))
        if is_read or is_total(step) or sources & targets((step,)):
            return None
    return None


def _users(node: Node, variable: Node) -> list[str]:
    """The operation above each occurrence of `variable`."""
    if node.kind is Kind.HOST:
        return []
    return [
        op
        for arg in node.args
        for op in ([node.op] if arg is variable else _users(arg, variable))
    ]


def gather_scalars(body: Body) -> Body:
    """Regroups each product as one scalar times its tensors. Sums stay as written."""
    steps: list[Step] = []
    for step in body:
        if isinstance(step, Branch):
            arms = map(gather_scalars, (step.then, step.otherwise))
            steps.append(Branch(step.test, *arms))
        elif isinstance(step, Let):
            value = transform(step.value, _regrouped)
            steps.append(Let(step.target, value, step.comments))
    return tuple(steps)


def _regrouped(node: Node) -> Node:
    if node.op not in _PRODUCTS or node.kind < Kind.SHAPED:
        return node
    host, scalar, tensor = _factors(node)
    factor = elementwise("mul", host, scalar)
    if factor is const(-1):
        return elementwise("neg", tensor)
    if factor.op == "div" and factor.args[0] is ONE:
        return elementwise("div", tensor, factor.args[1])
    if tensor.op == "div" and tensor.args[0] is ONE:
        return elementwise("div", factor, tensor.args[1])
    return elementwise("mul", factor, tensor)


def _factors(node: Node) -> tuple[Node, ...]:
    """A product's hoisted, per-parameter and tensor factors."""
    if node.kind < Kind.SHAPED:
        return (node, ONE, ONE) if node.kind is Kind.HOST else (ONE, node, ONE)
    if node.op == "neg":
        host, *rest = _factors(node.args[0])
        return elementwise("neg", host), *rest
    if node.op not in _PRODUCTS:
        return ONE, ONE, node
    left, right = map(_factors, node.args)
    return tuple(_product(node.op, a, b) for a, b in zip(left, right, strict=True))


def _product(op: str, a: Node, b: Node) -> Node:
    if op == "mul":
        for one, other in ((a, b), (b, a)):
            if other.op == "div" and other.args[0] is ONE:
                return elementwise("div", one, other.args[1])
    return elementwise(op, a, b)


@dataclass(eq=False)
class _Term:
    """One computation of a node, and how often its value is wanted."""

    node: Node
    parts: list["_Term"] = field(default_factory=list)
    sources: frozenset[Node] = frozenset()
    uses: int = 1
    holder: Node | None = None


def share_common_terms(body: Body) -> Body:
    """Computes a term once, where it recurs with its variables unchanged."""
    terms: dict[int, _Term] = {}
    serial = itertools.count(1)

    def find(node: Node, known: dict[Node, _Term]) -> _Term:
        if node.kind is Kind.HOST or node.op == "var":
            return _Term(node, sources=frozenset([node]))
        if node in known:
            known[node].uses += 1
        else:
            parts = [find(arg, known) for arg in node.args]
            known[node] = _Term(
                node, parts, frozenset().union(*(p.sources for p in parts))
            )
        return known[node]

    def count(steps: Body, known: dict[Node, _Term]) -> None:
        for step in steps:
            if isinstance(step, Branch):
                count(step.then, dict(known))
                count(step.otherwise, dict(known))
            else:
                terms[id(step)] = find(step.value, known)
            changed = targets((step,))
            for node in [
                node for node, term in known.items() if term.sources & changed
            ]:
                del known[node]

    def rebuilt(term: _Term, before: list[Let]) -> Node:
        if term.holder is not None or not term.parts:
            return term.holder or term.node
        node = with_args(term.node, [rebuilt(part, before) for part in term.parts])
        if term.uses == 1:
            return node
        name = "mask" if node.type is Type.BOOL else "common"
        term.holder = make(
            "var", attr=(f"{name}#c{next(serial)}", 0), kind=node.kind, type=node.type
        )
        before.append(Let(term.holder, node))
        return term.holder

    def emit(steps: Body) -> Body:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                result.append(Branch(step.test, emit(step.then), emit(step.otherwise)))
            elif isinstance(step, Let):
                lets: list[Let] = []
                lets.append(Let(step.target, rebuilt(terms[id(step)], lets)))
                result += [Let(lets[0].target, lets[0].value, step.comments), *lets[1:]]
        return tuple(result)

    count(body, {})
    return emit(body)
