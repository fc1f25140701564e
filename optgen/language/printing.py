"""Equations as text, in the order and grouping in which they were written."""

import functools
import re

from sympy import Expr

from optgen.language.expressions import call, python_value, split
from optgen.language.program import SKIP, Block, Choice, Equation, Repeat, Statement

INFIX = {
    "logical_or": (1, "or"), "logical_and": (2, "and"),
    "lt": (4, "<"), "le": (4, "<="), "gt": (4, ">"), "ge": (4, ">="), "eq": (4, "=="),
    "ne": (4, "!="), "is": (4, "is"),
    "add": (5, "+"), "sub": (5, "-"), "mul": (6, "*"), "div": (6, "/"),
    "matmul": (6, "@"), "remainder": (6, "%"), "floor_divide": (6, "//"),
}  # fmt: skip
REDUCTIONS = ("sum", "mean", "norm", "amax", "amin")
_BY_POSITION = {"take": (2, "dim"), "put": (3, "dim"), "solve": (2, "triangular")}
"""How many arguments are written so, and the keyword of the one after them."""
_ATOM = 9
_SHOWN = {
    r"#(\d+)(?=\.return\b)": r"_\1",  # Which call of a helper,
    r"\.return#": "_",  # and which of its results.
    r"\.return$": "",
    r"^\.__\d+$": "_",  # A helper's `_`, whatever its number.
    r"^_#(\d+)\.value$": r"value_\1",
    r"^(_(#\d+)?)?\.": "",
    r"#(\d+)\.": r"\1.",
}


@functools.lru_cache(maxsize=4096)
def display_name(name: str) -> str:
    """A symbol's name without what only keeps it unique."""
    for pattern, shown in _SHOWN.items():
        name = re.sub(pattern, shown, name)
    return name


def expression_text(expr: Expr, context: int = 0) -> str:
    """`expr` as Python, bracketed if it binds less tightly than `context`."""
    strength, text = _text(expr)
    return f"({text})" if strength < context else text


def _is_chain(left: Expr, right: Expr) -> bool:
    """Whether these are the two halves of `a <= x < b`."""
    ordered = {split(left)[0], split(right)[0]} <= {"lt", "le"}
    return ordered and left.args[1] == right.args[0]


def _text(expr: Expr) -> tuple[int, str]:
    name, args = split(expr)
    if name == "symbol":
        return _ATOM, display_name(args[0])
    if name == "number":
        text = str(expr) if expr.is_Rational or expr.is_NumberSymbol else repr(args[0])
        return (6 if "/" in text else 7 if text[0] == "-" else _ATOM), text
    if name in ("text", "none", "true", "false"):
        return _ATOM, repr(python_value(expr))
    if name == "logical_and" and _is_chain(*args):
        sign, end = INFIX[split(args[1])[0]][1], expression_text(args[1].args[1], 5)
        return 4, f"{expression_text(args[0])} {sign} {end}"
    if name in INFIX:
        strength, sign = INFIX[name]
        if name in ("eq", "ne") and split(args[1])[0] == "none":
            sign = "is" if name == "eq" else "is not"
        left = expression_text(args[0], strength + (strength == 4))
        return strength, f"{left} {sign} {expression_text(args[1], strength + 1)}"
    if name == "pow":
        return 8, f"{expression_text(args[0], _ATOM)}**{expression_text(args[1], 7)}"
    if name == "neg":
        return 7, f"-{expression_text(args[0], 7)}"
    if name == "logical_not":
        return 3, f"not {expression_text(args[0], 3)}"
    if name == "where":
        test, chosen = expression_text(args[0], 1), expression_text(args[1], 1)
        return 0, f"{chosen} if {test} else {expression_text(args[2])}"
    if name == "item":
        return _ATOM, f"{expression_text(args[0], _ATOM)}[{expression_text(args[1])}]"
    if name == "transpose":
        return _ATOM, f"{expression_text(args[0], _ATOM)}.T"
    parts = [expression_text(arg) for arg in args]
    if name in REDUCTIONS:
        options = zip(("dim", "over"), parts[1:], strict=True)
        parts[1:] = [f"{key}={value}" for key, value in options if value != "None"]
    if name in ("rand", "randn"):
        parts[1:] = [f"key={parts[1]}"] if parts[1] != "None" else []
    if len(parts) > _BY_POSITION.get(name, (len(parts),))[0]:
        parts[-1] = f"{_BY_POSITION[name][1]}={parts[-1]}"
    if name == "tuple":
        return _ATOM, f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    return _ATOM, f"{name}({', '.join(parts)})"


def equation_text(equation: Equation) -> str:
    value = equation.value
    if equation.target == SKIP:
        return SKIP
    if equation.whole is not None:
        value = call("item", equation.whole, *split(value)[1][1:])
    return f"{display_name(equation.target)} = {expression_text(value)}"


def statement_text(statement: Statement) -> str:
    """A statement's own line."""
    if isinstance(statement, Equation):
        return equation_text(statement)
    if isinstance(statement, Repeat):
        index, count = display_name(statement.index), expression_text(statement.count)
        return f"for {index} in range({count})"
    word = "if" if isinstance(statement, Choice) else "assert"
    return f"{word} {expression_text(statement.test)}"


def is_unpacked(value: Expr) -> bool:
    """Whether `value` is one of the parts in `a, b = whole`."""
    name, args = split(value)
    return name == "item" and len(args) == 3 and args[2] > 1


def block_lines(block: Block) -> list[str]:
    """The equations of `block`, without its asserts."""
    lines, unpacked = [], []
    for statement in block:
        match statement:
            case Equation(whole=whole) if whole is not None:
                pass
            case Equation(target=target, value=value) if is_unpacked(value):
                whole, index, count = split(value)[1]
                unpacked.append(display_name(target))
                if index == count - 1:
                    lines.append(f"{', '.join(unpacked)} = {expression_text(whole)}")
                    unpacked = []
            case Equation():
                lines.append(equation_text(statement))
            case Choice():
                lines += _choice_lines(statement)
            case Repeat(body=body):
                lines.append(f"{statement_text(statement)}:")
                lines += _indented(block_lines(body))
    return lines


def _choice_lines(choice: Choice) -> list[str]:
    then, otherwise = block_lines(choice.then), block_lines(choice.otherwise)
    if not then and not otherwise:
        return []
    lines = [f"if {expression_text(choice.test)}:", *_indented(then)]
    if (
        otherwise
        and len(choice.otherwise) == 1
        and isinstance(choice.otherwise[0], Choice)
    ):
        return [*lines, f"el{otherwise[0]}", *otherwise[1:]]
    return [*lines, "else:", *_indented(otherwise)] if otherwise else lines


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]
