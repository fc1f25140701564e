"""Finds what a spec may say, but its writer is unlikely to mean."""

from collections.abc import Iterator

from sympy import Expr

from optgen.errors import Position, SpecWarning
from optgen.language.declarations import Shared, State
from optgen.language.expressions import split
from optgen.language.liveness import live_before, stored_names
from optgen.language.printing import display_name
from optgen.language.program import (
    SEED,
    Block,
    Check,
    Choice,
    Equation,
    Program,
    Repeat,
    assigned,
    expression_of,
    names_in,
    read,
    statements,
    walk,
)
from optgen.operations import MATRIX_OPERATIONS

_TESTS = (
    "lt", "le", "gt", "ge", "eq", "ne", "is", "logical_not", "true", "false", "first",
    "is_sparse", "is_tensor", "option", "given", "isfinite",
)  # fmt: skip
_VIEWS = [row.name for row in MATRIX_OPERATIONS.values() if row.is_view]
_LEAVES = ("symbol", "number", "text")


def slips(program: Program) -> Iterator[SpecWarning]:
    yield from program.warnings
    yield from _unused_values(program)
    yield from _unassigned_states(program)
    starts = tuple(Equation(s.name, s.init, s.position) for s in program.stored)
    yield from _Logic(program).follow(starts)
    for body in _bodies(program):
        yield from _Logic(program).follow(body)
        yield from _Aliases(program).follow_to_the_end(body)


def _bodies(program: Program) -> list[Block]:
    return [program.body, *(method.body for method in program.methods)]


def _shown(name: str) -> str:
    return display_name(name).rpartition(".")[2]


def _unused_values(program: Program) -> Iterator[SpecWarning]:
    """Finds what no equation reads. An assert on a hyperparameter's range does not count."""
    hyperparameters = {hyper.name for hyper in program.hyperparameters}
    lambdas = (x for s in program.stored for x in (s.init, s.sizes) if x is not None)
    needed = set[str]().union(*map(names_in, lambdas), _limits(program))
    read_at_all, in_equations = set[int](), set[int]()
    for body in _bodies(program):
        live_before(body, stored_names(program), read_at_all, asserts=True)
        needed |= live_before(body, stored_names(program), in_equations, asserts=False)
    needed |= {SEED} if program.draws else set()
    for hyper in program.hyperparameters:
        if hyper.name not in needed:
            message = f"no equation reads the hyperparameter `{hyper.name}`; use it or remove it"
            yield SpecWarning(message, hyper.position)

    # A line of a helper or a constant loop stands several times, and one use is enough.
    lines: dict[tuple[Position, str], list[bool]] = {}
    for statement in statements(program):
        if isinstance(statement, Equation) and not statement.implied:
            op, args = split(statement.value)
            is_part = op == "item" and getattr(args[0], "name", "") in hyperparameters
            used = (
                in_equations
                if is_part and statement.target not in needed
                else read_at_all
            )
            key = (statement.position, _own_name(statement.target))
            lines.setdefault(key, []).append(id(statement) in used)
    for (position, name), uses in lines.items():
        if not any(uses) and not name.startswith("_"):
            message = f"no equation reads this value of `{name}`; use it, remove it, or name it `_`"
            yield SpecWarning(message, position)


def _own_name(symbol: str) -> str:
    """The name as it was written. A helper's names are numbered to keep them apart."""
    stem, _, number = _shown(symbol).rpartition("_")
    return (
        stem if symbol.startswith(".") and stem and number.isdigit() else _shown(symbol)
    )


def _limits(program: Program) -> set[str]:
    """The names in asserts on the parameter, such as a largest size."""
    of_parameter, found = {program.param, program.grad}, set[str]()
    for statement in walk(program.body):
        names = names_in(expression_of(statement))
        if names & of_parameter and isinstance(statement, Equation):
            of_parameter.add(statement.target)
        elif names & of_parameter and isinstance(statement, Check):
            found |= names
    return found


def _unassigned_states(program: Program) -> Iterator[SpecWarning]:
    """Finds states that are never assigned, but for those that keep a first value: of
    the parameter, the gradient or, in a shared number, a hyperparameter."""
    changed = {name for body in _bodies(program) for name in assigned(body)}
    for state in program.stored:
        is_copy = names_in(state.init) & {program.param, program.grad}
        if isinstance(state.declared, Shared):
            is_copy = names_in(state.init)
        if (
            state.name not in changed
            and not is_copy
            and state.name in read(program.body)
        ):
            message = (
                f"the state `{state.name}` is never assigned, so it keeps its first value; "
                f"add `{state.name} = ...`"
            )
            yield SpecWarning(message, state.position)


