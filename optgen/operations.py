"""The elementwise operations: a row for each, a column for each back end."""

from dataclasses import dataclass
from typing import Any

import sympy


@dataclass(frozen=True)
class Operation:
    """One operation. `{0}`, `{1}` and `{2}` stand for its operands.

    `name` is torch's function and in-place method for it. `scalar` works on floats
    and tensors alike, and never raises. `foreach` says that torch has a `_foreach_`
    form; `sympy` is the function that a spec writes.
    """

    name: str
    scalar: str
    tensor: str
    c: str
    triton: str
    foreach: bool = False
    sympy: Any = None
    arity: int = 1


def _infix(name: str, sign: str, foreach: bool = False) -> Operation:
    text = f"{{0}} {sign} {{1}}"
    return Operation(name, text, text, text, text, foreach, arity=2)


def _function(
    name: str, written: Any, triton: str, scalar: str = "", c: str = ""
) -> Operation:
    scalar = scalar or f'evaluate("{name}", {{0}})'
    c = c or f"{name}({{0}})"
    return Operation(name, scalar, f"torch.{name}({{0}})", c, triton, True, written)


def _binary(
    name: str, scalar: str, tensor: str, kernel: str, foreach: bool, written: Any = None
) -> Operation:
    spelt = [f"{function}({{0}}, {{1}})" for function in (scalar, tensor, kernel)]
    return Operation(name, spelt[0], spelt[1], spelt[2], spelt[2], foreach, written, 2)


# fmt: off
_ROWS = (
    _infix("add", "+", foreach=True),
    _infix("sub", "-", foreach=True),
    _infix("mul", "*", foreach=True),
    Operation("div", "divide({0}, {1})", "{0} / {1}", "{0} / {1}", "divide({0}, {1})", True, arity=2),
    Operation("neg", "-{0}", "-{0}", "-{0}", "-{0}", True),
    Operation("square", "square({0})", "torch.square({0})", "square({0})", "square({0})"),
    _binary("pow", "power", "power", "power", True),
    _binary("maximum", "maximum", "maximum", "maximum", True, sympy.Max),
    _binary("minimum", "minimum", "minimum", "minimum", True, sympy.Min),
    _binary("atan2", "atan2", "atan2", "atan2", False, sympy.atan2),
    _binary("remainder", "remainder", "remainder", "modulo", False),
    _binary("floor_divide", "floor_divide", "floor_divide", "floor_divide", False),
    _function("sqrt", sympy.sqrt, "sqrt({0})", scalar="sqrt({0})"),
    _function("abs", sympy.Abs, "tl.abs({0})", scalar="abs({0})", c="fabs({0})"),
    _function("sign", sympy.sign, "sign({0})"),
    _function("exp", sympy.exp, "exp({0})"),
    _function("log", sympy.log, "log({0})"),
    _function("tanh", sympy.tanh, "tanh({0})"),
    _function("sin", sympy.sin, "sin({0})"),
    _function("cos", sympy.cos, "cos({0})"),
    _function("atan", sympy.atan, "atan({0})"),
    _function("erf", sympy.erf, "tl.erf({0})"),
    _function("floor", sympy.floor, "tl.floor({0})"),
    _function("ceil", sympy.ceiling, "tl.ceil({0})"),
    _infix("lt", "<"),
    _infix("le", "<="),
    _infix("gt", ">"),
    _infix("ge", ">="),
    _infix("eq", "=="),
    _infix("ne", "!="),
    Operation("logical_and", "both({0}, {1})", "{0} & {1}", "{0} & {1}", "{0} & {1}", arity=2),
    Operation("logical_or", "either({0}, {1})", "{0} | {1}", "{0} | {1}", "{0} | {1}", arity=2),
    Operation("logical_not", "negate({0})", "~{0}", "!{0}", "{0} == 0"),
    Operation("where", "where({0}, {1}, {2})", "where({0}, {1}, {2})", "where({0}, {1}, {2})", "tl.where({0}, {1}, {2})", arity=3),
)
# fmt: on

OPERATIONS = {row.name: row for row in _ROWS}
BY_WRITTEN_NAME = {row.sympy.__name__ if row.sympy else row.name: row for row in _ROWS}
"""The rows, by the names that a spec's expressions have for them."""
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("logical_and", "logical_or", "logical_not")
COMMUTATIVE = ("add", "mul", "maximum", "minimum")

MATRIX_OPERATIONS = (
    "matmul", "transpose", "reshape", "cast", "eye", "leading", "argsort", "take",
    "eigh", "qr", "svd",
)  # fmt: skip
"""These stay with torch in every back end; the runtime has a function for each."""
DECOMPOSITIONS = {"eigh": 2, "qr": 2, "svd": 3}
"""The number of results of each."""
