"""From Python expressions to SymPy ones."""

import ast
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeAlias

import sympy
from sympy import Expr

from optgen import limits
from optgen.errors import SpecError, SpecWarning, suggestion
from optgen.language import vocabulary
from optgen.language.expressions import (
    apply_function,
    call,
    from_sympy,
    literal,
    split,
)
from optgen.language.program import Choice, Equation, Statement
from optgen.language.remedies import SLICES, instead_of
from optgen.language.scope import Budget, Outer, Scope

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow",
    ast.Mod: "remainder", ast.FloorDiv: "floor_divide", ast.MatMult: "matmul",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq",
    ast.NotEq: "ne", ast.And: "logical_and", ast.Or: "logical_or",
}  # fmt: skip
_BUILTINS = {"abs": sympy.Abs, "max": sympy.Max, "min": sympy.Min, "pow": sympy.Pow}
_ATTRIBUTES = {"T": "transpose", "mT": "transpose", "shape": "shape", "ndim": "ndim"}
_NOT_A_POWER = "`^` is not a power in Python; write `**`"
_PYTHONS_SUM = (
    "this is Python's `sum`, which adds along the first dimension, but a spec's adds all "
    "elements; say so with `from optgen import sum`"
)
_NOT_AN_ORDER = (
    "this {0} is a dimension, not the order of the norm as it is in torch; write `norm(x)` "
    "for the Euclidean norm, or `norm(x, dim={0})` if you mean the dimension"
)

Argument: TypeAlias = Expr | Outer


def _identity(left: Expr, right: Expr) -> Expr:
    """`left is right`. Unlike `==`, it tells 0 from False and 1 from True."""
    for value, constant in ((left, right), (right, left)):
        if split(constant)[0] in ("true", "false"):
            return call("is", value, constant)
    return call("eq", left, right)


def _negated(test: Expr) -> Expr:
    name, args = split(test)
    return call("ne", *args) if name == "eq" else call("logical_not", test)


