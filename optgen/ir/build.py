"""Constructors that give nodes their kinds and types, and fold constants."""

import math
import operator

from optgen.errors import SpecError
from optgen.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Node,
    Type,
    const,
    make,
    postorder,
)
from optgen.operations import COMPARISONS, LOGIC

SIZES = ("tuple", "shape", "reduced_shape")
Dim = int | str | Node | None
COMPUTED = "computed"
"""The dimension in a reduction's attribute, where its second operand gives that."""
_FOLDED = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)
}
_FOLDED["div"] = operator.truediv
_FOLDED["minimum"] = lambda a, b: a if a < b or math.isnan(a) else b
_FOLDED["maximum"] = lambda a, b: a if a > b or math.isnan(a) else b


def number(node: Node) -> Node:
    if node.type is Type.NUMBER:
        return node
    if node.type is Type.BOOL:
        return where(node, ONE, ZERO)
    if node.op == "entry":
        return make("entry", *node.args)
    if node.op == "where" and node.kind is Kind.HOST:
        unset = const(None)
        arms = (const(math.nan) if a is unset else number(a) for a in node.args[1:])
        return where(node.args[0], *arms)
    default = (
        node.attr[1] if node.op == "hyper" else node.attr if node.op == "const" else 0
    )
    if node.kind > Kind.HOST or node.op in SIZES or default == "tuple":
        raise SpecError("a tuple stands where a number should; unpack it: `a, b = ...`")
    if node.op == "const" or default == "str":
        raise SpecError("a string or None stands where a number should")
    return make("number", node)


def truth(node: Node) -> Node:
    if node.type is Type.BOOL:
        return node
    if node.op == "const":
        return const(bool(node.attr))
    if node.type is Type.RAW and node.kind is Kind.HOST:  # It may be None, or a string.
        if node.op == "where":
            return where(node.args[0], *map(truth, node.args[1:]))
        return make("truth", node, type=Type.BOOL)
    return elementwise("ne", node, ZERO)


def convert(node: Node, kind: Kind) -> Node:
    """`node` as a value of a tensor `kind`. Scalars of either kind mix as they are."""
    if node.kind is kind or kind <= Kind.SCALAR:
        return node
    if node.type is Type.BOOL:
        return truth(convert(number(node), kind))
    if kind is Kind.PARAM:
        return make("spread", number(node), kind=kind)
    return make("whole" if node.kind is Kind.PARAM else "lift", number(node), kind=kind)


def merged_kind(a: Node, b: Node) -> Kind:
    """The kind of a value that is `a` or `b`, whole, by a hoisted condition."""
    return Kind.SHAPED if Kind.SHAPED in (a.kind, b.kind) else max(a.kind, b.kind)


def same_type(a: Node, b: Node) -> tuple[Node, Node]:
    raw = Type.RAW in (a.type, b.type) and max(a.kind, b.kind) is Kind.HOST
    return (a, b) if raw or a.type is b.type is Type.BOOL else (number(a), number(b))


def _aligned(args: tuple[Node, ...]) -> list[Node]:
    spread = any(arg.kind is Kind.PARAM for arg in args)
    return [
        convert(a, Kind.PARAM) if spread and a.kind is Kind.SHAPED else a for a in args
    ]


def where(test: Node, a: Node, b: Node) -> Node:
    test = truth(test)
    if test.kind > Kind.HOST and Type.RAW in (a.type, b.type):
        a, b = number(a), number(b)
    if test.op == "const":
        return a if test.attr else b
    a, b = same_type(a, b)
    if a is b and a.kind >= test.kind:
        return a
    if a.type is b.type is Type.BOOL and max(test.kind, a.kind, b.kind) > Kind.HOST:
        other = elementwise("logical_and", negated(test), b)
        return elementwise("logical_or", elementwise("logical_and", test, a), other)
    return make(
        "where", *_aligned((test, a, b)), type=a.type if a.type is b.type else Type.RAW
    )


def elementwise(op: str, *args: Node) -> Node:
    if op in LOGIC:
        return _logic(op, tuple(map(truth, args)))
    if op in ("eq", "ne") and any(a.op == "const" and a.type is Type.RAW for a in args):
        same = is_constant(
            *sorted(args, key=lambda a: a.op == "const" and a.type is Type.RAW)
        )
        return same if op == "eq" else negated(same)
    if op in ("eq", "ne") and all(map(_is_given, args)):
        return make(op, *args, type=Type.BOOL)
    args = tuple(map(number, args))
    if (
        op in _FOLDED
        and all(a.op == "const" for a in args)
        and (op != "div" or args[1].attr)
    ):
        return const(_FOLDED[op](*(a.attr for a in args)))
    if op == "pow" and args[1].op == "const":
        if args[1].attr in (0.5, 2):
            return elementwise("sqrt" if args[1].attr == 0.5 else "square", args[0])
        if args[1] is ONE:
            return args[0]
    if op == "mul" and ONE in args:
        return args[args[0] is ONE]
    if op == "div" and args[1] is ONE:
        return args[0]
    if op == "neg" and args[0].op == "neg":
        return args[0].args[0]
    return make(
        op, *_aligned(args), type=Type.BOOL if op in COMPARISONS else Type.NUMBER
    )


def negated(test: Node) -> Node:
    return elementwise("logical_not", test)


def _is_given(node: Node) -> bool:
    """Whether `node` is a user's own value, which may be None or a string."""
    return node.op in ("hyper", "item") and node.type is Type.RAW


