"""Building and taking apart SymPy expressions that SymPy must not simplify.

Arithmetic is unevaluated `Add`, `Mul` and `Pow`. All else is an undefined function,
about which SymPy assumes nothing.
"""

import functools
import numbers
from typing import Any

import sympy
from sympy import Add, Expr, Mul, Pow, S
from sympy.core.function import AppliedUndef
from sympy.core.symbol import Str

from optgen.errors import SpecError

SYMPY_FUNCTIONS = (
    "Abs", "Max", "Min", "Mod", "atan", "atan2", "ceiling", "cos", "erf", "exp", "floor",
    "log", "sign", "sin", "sqrt", "tanh",
)  # fmt: skip
"""They keep these names in an expression. What each means is for its reader to say, so
the compiler and the reference interpreter cannot share a mistake about it."""
_NAMES = {getattr(sympy, name): name for name in SYMPY_FUNCTIONS} | {
    sympy.Mod: "remainder",
    sympy.Lt: "lt", sympy.Le: "le", sympy.Gt: "gt", sympy.Ge: "ge",
    sympy.Eq: "eq", sympy.Ne: "ne",
    sympy.And: "logical_and", sympy.Or: "logical_or", sympy.Not: "logical_not",
}  # fmt: skip
_FOLDED = ("Max", "Min", "logical_and", "logical_or")
"""These take any number of arguments, two at a time."""
_BINARY = (*_FOLDED, "atan2", "remainder", "lt", "le", "gt", "ge", "eq", "ne")


def call(name: str, *args: Any) -> Expr:
    """The operation `name` on `args`."""
    if name == "add":
        return Add(*args, evaluate=False)
    if name == "sub":
        return Add(args[0], call("neg", args[1]), evaluate=False)
    if name == "mul":
        return Mul(*args, evaluate=False)
    if name == "div":
        return Mul(args[0], call("pow", args[1], S.NegativeOne), evaluate=False)
    if name == "neg":
        return Mul(S.NegativeOne, args[0], evaluate=False)
    if name == "pow":
        return Pow(*args, evaluate=False)
    return sympy.Function(name)(*args, evaluate=False)


def split(expr: Expr) -> tuple[str, tuple[Any, ...]]:
    """The inverse of `call`. Leaves are "symbol", "number" and "text"."""
    if isinstance(expr, sympy.Symbol):
        return "symbol", (expr.name,)
    if isinstance(expr, AppliedUndef):
        name = expr.func.__name__
        return name, (expr.args[0].name,) if name == "text" else expr.args
    if not expr.args:
        return "number", (float(expr),)
    left, right = expr.args
    if isinstance(expr, Pow):
        return "pow", (left, right)
    if isinstance(expr, Add):
        if isinstance(right, Mul) and right.args[0] is S.NegativeOne:
            return "sub", (left, right.args[1])
        return "add", (left, right)
    if left is S.NegativeOne:
        return "neg", (right,)
    if isinstance(right, Pow) and right.args[1] is S.NegativeOne:
        return "div", (left, right.args[0])
    return "mul", (left, right)


def literal(value: Any) -> Expr:
    """A Python constant as an expression; an expression as it is."""
    if isinstance(value, sympy.Basic):
        return value
    if value is None:
        return call("none")
    if isinstance(value, bool):
        return call("true" if value else "false")
    if isinstance(value, str):
        return call("text", Str(value))
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return sympy.Integer(int(value))
    if isinstance(value, numbers.Real):
        try:
            return sympy.Float(float(value))
        except OverflowError:
            raise SpecError("this number is too large for float64") from None
    if isinstance(value, tuple | list):
        return call("tuple", *map(literal, value))
    raise SpecError(
        f"a {type(value).__name__} cannot stand in an equation; use a real number"
    )


def python_value(expr: Expr) -> Any:
    """The constant that `literal` was given. Anything else is a mistake."""
    name, args = split(expr)
    if name == "tuple":
        return tuple(map(python_value, args))
    if name == "number" and expr.is_Integer:
        return int(expr)
    if name in ("number", "text"):
        return args[0]
    if name in ("none", "true", "false"):
        return {"none": None, "true": True, "false": False}[name]
    raise SpecError("this argument must be a constant")


