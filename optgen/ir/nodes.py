"""Immutable, interned nodes. Equal terms are one object, and compare by identity."""

import enum
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any


class Kind(enum.IntEnum):
    """Where a value lives. An elementwise result has its operands' highest kind."""

    HOST = 0
    """Known before any tensor is read: hyperparameters, `t`, shapes."""
    SCALAR = 1
    """One float64 for each parameter: a reduction or a scalar state."""
    SHAPED = 2
    """A tensor with a shape of its own: a row, a column, a matrix product."""
    PARAM = 3
    """A tensor shaped like the parameter."""


class Type(enum.Enum):
    NUMBER = "number"
    BOOL = "bool"
    RAW = "raw"
    """Whatever Python value the user gave, or several results of one operation."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    """The name of the operation, such as "add" or "reduce", or of a leaf, such as "var"."""
    args: tuple["Node", ...]
    attr: Any
    """What the operation needs besides its operands, or None: a constant's value, a
    variable's name and arm, a reduction's name and dimension, or a `Loop`."""
    kind: Kind
    type: Type

    def __repr__(self) -> str:
        parts = [
            *([] if self.attr is None else [repr(self.attr)]),
            *map(repr, self.args),
        ]
        return f"{self.op}({', '.join(parts)})"


_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make(
    op: str,
    *args: Node,
    attr: Any = None,
    kind: Kind | None = None,
    type: Type = Type.NUMBER,
) -> Node:
    if kind is None:
        kind = max((arg.kind for arg in args), default=Kind.HOST)
    key = (op, args, repr(attr) if op == "const" else attr, kind, type)
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Node(op, args, attr, kind, type)
    return node


def const(value: float | bool | str | None) -> Node:
    if isinstance(value, bool):
        return make("const", attr=value, type=Type.BOOL)
    if isinstance(value, int | float):
        return make("const", attr=float(value))
    return make("const", attr=value, type=Type.RAW)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)


def with_args(node: Node, args: Iterable[Node]) -> Node:
    return make(node.op, *args, attr=node.attr, kind=node.kind, type=node.type)


def postorder(
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = lambda n: n.args
) -> list[Node]:
    """Each node under `roots` once, operands first. Deep graphs need no recursion."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    waiting = [iter(list(roots))]
    while waiting:
        for node in waiting[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                waiting.append(iter(children(node)))
                break
        else:
            waiting.pop()
            if path:
                order.append(path.pop())
    return order


def tensor_args(node: Node) -> list[Node]:
    """The operands that are not hoisted."""
    return [arg for arg in node.args if arg.kind > Kind.HOST]


def transform(root: Node, change: Callable[[Node], Node]) -> Node:
    """Applies `change` from the leaves up, leaving hoisted terms alone."""
    done: dict[Node, Node] = {}
    for node in postorder([root], tensor_args):
        done[node] = change(with_args(node, (done.get(arg, arg) for arg in node.args)))
    return done[root]


def variables(root: Node) -> list[Node]:
    return [node for node in postorder([root], tensor_args) if node.op == "var"]


@dataclass(frozen=True)
class Loop:
    """The attribute of a "loop" node, whose operands are the count, then the first
    values of `carried`, then the values of `free`."""

    index: Node
    carried: tuple[Node, ...]
    free: tuple[Node, ...]
    results: tuple[Node, ...]
    origins: dict[Node, Any] = field(compare=False, default_factory=dict)
    notes: tuple[Any, ...] = ()
    """The `Note`s of one round."""


def everything(roots: Iterable[Node]) -> list[Node]:
    """`postorder`, also into the bodies of loops."""
    return postorder(
        roots, lambda n: n.args + n.attr.results if n.op == "loop" else n.args
    )
