"""Reads a function as the compiler's reader does, but inlines and unrolls nothing."""

import ast
import inspect
from types import FunctionType

import sympy
from sympy import Expr

from optgen.errors import SpecError
from optgen.explaining.outline import CALL, Function
from optgen.explaining.trees import nodes_in, op_of
from optgen.language import vocabulary
from optgen.language.expressions import call, split
from optgen.language.program import SKIP, assigned
from optgen.language.read_expressions import Argument, bind
from optgen.language.read_statements import StatementReader
from optgen.language.scope import Budget, Outer, Scope
from optgen.language.source import Source

Helpers = dict[FunctionType, tuple[str, Function] | None]
"""For each helper so far, its operation and its equations; None if it must be inlined."""
_ABOUT_A_NAME = ("first", "old", "given")


class OutlineReader(StatementReader):
    """It reads only what the compiler's reader has accepted, so it checks nothing."""

    def __init__(
        self, scope: Scope, budget: Budget, helpers: Helpers, keeps_loops: bool
    ) -> None:
        super().__init__(scope, budget)
        self._helpers, self._keeps_loops = helpers, keeps_loops

    def inline(
        self, function: FunctionType, args: list[Argument], named: dict[str, Argument]
    ) -> Expr:
        if not self._checking and function not in self._helpers:
            self._helpers[function] = self._by_itself(function)
        found = None if self._checking else self._helpers[function]
        given = bind(function, args, named)
        try:
            values = [
                self.as_value(given.get(name, Outer(declared.default)))
                for name, declared in inspect.signature(function).parameters.items()
            ]
        except SpecError:  # An argument is a function or a module.
            found, values = None, []
        if found is None or "parts" in map(op_of, values):
            return super().inline(function, args, named)
        return call(found[0], *values)

    def _by_itself(self, function: FunctionType) -> tuple[str, Function] | None:
        source, depth = Source.of(function), self.budget.depth
        if isinstance(source.tree, ast.Lambda):
            return None
        self._helpers[function] = None
        scope = Scope(source, source.tree, f"<helper {len(self._helpers)}>.")
        parameters = tuple(map(scope.define, inspect.signature(function).parameters))
        reader = _FunctionReader(scope, self.budget, self._helpers, self._keeps_loops)
        try:
            body = reader._until_return(source.tree.body)
        except SpecError:  # It needs an argument to be a constant.
            self.budget.depth = depth
            return None
        if SKIP in assigned(body) or any(
            op_of(x) in _ABOUT_A_NAME for x in nodes_in(body)
        ):
            return None
        result = scope.prefix + "return"
        return CALL + scope.prefix, Function(
            function.__name__, parameters, body, result
        )

    def _over_range(self, node: ast.For, bounds: list[Expr]) -> None:
        if self._keeps_loops and len(bounds) == 1:
            return self._counted(node, bounds[0])
        return super()._over_range(node, bounds)

    def _over_dimensions(self, node: ast.For, tensor: Expr) -> None:
        if self._keeps_loops:
            return self._counted(node, call("dimensions", tensor))
        return super()._over_dimensions(node, tensor)

    def item(self, node: ast.Subscript) -> Expr:
        if self._is_part(node) and (index := self.value(node.slice)).is_Symbol:
            state = split(self.value(node.value))[1][0].name.partition("[")[0]
            return sympy.Symbol(f"{state}[{index.name}]")
        return super().item(node)

    def _call(self, node: ast.Call) -> Expr:
        function = getattr(self.meaning(node.func), "value", None)
        if function is not vocabulary.fold and function is not vocabulary.unfold:
            return super()._call(node)
        # The language wants a constant for their `dim`, and here it is a loop's index.
        args = list(map(self.value, node.args))
        named = {str(each.arg): self.value(each.value) for each in node.keywords}
        return call(function.__name__, *bind(function, args, named).values())


class _FunctionReader(OutlineReader):
    def _return(self, value: Expr, node: ast.expr) -> None:
        self.hold(value, node, self.scope.prefix + "return")
