"""Identifiers for generated code: the spec's own names, wherever they are free."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Hashable, Iterable

from optgen.ir.nodes import ONE, ZERO, Node
from optgen.language.printing import display_name
from optgen.support import generated_vocabulary

_PYTHON = {"l", "I", "O", *keyword.kwlist, *keyword.softkwlist, *dir(builtins)}
_RUNTIME = "s at group stack run zero switches rows_suffice count index".split()
_KERNEL = set(
    """auto break case char const continue default do double else enum extern float for
    goto if inline int long register restrict return short signed sizeof static struct
    switch typedef union unsigned void volatile while asm typeof bool true false linux
    unix i386 errno math_errhandling int64_t real tensors scalars n i tl triton sqrt
    fabs exp log tanh sin cos atan atan2 erf floor ceil square sign maximum minimum
    modulo floor_divide power divide""".split()
)
_WORDS = {
    "add": "plus", "sub": "minus", "mul": "times", "div": "over", "pow": "to",
    "logical_and": "and", "logical_or": "or", "lt": "below", "gt": "above",
    "le": "at_most", "ge": "at_least", "eq": "is", "ne": "is_not", "logical_not": "not",
    "neg": "minus",
}  # fmt: skip


def _ascii(name: str) -> str:
    letters = (c if c.isascii() else unicodedata.name(c, "x").split()[-1] for c in name)
    return "".join(letters).lower()


class Names:
    """Gives each key one identifier that no other has.

    Code that does not run on the runtime names what it needs itself, as `reserved`.
    """

    def __init__(
        self,
        kernel: bool = False,
        taken: Iterable[str] = (),
        reserved: Iterable[str] | None = None,
    ) -> None:
        self._kernel = kernel
        self._taken = {
            *_PYTHON,
            *([*_RUNTIME, *generated_vocabulary()] if reserved is None else reserved),
            *taken,
            *(_KERNEL if kernel else ()),
        }
        self._given: dict[Hashable, str] = {}
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        base = display_name(hint).split("#")[0].rpartition(".")[2]
        base = _ascii(base) if self._kernel else base
        base = "".join(c if f"a{c}".isidentifier() else "_" for c in base).strip("_")
        base = base if base.isidentifier() else f"x{base}"
        name = base
        while name in self._taken:
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        return name

    def of(self, key: Hashable, hint: str) -> str:
        if key not in self._given:
            self._given[key] = self.fresh(hint)
        return self._given[key]


def describe(node: Node, named: dict[Node, str]) -> str:
    """A name for a hoisted value, made of the names in it where that stays short."""
    if node.op == "neg" and node not in named:
        return f"minus_{describe(node.args[0], named)}"
    words = _words(node, named, depth=3)
    if words is None or len(words) > 32:
        return "factor" if node.type.value == "number" else "condition"
    return words


def _words(node: Node, named: dict[Node, str], depth: int) -> str | None:
    if node in named:
        return display_name(named[node]).rpartition(".")[2]
    if node.op == "const":
        return (
            "one"
            if node is ONE
            else re.sub(r"\W", "_", f"{node.attr}".removesuffix(".0"))
        )
    if node.op == "hyper":
        return str(node.attr[0])
    if not node.args:
        return {"step": "t", "first": f"new_{node.attr}", "mode": node.attr}.get(
            node.op, node.op
        )
    if node.op in ("number", "truth"):
        return _words(node.args[0], named, depth)
    parts = [_words(arg, named, depth - 1) if depth else None for arg in node.args]
    if None in parts or len(parts) > 2:
        return None
    if node.op == "equals":
        return f"{parts[0]}_is_{node.attr}".lower()
    if node.op == "ne" and node.args[1] is ZERO:
        return f"has_{parts[0]}"
    word = _WORDS.get(node.op, node.op)
    return f"{word}_{parts[0]}" if len(parts) == 1 else f"{parts[0]}_{word}_{parts[1]}"
