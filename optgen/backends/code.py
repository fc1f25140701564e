"""Pieces of source text that know when they need brackets."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from optgen.ir.nodes import Node

ATOM, COMPARISON = 9, 4
LONGEST_INLINE = 72
_STRENGTHS = {" + ": 5, " - ": 5, " * ": 6, " / ": 6}
_BOUNDED = r"(\w+|number\(\w+\))"
_LOWER_BOUND = re.compile(rf"(?:^| and )[\w.]+ <=? {_BOUNDED}$")
_UPPER_BOUND = re.compile(rf"{_BOUNDED} <=? ")


class Code(NamedTuple):
    text: str
    strength: int = ATOM

    def within(self, strength: int) -> str:
        return self.text if self.strength >= strength else f"({self.text})"


def fill(template: str, operands: Sequence[Code]) -> Code:
    """A template of the operations' table, with its operands."""
    if template[0].isalpha():
        return Code(template.format(*(operand.text for operand in operands)))
    if strength := _STRENGTHS.get(template[3:-3]):
        left, right = operands
        return Code(
            template.format(left.within(strength), right.within(strength + 1)), strength
        )
    if template[0] != "{":
        return Code(template.format(operands[0].within(ATOM)), 7)
    # C and Python rank comparisons and `&` differently, so those are always bracketed.
    return Code(template.format(*(operand.within(5) for operand in operands)), 0)


def either(a: Code, b: Code) -> Code:
    # Brackets save the reader from ranking `and` and `or`.
    left, right = (x.text if x.strength == 1 else x.within(3) for x in (a, b))
    return Code(f"{left} or {right}", 1)


def both(a: Code, b: Code) -> Code:
    lower, upper = _LOWER_BOUND.search(a.within(2)), _UPPER_BOUND.match(b.within(2))
    if lower and upper and lower[1] == upper[1]:  # As in `1 < size <= limit`.
        strength = COMPARISON if a.strength == b.strength == COMPARISON else 2
        return Code(a.within(2) + b.within(2).removeprefix(upper[1]), strength)
    return Code(f"{a.within(2)} and {b.within(2)}", 2)


def negate(a: Code) -> Code:
    return Code(f"not {a.within(COMPARISON)}", 3)


def python_literal(value: Any) -> str:
    """`repr`, but for the floats that Python cannot read back."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, tuple):
        return python_tuple(map(python_literal, value))
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{k!r}: {python_literal(v)}" for k, v in value.items())
            + "}"
        )
    return "..." if value is ... else repr(value)


def constant(node: Node) -> Code:
    text = python_literal(node.attr)
    return Code(text, 7 if text[0] == "-" else ATOM)


def python_tuple(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def function(
    name: str, arguments: Iterable[str], returns: str, body: Iterable[str]
) -> str:
    return "\n".join(
        [
            f"def {name}({', '.join(arguments)}) -> {returns}:",
            *indented(list(body) or ["pass"]),
        ]
    )


def use_counts(
    nodes: Iterable[Node],
    roots: Iterable[Node],
    children: Callable[[Node], Iterable[Node]],
) -> Counter[Node]:
    return Counter([*roots, *(child for node in nodes for child in children(node))])


def in_f_string(text: str) -> str:
    special = {"{": "{{", "}": "}}", '"': '\\"'}
    return "".join(special.get(c) or repr(c)[1:-1] for c in text)