def apply_function(function: Any, args: list[Expr]) -> Expr:
    """A call of one of SymPy's functions, unevaluated."""
    if function is sympy.Heaviside and len(args) in (1, 2):
        at_zero = args[1] if len(args) == 2 else S.Half
        below = call("where", call("lt", args[0], S.Zero), S.Zero, at_zero)
        return call("where", call("gt", args[0], S.Zero), S.One, below)
    if function is sympy.cbrt and len(args) == 1:
        return call("pow", args[0], sympy.Rational(1, 3))
    if function is sympy.Rational and len(args) == 2:
        return call("div", *args)
    if function is sympy.Pow and len(args) == 2:
        return call("pow", *args)
    if function is sympy.log and len(args) == 2:
        return call("div", call("log", args[0]), call("log", args[1]))
    if function is sympy.Piecewise:
        return _piecewise([split(piece)[1] for piece in args])
    name = _NAMES.get(function)
    title = getattr(function, "__name__", function)
    if function in (sympy.diag, sympy.trace, sympy.eye, sympy.transpose):
        raise SpecError(
            f"this `{title}` is SymPy's; write `from optgen import {title}`"
        )
    if function is sympy.solve:
        raise SpecError(
            "for a linear system, write `from optgen import solve`; else use `solve` at the "
            "top of the file, make a `sympy.Lambda` of its result, and call that here"
        )
    if function in (sympy.diff, sympy.integrate, sympy.simplify):
        raise SpecError(
            f"use `{title}` at the top of the file, make a `sympy.Lambda` of its result, and call that here"
        )
    if function in (sympy.re, sympy.im, sympy.Derivative):
        raise SpecError(
            f"SymPy left `{title}` in this expression; derive it from `symbols(..., real=True)`"
        )
    if name is None:
        known = ", ".join(SYMPY_FUNCTIONS)
        raise SpecError(f"`{title}` is not in the spec language; SymPy gives {known}")
    if name in _FOLDED and len(args) > 1:
        return functools.reduce(functools.partial(call, name), args)
    arity = 2 if name in _BINARY else 1
    if len(args) != arity:
        raise SpecError(f"`{title}` takes {arity} argument(s), not {len(args)}")
    return call(name, *args)


def _piecewise(pieces: list[tuple[Any, ...]]) -> Expr:
    result = S.NaN
    for piece in reversed(pieces):
        if len(piece) != 2:
            raise SpecError("`Piecewise` takes pairs of a value and a condition")
        value, test = piece
        result = value if test == call("true") else call("where", test, value, result)
    return result


def from_sympy(expr: Any, bound: dict[Any, Expr]) -> Expr:
    """An expression that SymPy derived, with its symbols replaced from `bound`."""
    if isinstance(expr, Str):
        return expr
    if isinstance(expr, sympy.Symbol):
        if expr not in bound:
            raise SpecError(
                f"the SymPy symbol `{expr}` has no value here; make it an argument "
                "of a `sympy.Lambda` and call that"
            )
        return bound[expr]
    if expr is S.true or expr is S.false:
        return literal(bool(expr))
    if not expr.args and not isinstance(expr, AppliedUndef):
        if not (expr.is_extended_real or expr is S.NaN):
            raise SpecError(f"`{expr}` is not a real number")
        return expr
    if isinstance(expr, Mul):
        return _quotient(expr, bound)
    args = [from_sympy(arg, bound) for arg in expr.args]
    if isinstance(expr, Add):
        return functools.reduce(functools.partial(call, "add"), args)
    if isinstance(expr, sympy.Tuple):
        return call("tuple", *args)
    if isinstance(expr, AppliedUndef):
        return call(expr.func.__name__, *args)
    return apply_function(expr.func, args)


def _quotient(product: Mul, bound: dict[Any, Expr]) -> Expr:
    above, below = [], []
    for factor in product.args:
        if isinstance(factor, Pow) and factor.exp.is_Number and factor.exp < 0:
            below.append(from_sympy(factor.base**-factor.exp, bound))
        else:
            above.append(from_sympy(factor, bound))
    top = functools.reduce(functools.partial(call, "mul"), above or [S.One])
    return functools.reduce(functools.partial(call, "div"), below, top)