class ExpressionReader(ABC):
    """Reads expressions. Helper calls leave their equations in `self.block`."""

    def __init__(self, scope: Scope, budget: Budget) -> None:
        self.scope = scope
        self.budget = budget
        self.block: list[Statement] = []
        self._depth = 0

    @abstractmethod
    def inline(
        self, function: FunctionType, args: list[Argument], named: dict[str, Argument]
    ) -> Expr:
        """The value of a helper's call."""

    @contextmanager
    def located(self, node: ast.AST) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            raise error.at(self.scope.source.position(node)) from None

    @contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects statements in a block of their own."""
        self.budget.depth += 1
        if self.budget.depth > limits.BLOCK_DEPTH:
            raise SpecError(
                f"branches, loops and helpers nest deeper than {limits.BLOCK_DEPTH}"
            )
        outer, self.block = self.block, []
        yield self.block
        self.block = outer
        self.budget.depth -= 1

    def warn(self, node: ast.AST, message: str) -> None:
        position = self.scope.source.position(node)
        self.budget.warnings.append(SpecWarning(message, position))

    def add(self, equation: Equation) -> None:
        self.budget.spend(statements=1)
        self.block.append(equation)

    def hold(self, value: Expr, node: ast.AST, name: str = "") -> Expr:
        """A symbol that keeps the present value of `value`."""
        name = name or self.budget.prefix("_") + "value"
        self.add(Equation(name, value, self.scope.source.position(node), implied=True))
        return sympy.Symbol(name)

    def value(self, node: ast.expr) -> Expr:
        with self.located(node):
            return self.as_value(self.meaning(node))

    @staticmethod
    def as_value(meaning: Argument) -> Expr:
        if not isinstance(meaning, Outer):
            return meaning
        if callable(meaning.value) and not isinstance(meaning.value, sympy.Symbol):
            name = getattr(meaning.value, "__name__", "this")
            raise SpecError(
                f"`{name}` is a function here, not a value: call it, or give the spec "
                "an argument of that name"
            )
        return from_sympy(literal(meaning.value), {})

    def meaning(self, node: ast.expr) -> Argument:
        with self.located(node):
            self.budget.spend(terms=1)
            self._depth += 1
            if self._depth > limits.EXPRESSION_DEPTH:
                raise SpecError(
                    f"this expression nests deeper than {limits.EXPRESSION_DEPTH}; "
                    "split it into several equations"
                )
            meaning = self._dispatch(node)
            self._depth -= 1
            return meaning

    def _dispatch(self, node: ast.expr) -> Argument:
        match node:
            case ast.Name(id=name):
                meaning = self.scope.look_up(name)
                if isinstance(meaning, Outer):
                    self.budget.outside.on_name(self.scope.source, name)
                return meaning
            case ast.Constant(value=constant):
                return literal(constant)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return call("tuple", *map(self.value, items))
            case ast.BinOp(left=left, op=ast.BitXor()):
                raise SpecError(
                    _NOT_A_POWER, self.scope.source.position_after(left, "^")
                )
            case ast.BinOp(left=left, op=op, right=right):
                return call(self.operator(op), self.value(left), self.value(right))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.value(operand)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                inner = self.value(operand)
                return -inner if inner.is_Number else call("neg", inner)
            case ast.UnaryOp(op=op, operand=operand):
                if not isinstance(op, ast.Not):
                    raise SpecError("write `not` in place of `~`")
                return call("logical_not", self.value(operand))
            case ast.BoolOp(op=op, values=values):
                join = functools.partial(call, self.operator(op))
                tests = list(map(self.value, values))
                if any(
                    isinstance(v, ast.Constant) and not isinstance(v.value, bool)
                    for v in values
                ):
                    raise SpecError(
                        "`and` and `or` give only true or false; to choose a value, write `a if test else b`"
                    )
                return functools.reduce(join, tests)
            case ast.Compare():
                return self._comparison(node)
            case ast.IfExp():
                return self._conditional(node)
            case ast.Subscript():
                return self.item(node)
            case ast.Slice():
                raise SpecError(SLICES)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Call():
                return self._call(node)
        raise SpecError(f"`{ast.unparse(node)[:40]}` is not in the spec language")

    def item(self, node: ast.Subscript) -> Expr:
        whole, index = self.value(node.value), self.value(node.slice)
        kind, parts = split(whole)
        if kind != "parts":
            return call("item", whole, index)
        if not (index.is_Integer and 0 <= index < len(parts)):
            raise SpecError(
                "index this state with the variable of `for dim in dims(p):`, or with a "
                f"constant from 0 to {len(parts) - 1}"
            )
        return parts[int(index)]

    @staticmethod
    def operator(op: ast.AST) -> str:
        if isinstance(op, ast.BitXor):
            raise SpecError(_NOT_A_POWER)
        if type(op) not in OPERATORS:
            raise SpecError("bit operators are not in the language; write `and`, `or`")
        return OPERATORS[type(op)]

    def _comparison(self, node: ast.Compare) -> Expr:
        values = [self.value(side) for side in [node.left, *node.comparators]]
        tests = []
        for op, left, right in zip(node.ops, values, values[1:], strict=False):
            if isinstance(op, ast.In | ast.NotIn):
                kind, options = split(right)
                if kind != "tuple" or not options:
                    raise SpecError("`in` needs a tuple of values on its right")
                matches = [call("eq", left, option) for option in options]
                test = functools.reduce(functools.partial(call, "logical_or"), matches)
                tests.append(
                    test if isinstance(op, ast.In) else call("logical_not", test)
                )
            elif isinstance(op, ast.Is | ast.IsNot):
                test = _identity(left, right)
                tests.append(test if isinstance(op, ast.Is) else _negated(test))
            else:
                tests.append(call(self.operator(op), left, right))
        return functools.reduce(functools.partial(call, "logical_and"), tests)

    def _conditional(self, node: ast.IfExp) -> Expr:
        test = self.value(node.test)
        with self.nested() as then:
            chosen = self.value(node.body)
        with self.nested() as otherwise:
            other = self.value(node.orelse)
        if not then and not otherwise:
            return call("where", test, chosen, other)
        # A helper's equations must run only in the arm that calls it.
        name = self.budget.prefix("_") + "value"
        position = self.scope.source.position(node)
        then.append(Equation(name, chosen, position, implied=True))
        otherwise.append(Equation(name, other, position, implied=True))
        self.block.append(Choice(test, tuple(then), tuple(otherwise), position, True))
        return sympy.Symbol(name)

    def _attribute(self, node: ast.Attribute) -> Argument:
        owner = self.meaning(node.value)
        if not isinstance(owner, Outer):
            if node.attr in _ATTRIBUTES:
                return call(_ATTRIBUTES[node.attr], owner)
            raise SpecError(
                f"a spec's values have no `.{node.attr}`; {instead_of(node.attr)}"
            )
        if not hasattr(owner.value, node.attr):
            near = suggestion(node.attr, dir(owner.value))
            raise SpecError(f"`{ast.unparse(node.value)}` has no `{node.attr}`{near}")
        self.budget.outside.on_attribute(owner.value, node.attr)
        return Outer(getattr(owner.value, node.attr))

    def _call(self, node: ast.Call) -> Expr:
        callee = self.meaning(node.func)
        title = ast.unparse(node.func)
        if not isinstance(callee, Outer) or not callable(callee.value):
            raise SpecError(f"`{title}` is a value, not a function; is a `*` missing?")
        function = callee.value
        if any(keyword.arg is None for keyword in node.keywords):
            raise SpecError("`**` arguments are not in the spec language")
        package = (getattr(function, "__module__", None) or "").split(".")[0]
        name = getattr(function, "__name__", title)
        if package == "torch":
            name = (
                name.removeprefix("linalg_")
                .removeprefix("fft_")
                .removeprefix("special_")
            )
            raise SpecError(f"`{title}` cannot be called in a spec; {instead_of(name)}")
        if package == "builtins" and name == "sum":
            function = vocabulary.sum
            self.warn(node, _PYTHONS_SUM)
        is_word = name in vocabulary.WORDS and function is getattr(vocabulary, name)
        foreign = package in ("sympy", "numpy", "builtins")
        if isinstance(function, FunctionType) and not is_word and not foreign:
            named = {str(k.arg): self.meaning(k.value) for k in node.keywords}
            return self.inline(function, list(map(self.meaning, node.args)), named)
        args = list(map(self.value, node.args))
        if is_word:
            options = {str(k.arg): self.value(k.value) for k in node.keywords}
            bind(function, args, options)
            if name == "norm" and len(args) > 1 and args[1].is_Number:
                self.warn(node.args[1], _NOT_AN_ORDER.format(args[1]))
            value = function(*args, **options)
            if name in ("rand", "randn"):  # Each call has numbers of its own.
                self.budget.draws += 1
                return call(name, *value.args, literal(self.budget.draws))
            return value
        if package == "sympy" and not node.keywords:
            return self._sympy_call(function, title, args, node)
        if package == "builtins" and not node.keywords:
            if name in _BUILTINS:
                return apply_function(_BUILTINS[name], args)
            if name == "len" and len(args) == 1:
                return call("len", args[0])
            if name == "float" and len(args) == 1 and split(args[0])[0] != "text":
                return args[0]
            if name == "float" and ast.unparse(node) in (
                "float('inf')",
                "float('-inf')",
            ):
                return literal(float(split(args[0])[1][0]))
        if node.keywords and package == "sympy":
            raise SpecError(f"`{title}` takes no keywords in a spec")
        raise SpecError(f"`{title}` cannot be called in a spec; {instead_of(name)}")

    def _sympy_call(
        self, function: Any, title: str, args: list[Expr], node: ast.Call
    ) -> Expr:
        if not isinstance(function, sympy.Lambda):
            return apply_function(function, args)
        if len(args) != len(function.variables):
            count = len(function.variables)
            raise SpecError(f"`{title}` takes {count} argument(s), not {len(args)}")
        prefix = self.budget.prefix(title)
        # Held, so that nested calls do not multiply the size of their arguments.
        bound = {
            variable: self.hold(arg, node, f"{prefix}x{index}") if arg.args else arg
            for index, (variable, arg) in enumerate(
                zip(function.variables, args, strict=True)
            )
        }
        for _ in sympy.preorder_traversal(function.expr):
            self.budget.spend(terms=1)
        return from_sympy(function.expr, bound)


def bind(function: Any, args: list[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name; those left to their defaults are missing."""
    try:
        return dict(inspect.signature(function).bind(*args, **named).arguments)
    except TypeError as error:
        raise SpecError(f"in this call of `{function.__name__}`: {error}") from None