class _Logic:
    """Finds an `and` or `or` whose value Python would take from an operand."""

    def __init__(self, program: Program) -> None:
        self.stored = stored_names(program) - {
            s.name for s in program.stored if s.is_mode
        }
        self.bools = {s.name for s in program.stored if s.is_mode}
        self.bools |= {
            h.name for h in program.hyperparameters if type(h.default) is bool
        }
        self.doubtful: dict[str, Position] = {}
        """The names that hold such a value, and where it was made."""

    def follow(self, block: Block) -> Iterator[SpecWarning]:
        for statement in walk(block):
            expr, position = expression_of(statement), statement.position
            as_number = isinstance(statement, Repeat) or (
                isinstance(statement, Equation) and statement.target in self.stored
            )
            for place in self._numbers(expr, position, as_number):
                yield SpecWarning(
                    "`and` and `or` give 1 or 0 here, and not one of their operands as in "
                    "Python; to choose a value, write `a if test else b`",
                    place,
                )
            if isinstance(statement, Equation):
                self._assign(statement)

    def _assign(self, equation: Equation) -> None:
        made = self._made(equation.value, equation.position)
        if made and equation.target not in self.stored:
            self.doubtful[equation.target] = made
        if self._is_bool(equation.value):
            self.bools.add(equation.target)
        else:
            self.bools.discard(equation.target)

    def _is_bool(self, expr: Expr) -> bool:
        op, args = split(expr)
        if op == "symbol":
            return args[0] in self.bools
        # Only the right side of `and` matters: a false left side is 0 in Python too.
        operands = {"logical_or": args, "logical_and": args[1:], "where": args[1:]}
        return all(map(self._is_bool, operands[op])) if op in operands else op in _TESTS

    def _made(self, expr: Expr, position: Position) -> Position | None:
        op, args = split(expr)
        if op == "where":
            return self._made(args[1], position) or self._made(args[2], position)
        if op in ("logical_and", "logical_or") and not self._is_bool(expr):
            return position
        return self.doubtful.get(args[0]) if op == "symbol" else None

    def _numbers(
        self, expr: Expr, position: Position, as_number: bool
    ) -> Iterator[Position]:
        op, args = split(expr)
        if as_number and (made := self._made(expr, position)):
            yield made
        for arg in args if op not in _LEAVES else ():
            is_test = op.startswith("logical_") or op == "where"
            yield from self._numbers(arg, position, not is_test)


class _Aliases:
    """Finds a `+=` that torch would also apply to another name of the same tensor."""

    def __init__(self, program: Program) -> None:
        self.stored = stored_names(program)
        tensors = [program.param, program.grad]
        tensors += [s.name for s in program.stored if isinstance(s.declared, State)]
        self.memory = {name: {object()} for name in tensors}
        """For each tensor's name, the places in which torch may hold it."""
        self.changed: dict[str, Equation] = {}
        """The names that torch would have changed, and by which equation."""

    def follow_to_the_end(self, block: Block) -> Iterator[SpecWarning]:
        yield from self._follow(block)
        yield from self._read(self.stored)

    def _follow(self, block: Block) -> Iterator[SpecWarning]:
        for statement in block:
            yield from self._read(names_in(expression_of(statement)))
            if isinstance(statement, Equation):
                self._assign(statement)
            elif isinstance(statement, Repeat):
                yield from self._follow(statement.body)
            elif isinstance(statement, Choice):
                before = dict(self.memory), dict(self.changed)
                yield from self._follow(statement.then)
                memory, changed = self.memory, self.changed
                self.memory, self.changed = before
                yield from self._follow(statement.otherwise)
                self.changed |= changed
                for name, places in memory.items():
                    self.memory[name] = places | self.memory.get(name, set())

    def _assign(self, equation: Equation) -> None:
        target, sources = equation.target, names_in(equation.value)
        self.changed.pop(target, None)
        if equation.in_place and target in self.memory:
            for name, memory in self.memory.items():
                if name != target and memory & self.memory[target]:
                    self.changed[name] = equation
        elif sources & self.memory.keys() and not _is_fact(equation.value):
            self.memory[target] = self._places(equation.value) | {object()}
        else:
            self.memory.pop(target, None)

    def _places(self, expr: Expr) -> set[object]:
        """Those of the tensors that `expr` may be, or be a view of."""
        op, args = split(expr)
        if op == "symbol":
            return self.memory.get(args[0], set())
        views = args[1:] if op == "where" else args[:1] if op in _VIEWS else ()
        return set().union(*map(self._places, views))

    def _read(self, names: set[str]) -> Iterator[SpecWarning]:
        for name in sorted(names & self.changed.keys()):
            equation = self.changed.pop(name)
            target = _own_name(equation.target)
            yield SpecWarning(
                f"in torch this would change `{_own_name(name)}` too, which is the same "
                f"tensor, but here it keeps its value; write `{target} = {target} ...`",
                equation.position,
            )


def _is_fact(expr: Expr) -> bool:
    """Whether `expr` reads nothing of a tensor but its sizes."""
    op, args = split(expr)
    if op in _LEAVES:
        return op != "symbol"
    return op in ("shape", "ndim", "numel", "machine_eps", "reduced_shape") or all(
        map(_is_fact, args)
    )
