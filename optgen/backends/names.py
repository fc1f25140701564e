"""Identifiers for generated code: the spec's own names, wherever they are free."""

import builtins
import functools
import keyword
import re
import unicodedata
from collections.abc import Hashable, Iterable

from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import ONE, ZERO, Kind, Node, Type, everything, postorder
from optgen.language.printing import display_name
from optgen.runtime_index import generated_vocabulary

_PYTHON = {"l", "I", "O", *keyword.kwlist, *keyword.softkwlist, *dir(builtins)}
_RUNTIME = "s at group stack run zero switches rows_suffice count index".split()
_KERNEL = set(
    """auto break case char const continue default do double else enum extern float for
    goto if inline int long register restrict return short signed sizeof static struct
    switch typedef union unsigned void volatile while asm typeof bool true false linux
    unix i386 errno math_errhandling int64_t real tensors scalars n i tl triton sqrt
    fabs exp log tanh sin cos atan atan2 erf floor ceil square sign maximum minimum
    modulo floor_divide power divide draw uniform normal""".split()
)
_WORDS = {
    "add": "{}_plus_{}", "sub": "{}_minus_{}", "mul": "{}_times_{}", "matmul": "{}_{}",
    "div": "{}_over_{}", "floor_divide": "{}_over_{}", "remainder": "{}_mod_{}",
    "pow": "{}_to_{}", "square": "{}_squared", "neg": "minus_{}",
    "maximum": "max_of_{}_and_{}", "minimum": "min_of_{}_and_{}",
    "logical_and": "{}_and_{}", "logical_or": "{}_or_{}", "logical_not": "not_{}",
    "lt": "{}_below_{}", "gt": "{}_above_{}", "le": "{}_at_most_{}",
    "ge": "{}_at_least_{}", "eq": "{}_is_{}", "ne": "{}_is_not_{}",
    "is_tensor": "{}_is_tensor", "transpose": "{}_T", "reshape": "{}_reshaped",
    "whole": "{}_matrix", "total": "total_{}", "number": "{}", "truth": "{}",
    "spread": "{}", "lift": "{}", "cast": "{}_cast", "length": "{}_length",
    "draw": "draw", "draw_matrix": "draw", "stream": "stream", "split_part": "{}_part",
    "take": "{}_reordered", "nesting": "{}_nesting",
    "eigh": "eigh_of_{}", "qr": "qr_of_{}", "svd": "svd_of_{}",
}  # fmt: skip
_NEGATED = {"logical_or": "neither_{}_nor_{}", "logical_and": "not_both_{}_and_{}"}
_AGAINST_ZERO = {"ne": "has_{}", "gt": "{}_is_positive"}
_MADE_UP = re.compile(r"\w+#c?\d+$|(.*\.)?_+(_\d+)?,?$")
"""The names that lowering gives, and a spec's `_`."""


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
        base = _own_part(hint)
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


def is_made_up(name: str) -> bool:
    return bool(_MADE_UP.match(name))


@functools.lru_cache(maxsize=1)  # Each of a spec's many writers asks.
def value_names(algorithm: Algorithm) -> dict[Node, str]:
    """For each value, the spec's name, or what it is made of, or what it goes into."""
    pairs = [(slot.init, f"initial_{slot.stored.name}") for slot in algorithm.slots]
    pairs += [(x.sizes, f"{x.stored.name}_shape") for x in algorithm.slots if x.sizes]
    stored = [method.results for method in algorithm.methods]
    for flow in (algorithm.flow, algorithm.literal):
        pairs += [*flow.names.items(), *((n.value, n.name) for n in flow.notes)]
        stored.append(flow.values)
        for loop in (node.attr for node in everything(flow.names) if node.op == "loop"):
            pairs += [(n, o[0].equation.split()[0]) for n, o in loop.origins.items()]
    pairs += [(value, x.attr[0]) for each in stored for x, value in each.items()]
    named: dict[Node, str] = {}
    for node, name in pairs:
        if node.args and node.op != "number" and not is_made_up(name):
            named.setdefault(node, _own_part(name))
    named |= algorithm.host_names
    names = {}
    for root, name in named.items():
        parts = postorder(root.args, lambda n: () if n in named else n.args)
        for node in (*parts, root):
            role = "factor" if node.kind <= Kind.SCALAR else "term"
            role = "test" if node.type is Type.BOOL else role
            role = node.attr[0] if node.op == "reduce" else role
            if node not in names:
                longest = 32 if node.kind <= Kind.SCALAR else 24
                words = describe(node, named, f"{_own_part(name)}_{role}", longest)
                names[node] = _own_part(named.get(node, words))
    return names


def describe(
    node: Node, named: dict[Node, str], otherwise: str = "", longest: int = 32
) -> str:
    """A name for a value, made of the names in it where that stays short."""
    if node.op == "neg" and node not in named:
        return f"minus_{describe(node.args[0], named, otherwise)}"
    words = _words(node, named, depth=3)
    if words is None or len(words) > longest:
        return otherwise or ("factor" if node.type is Type.NUMBER else "condition")
    return words


@functools.lru_cache(maxsize=1024)
def _own_part(name: str) -> str:
    own = display_name(name).split("#")[0].rpartition(".")[2]
    return own.replace(", ", "_and_").rstrip(",")


def _words(node: Node, named: dict[Node, str], depth: int) -> str | None:
    # A constant or an input keeps its own name, whichever variable happens to equal it.
    if node.op == "const":
        text = f"{node.attr}".removesuffix(".0").replace("-", "minus_")
        return {ZERO: "zero", ONE: "one"}.get(node) or re.sub(r"\W", "_", text)
    if node in named and node.op != "hyper":
        return _own_part(named[node])
    if node.op in ("hyper", "var"):
        return _own_part(node.attr[0])
    if not node.args:
        key = node.attr
        own = {"step": "t", "first": f"new_{key}", "given": f"has_{key}"}
        return key if node.op in ("mode", "input") else own.get(node.op, node.op)
    template = _WORDS.get(node.op, "_".join([node.op, *["{}"] * len(node.args)]))
    if node.op == "eq" and (node.args[0].op, node.args[1]) == ("step", ONE):
        return "is_first_step"
    if node.op in ("equals", "reduce"):
        end = f"is_{node.attr}".lower() if node.op == "equals" else node.attr[0]
        template = "{}_" + re.sub(r"\W", "_", end)
    elif node.args[-1] is ZERO and node.op in ("eq", "ne", "gt"):
        first = node.args[0]
        if first.op == "remainder" and node.op != "gt":
            period = _words(first.args[1], named, depth - 1)
            return period and f"{'not_' * (node.op == 'ne')}at_{period}"
        template = _AGAINST_ZERO.get(node.op, template)
    elif node.op == "result":
        template = f"{{}}_{node.attr}"
    elif node.op == "logical_not" and node.args[0] not in named:
        if node.args[0].op in _NEGATED:  # `not_a_or_b` could be read in two ways.
            node, template = node.args[0], _NEGATED[node.args[0].op]
    depth -= template != "{}"
    args = node.args[: template.count("{}")]
    parts = [_words(arg, named, depth) if depth >= 0 else None for arg in args]
    return None if None in parts or len(parts) > 2 else template.format(*parts)
