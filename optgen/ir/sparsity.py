"""Works out when elements with a zero gradient stay as they are.

Then a sparse gradient needs only its own rows to be stepped.
"""

from optgen.ir.build import elementwise
from optgen.ir.guards import Guards
from optgen.ir.nodes import FALSE, ONE, TRUE, ZERO, Kind, Node, postorder, tensor_args

_KEEP_ZERO = ("neg", "square", "sqrt", "abs", "sign", "tanh", "div", "spread")


def untouched_rows_stay(results: dict[Node, Node], grad: Node, guards: Guards) -> Node:
    """The guard under which each variable's result is itself, where `grad` is 0."""
    nodes = postorder(results.values(), tensor_args)
    if any(node.kind is Kind.SHAPED or node.op == "reduce" for node in nodes):
        return FALSE
    zeros: dict[Node, Node] = {grad: TRUE}

    def equal(node: Node, value: Node) -> Node:
        return (
            guards.of(elementwise("eq", node, value))
            if node.kind is Kind.HOST
            else FALSE
        )

    def zero(node: Node) -> Node:
        return zeros.get(node) or equal(node, ZERO)

    def by_arm(node: Node, a: Node, b: Node) -> Node:
        test = node.args[0]
        return (
            guards.choose(guards.of(test), a, b)
            if test.kind is Kind.HOST
            else guards.both(a, b)
        )

    for node in nodes:
        if node.op in _KEEP_ZERO:
            zeros[node] = zero(node.args[0])
        elif node.op == "mul":
            zeros[node] = guards.either(*map(zero, node.args))
        elif node.op in ("add", "sub"):
            zeros[node] = guards.both(*map(zero, node.args))
        elif node.op == "where":
            zeros[node] = by_arm(node, *map(zero, node.args[1:]))

    stays = TRUE
    for variable, result in results.items():
        same: dict[Node, Node] = {variable: TRUE}
        for node in nodes if variable.kind is Kind.PARAM else []:
            kept = [same.get(arg, FALSE) for arg in node.args]
            if node.op in ("add", "sub", "mul"):
                neutral = [
                    equal(a, ONE) if node.op == "mul" else zero(a) for a in node.args
                ]
                swapped = (
                    FALSE if node.op == "sub" else guards.both(kept[1], neutral[0])
                )
                same[node] = guards.either(guards.both(kept[0], neutral[1]), swapped)
            elif node.op == "where":
                same[node] = by_arm(node, *kept[1:])
        if variable.kind is Kind.PARAM:
            stays = guards.both(stays, same.get(result, FALSE))
    return stays
