"""From a function's arguments to states and hyperparameters."""

import ast
import inspect
import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sympy
from sympy import Expr

from optgen.errors import SpecError
from optgen.language.declarations import Input, Shared, State
from optgen.language.expressions import literal
from optgen.language.program import REQUIRED, Hyperparameter, Passed, Stored
from optgen.language.read_lambdas import read_function
from optgen.language.scope import Budget, parts_of
from optgen.language.source import Source
from optgen.runtime.core.keywords import KEYWORDS

# Specs that are older than `replica_group` may have a hyperparameter of that name.
RESERVED = ("params", "param_names", *(x for x in KEYWORDS if x != "replica_group"))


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
        self.inputs: list[Passed] = []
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
            elif isinstance(default, Input):
                self.inputs.append(Passed(arg.arg, default, source.position(arg)))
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
            if isinstance(default, State | Shared | Input):
                what = "input" if isinstance(default, Input) else "state"
                raise self.source.error(
                    arg, f"the {what} `{arg.arg}` must come before the `*`"
                )
            try:
                found[arg.arg] = Hyperparameter(
                    arg.arg, plain_constant(default), position
                )
            except SpecError as error:
                raise error.at(position) from None
        return found

    def names(self) -> dict[str, Expr]:
        """What each argument stands for in the body."""
        names = {name: sympy.Symbol(name) for name in self._defaults}
        for arg, _, declared in self.stored:
            if isinstance(declared, State) and declared.per_dim:
                names[arg.arg] = parts_of(arg.arg)
        return names

    def states(self, visible: list[str], budget: Budget) -> Iterator[Stored]:
        """The states, whose lambdas may ask for the `visible` names."""
        names = {name: sympy.Symbol(name) for name in visible}
        for arg, written, declared in self.stored:
            position = self.source.position(arg)
            for name, part, own in _parts(arg.arg, declared):
                init, sizes = (
                    (
                        read_function(x, self.source, written, names | own, budget)
                        if callable(x)
                        else None
                    )
                    for x in (part.init, getattr(part, "shape", None))
                )
                init = literal(part.init) if init is None else init
                yield Stored(name, part, init, sizes, position)


def _parts(
    name: str, declared: State | Shared
) -> Iterator[tuple[str, State | Shared, dict[str, Expr]]]:
    """A state, or each of its parts: its name, declaration and lambdas' further names."""
    if not (isinstance(declared, State) and declared.per_dim):
        yield name, declared, {}
        return
    for dim, symbol in enumerate(parts_of(name).args):
        argument = declared.argument and f"{declared.argument}_{dim}"
        part = replace(
            declared, key=f"{declared.key}_{dim}", argument=argument, per_dim=False
        )
        yield symbol.name, part, {"dim": literal(dim)}
