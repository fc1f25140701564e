"""Named rewrites into torch's compound operations. The tests have SymPy prove each.

lerp(a, b, w)        a + w (b - a)
add_scaled(a, b, s)  a + s b
addcmul(a, b, c, s)  a + s b c
addcdiv(a, b, c, s)  a + s b / c
addmm(a, b, c, r, s) r a + s (b @ c)
"""

from collections.abc import Callable, Container, Iterator

from optgen.ir.build import elementwise, where
from optgen.ir.nodes import ONE, Kind, Node, make, postorder

SYMMETRIC = "symmetric"
"""The attribute of a product, or of a sum with one, of which one triangle will do."""


def _scaled(node: Node) -> tuple[Node, Node]:
    """`node` as a Python number and what it multiplies."""
    if node.op == "mul":
        factor, term = node.args
        from_a_table = factor.op == "entry" and term.kind is Kind.SHAPED
        if factor.kind is Kind.HOST or from_a_table:
            return factor, term
    return ONE, node


def _sums(node: Node, kind: Kind) -> Iterator[tuple[Node, Node, Node]]:
    """Each way to see `node` as `a + s * b`, with `a` and `b` of the given kind."""
    if node.op in ("add", "sub") and all(arg.kind is kind for arg in node.args):
        left, right = node.args
        scale, term = _scaled(right)
        yield left, elementwise("neg", scale) if node.op == "sub" else scale, term
        if node.op == "add":
            yield right, *_scaled(left)


def _all_tensors(node: Node) -> bool:
    return all(arg.kind is Kind.PARAM for arg in node.args)


def lerp(node: Node) -> Node | None:
    for base, weight, end in _sums(node, Kind.PARAM):
        if (
            end.op == "sub"
            and end.args[1] is base
            and _all_tensors(end)
            and weight is not ONE
        ):
            return make("lerp", base, end.args[0], weight)
        keep, start = _scaled(base)
        blends = weight is elementwise("sub", ONE, keep) and keep is not ONE
        if blends and end.op not in ("mul", "square", "div"):
            return make("lerp", start, end, weight)
    return None


def addcmul(node: Node) -> Node | None:
    for base, scale, term in _sums(node, Kind.PARAM):
        if term.op == "square" or term.op == "mul" and _all_tensors(term):
            first, second = term.args[0], term.args[-1]
            if term.op == "mul" or first.op == "var":
                return make("addcmul", base, first, second, scale)
    return None


def addcdiv(node: Node) -> Node | None:
    for base, scale, term in _sums(node, Kind.PARAM):
        if term.op == "div" and _all_tensors(term):
            return make("addcdiv", base, *term.args, scale)
    return None


def add_scaled(node: Node) -> Node | None:
    for base, scale, term in _sums(node, Kind.PARAM):
        if term not in node.args:
            return make("add_scaled", base, term, scale)
    return None


def product_in_sum(node: Node) -> tuple[Node, Node, Node] | None:
    """`node` as `a + s * product`."""
    return next((x for x in _sums(node, Kind.SHAPED) if x[2].op == "matmul"), None)


def addmm(node: Node) -> Node | None:
    """Its attribute says what is symmetric: the "sum", the "product" alone, or None."""
    if found := product_in_sum(node):
        base, scale, product = found
        keep, start = _scaled(base)
        symmetric = "sum" if node.attr else product.attr and "product"
        return make("addmm", start, *product.args, keep, scale, attr=symmetric)
    return None


def addmm_unless_known(node: Node, known: Container[Node]) -> Node | None:
    """None where it would compute again a product that is at hand."""
    found = product_in_sum(node)
    parts = (x for x in node.args if x.op in ("mul", "matmul"))
    return (
        None
        if not found or any(x in known for x in (found[2], *parts))
        else addmm(node)
    )


REWRITES: tuple[Callable[[Node], Node | None], ...] = (
    lerp,
    addcmul,
    addcdiv,
    add_scaled,
    addmm,
)


def without_select(node: Node) -> Node:
    """For kernels: `s * x if test else x` as `(s if test else 1) * x`, bit for bit."""
    if node.op == "where" and node.kind is Kind.PARAM:
        test, (scale, scaled), plain = node.args[0], _scaled(node.args[1]), node.args[2]
        if test.kind is Kind.HOST and scaled is plain:
            always = test is elementwise("ne", scale, ONE)
            return make("mul", scale if always else where(test, scale, ONE), plain)
    return node


def without_division(node: Node) -> Node:
    """For kernels: `x / (1 - beta**t)` as a product, which takes a fifth of the time.

    Other divisors stay, as a spec may count on `x / s` being whole where `s` divides `x`.
    """
    if node.op == "div" and node.kind is Kind.PARAM and node.args[1].kind is Kind.HOST:
        powers = (n.args[1] for n in postorder([node.args[1]]) if n.op == "pow")
        if make("step") in postorder(powers):
            return make("mul", elementwise("div", ONE, node.args[1]), node.args[0])
    return node


def in_kernels(node: Node) -> Node:
    return without_division(without_select(node))


def rewritten(node: Node) -> Node:
    """`node` by the first rewrite that fits its top, or as it is."""
    return next(filter(None, (rewrite(node) for rewrite in REWRITES)), node)
