"""From a function's arguments to states and hyperparameters."""

import ast
import inspect
import numbers
from typing import Any

import sympy
from sympy import Expr

from optgen.errors import SpecError, suggestion
from optgen.language.declarations import Shared, State
from optgen.language.expressions import literal
from optgen.language.program import REQUIRED, Hyperparameter, Stored
from optgen.language.read_statements import StatementReader
from optgen.language.scope import Budget, Scope
from optgen.language.source import Source
from optgen.runtime.core.keywords import KEYWORDS

RESERVED = ("params", "param_names", *KEYWORDS)


def plain_constant(value: Any) -> Any:
    """`value` as built-in types that `repr` writes and Python reads back."""
    if value is None or value is REQUIRED or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, tuple | list):
        return tuple(map(plain_constant, value))
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, numbers.Real) or getattr(value, "is_extended_real", False):
        return float(literal(value))
    raise SpecError(
        f"a default must be a number, bool, string, None or a tuple, not {value!r}"
    )


class Signature:
    """The arguments of a spec, a patch or a method, sorted by their role."""

    def __init__(self, source: Source) -> None:
        self.source = source
        tree = source.tree
        if isinstance(tree, ast.Lambda):
            raise source.error(tree, "write this with `def`, not as a lambda")
        self.tree = tree
        if extra := tree.args.vararg or tree.args.kwarg:
            raise source.error(
                extra, "name every argument; a bare `*` precedes the hyperparameters"
            )
        self.plain: list[ast.arg] = []
        self.stored: list[tuple[ast.arg, ast.expr, State | Shared]] = []
        parameters = inspect.signature(source.function).parameters
        self._defaults = {name: p.default for name, p in parameters.items()}
        positional = tree.args.posonlyargs + tree.args.args
        written = dict(
            zip(reversed(positional), reversed(tree.args.defaults), strict=False)
        )
        for arg in positional:
            default = self._defaults[arg.arg]
            if default is REQUIRED:
                self.plain.append(arg)
            elif isinstance(default, State | Shared):
                self.stored.append((arg, written[arg], default))
            else:
                raise source.error(
                    arg,
                    f'`{arg.arg}` is neither a `State("key")` nor a hyperparameter; '
                    "hyperparameters come after a `*`",
                )

    def hyperparameters(self) -> dict[str, Hyperparameter]:
        found = {}
        for arg in self.tree.args.kwonlyargs:
            default, position = self._defaults[arg.arg], self.source.position(arg)
            if arg.arg in RESERVED:
                message = f"`{arg.arg}` is taken: every optimizer has it already; choose another name"
                raise self.source.error(arg, message)
            if isinstance(default, State | Shared):
                raise self.source.error(
                    arg, f"the state `{arg.arg}` must come before the `*`"
                )
            try:
                found[arg.arg] = Hyperparameter(
                    arg.arg, plain_constant(default), position
                )
            except SpecError as error:
                raise error.at(position) from None
        return found

    def states(self, visible: list[str], budget: Budget) -> list[Stored]:
        """The states, whose lambdas may ask for the `visible` names."""
        found = []
        for arg, written, declared in self.stored:
            init, shape, sizes = declared.init, getattr(declared, "shape", None), None
            if callable(init):
                init = self._read(init, written, visible, budget)
            if callable(shape):
                sizes = self._read(shape, written, visible, budget)
            position = self.source.position(arg)
            found.append(Stored(arg.arg, declared, literal(init), sizes, position))
        return found

    def _read(
        self, function: Any, written: ast.expr, visible: list[str], budget: Budget
    ) -> Expr:
        code = getattr(function, "__code__", None)
        spans = [s for s in code.co_positions() if s[2] != s[3]] if code else []
        for node in ast.walk(written):
            # A line may hold two lambdas; the bytecode knows its columns.
            if isinstance(node, ast.Lambda) and all(
                _within(node, s) for s in spans[-1:]
            ):
                break
        else:
            raise self.source.error(
                written, "write `init` and `shape` as lambdas, right here"
            )
        scope = Scope(self.source, node)
        for arg in node.args.args:
            if arg.arg not in visible:
                raise self.source.error(
                    arg,
                    f"this lambda may take {', '.join(visible)}, but not `{arg.arg}`"
                    + suggestion(arg.arg, visible),
                )
            scope.bound[arg.arg] = sympy.Symbol(arg.arg)
        reader = StatementReader(scope, budget)
        value = reader.value(node.body)
        if reader.block:
            raise self.source.error(node, "a state's lambda cannot call a helper")
        return value


def _within(node: ast.Lambda, span: tuple[Any, ...]) -> bool:
    line, _, column, _ = span
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= (line, column) <= end