def is_constant(value: Node, constant: Node) -> Node:
    """Whether `value` is this very string, bool or None."""
    if value.op == "entry":
        raise SpecError("a table that a loop reads holds only numbers")
    if value.type is constant.type is Type.BOOL:
        return value if constant.attr else negated(value)
    if value.op == "const" or value.type is not Type.RAW or value.op == "tuple":
        return const(value is constant)
    return make("equals", value, attr=constant.attr, type=Type.BOOL)


def _logic(op: str, args: tuple[Node, ...]) -> Node:
    if op == "logical_not":
        (value,) = args
        if value.op == "const":
            return const(not value.attr)
        if value.op == "logical_not":
            return value.args[0]
        if value.op in ("eq", "ne"):
            return make("ne" if value.op == "eq" else "eq", *value.args, type=Type.BOOL)
    else:
        neutral, absorbing = (TRUE, FALSE) if op == "logical_and" else (FALSE, TRUE)
        if neutral in args:
            return args[args[0] is neutral]
        if absorbing in args and all(a.kind is Kind.HOST for a in args):
            return absorbing
    return make(op, *_aligned(args), type=Type.BOOL)


def item(whole: Node, index: Node, count: int | None) -> Node:
    """`whole[index]`; `count` is the number of names where it is being unpacked."""
    index = number(index)
    if whole.op == "entry" and whole.type is Type.RAW:
        _check_row(whole, index, count)
        return make("entry", *whole.args, index, type=Type.RAW)
    is_choice = whole.op == "where" and not _goes_by_nesting(whole)
    if is_choice and all(arm.op != "const" for arm in whole.args[1:]):
        return where(
            whole.args[0], *(item(arm, index, count) for arm in whole.args[1:])
        )
    default = whole.attr[1] if whole.op == "hyper" else "tuple"
    if (
        whole.type is not Type.RAW
        or whole.op == "const"
        or default not in ("tuple", "NoneType", "type")
    ):
        remedy = (
            "; for parts of a tensor, write `split(x, sizes, dim)` or `take(x, order)`"
        )
        raise SpecError(
            f"only a tuple can be indexed or unpacked{remedy * (whole.kind > Kind.SCALAR)}"
        )
    if index.kind > Kind.HOST:
        return make("entry", whole, index, type=Type.RAW)
    length = (
        len(whole.args)
        if whole.op == "tuple"
        else whole.attr[2] if whole.op == "hyper" else None
    )
    if length is not None and count not in (None, length):
        raise SpecError(f"{length} values cannot be given to {count} names")
    if index.op == "const" and not index.attr.is_integer():
        raise SpecError("an index must be a whole number")
    if length is not None and index.op == "const":
        if not -length <= index.attr < length:
            raise SpecError(
                f"this tuple has {length} values, so no [{int(index.attr)}]"
            )
        if whole.op == "tuple":
            return whole.args[int(index.attr)]
    if whole.op == "shape":
        return make("size", whole, index)
    if whole.kind > Kind.HOST:
        raise SpecError("index a tuple of tensors with a constant")
    return make("item", whole, index, type=Type.RAW)


def _check_row(row: Node, index: Node, count: int | None) -> None:
    """Refuses an item that some row of a constant table lacks."""
    table = row.args[0]
    if table.op == "tuple" and len(row.args) == 2 and index.kind is Kind.HOST:
        for each in table.args:
            item(each, index, count)


def length(whole: Node) -> Node:
    if whole.op in SIZES:
        return const(len(whole.args)) if whole.op == "tuple" else make("ndim")
    if whole.op == "where" and whole.type is Type.RAW and not _goes_by_nesting(whole):
        return where(whole.args[0], *map(length, whole.args[1:]))
    default = whole.attr[1] if whole.op == "hyper" else "tuple"
    is_table = whole.kind is Kind.HOST and whole.type is Type.RAW
    if not is_table or default not in ("tuple", "NoneType", "type"):
        raise SpecError(
            "a loop runs over `range(count)`, `dims(p)` or a tuple, and only a tuple has a length"
        )
    return make("length", whole)


def nesting(value: Node) -> Node:
    if value.kind > Kind.HOST:
        raise SpecError("`nesting` takes a hyperparameter; for a tensor, write `ndim`")
    if value.op == "const" or value.type is not Type.RAW:
        return ZERO
    if value.op == "tuple" and all(nesting(each) is ZERO for each in value.args):
        return ONE
    return make("nesting", value)


def _goes_by_nesting(choice: Node) -> bool:
    """Such a choice is indexed as a whole, as an arm not taken may be no tuple."""
    nodes = postorder([choice]) if choice.kind is Kind.HOST else ()
    return any(node.op == "nesting" for node in nodes)


def reduction(op: str, value: Node, dim: Dim) -> Node:
    """The sum, mean, norm, amax or amin of one parameter's `value`."""
    value = number(value)
    if value.kind <= Kind.SCALAR:
        return elementwise("abs", value) if op == "norm" else value
    if op == "amin":
        return elementwise("neg", reduction("amax", elementwise("neg", value), dim))
    if isinstance(dim, Node):
        return make("reduce", value, dim, attr=(op, COMPUTED), kind=Kind.SHAPED)
    return make(
        "reduce",
        value,
        attr=(op, dim),
        kind=Kind.SCALAR if dim is None else Kind.SHAPED,
    )
