"""Names for hoisted values, and for variables that lowering makes up or splits in two."""

import contextlib
from collections import defaultdict

from optgen.backends.names import describe
from optgen.backends.plain.tidying import reads
from optgen.errors import SpecError
from optgen.ir import build
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Kind, Node, Type, make
from optgen.ir.statements import Body, Branch, Let, is_total, live_after_each, targets


def spec_names(algorithm: Algorithm) -> dict[Node, str]:
    """The hoisted values that keep the name which the spec gives them."""
    named = dict(algorithm.host_names)
    for node, name in list(named.items()):
        if node.op == "where" and node.type is Type.RAW:
            with contextlib.suppress(SpecError):
                named.setdefault(build.number(node), name)
    users = defaultdict(list)
    for node in algorithm.nodes:
        for arg in node.args:
            users[arg].append(node)

    def is_early_return(node: Node) -> bool:
        same = [u.op == "where" and named.get(u) == named[node] for u in users[node]]
        return bool(same) and all(same)

    return {
        node: name
        for node, name in named.items()
        if node.args
        and node.op not in ("number", "tuple")
        and not is_early_return(node)
    }


def name_hints(body: Body) -> dict[Node, str]:
    """An `if` on a tensor becomes a choice between values. This names its test by what
    it says, and a value from one of its arms as the new one."""
    variables = targets(body) | reads(body)
    outermost = {node.attr[0] for node in variables if not node.attr[1]}
    hints = {
        node: f"new_{node.attr[0].rpartition('.')[2]}"
        for node in variables
        if node.attr[1] and node.attr[0] in outermost
    }
    named = {node: node.attr[0].partition("#")[0] for node in variables}
    pending = list(body)
    for step in pending:
        if isinstance(step, Branch):
            pending += step.then + step.otherwise
        elif isinstance(step, Let) and step.target.attr[0].startswith("test#"):
            words = describe(step.value, named)
            hints[step.target] = "holds" if words == "condition" else words
    return hints


def namesakes(body: Body, live: frozenset[Node]) -> dict[Node, Node]:
    """Lowering splits a name that is now like the parameter, and now a matrix, into two
    variables. These are the pairs that are never needed at once, so can have one name.
    """
    assigned = targets(body)
    pairs = {
        node: twin
        for node in assigned
        if node.kind is Kind.SHAPED
        if (twin := make("var", attr=node.attr, kind=Kind.PARAM)) in assigned
    }

    def drop_overlapping(steps: Body, live: frozenset[Node]) -> None:
        for step, after in zip(steps, live_after_each(steps, live), strict=True):
            if isinstance(step, Branch):
                drop_overlapping(step.then, after)
                drop_overlapping(step.otherwise, after)
            elif isinstance(step, Let):
                needed = after | {step.target}
                if step.target.kind is Kind.PARAM or is_total(step):
                    needed |= reads((step,))
                for node, twin in list(pairs.items()):
                    # At a total, the names of dead tensors are deleted.
                    if node in needed and (twin in needed or is_total(step)):
                        del pairs[node]

    drop_overlapping(body, live)
    return pairs
