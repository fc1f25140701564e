"""Lowers SymPy expressions to nodes, and gives names their values."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from sympy import Expr
from sympy.core.function import AppliedUndef

from optgen.errors import Position, SpecError, SpecWarning
from optgen.ir import build, uneven
from optgen.ir.guards import Guards, condition
from optgen.ir.lower_draws import DRAWS, drawn
from optgen.ir.lower_matrices import WRITTEN, MatrixLowering
from optgen.ir.nodes import (
    FALSE,
    TRUE,
    ZERO,
    Kind,
    Node,
    Type,
    const,
    make,
    postorder,
    with_args,
)
from optgen.ir.ranks import at_least_one, rank_of
from optgen.ir.statements import Let, Origin, Step
from optgen.ir.tables import LoopIndices
from optgen.language.expressions import call, literal, python_value, split
from optgen.language.printing import (
    REDUCTIONS,
)
from optgen.language.program import (
    SEED,
    Passed,
    Program,
    calls_in,
    names_in,
    statements,
)
from optgen.operations import BY_WRITTEN_NAME

_FACTS = {
    "shape": Type.RAW,
    "ndim": Type.NUMBER,
    "numel": Type.NUMBER,
    "machine_eps": Type.NUMBER,
}
_MISPLACED = {
    "skip": "`skip()` is a statement of its own",
    "dims": "`dims` is for loops: `for dim in dims(p):`",
    "parts": "this state has a part for each dimension; index it in `for dim in dims(p):`",
}
_BUNDLES = ("tuple", "split", "entry")
"""Several values, which a name holds with no variable of its own."""


@dataclass(frozen=True)
class Requirement:
    """An assert: `test` is true wherever the assert holds or is not reached."""

    test: Node
    text: str
    message: tuple[str | Node, ...]
    position: Position
    written: bool = True
    """False for one that the compiler has made, which may read the step count."""


def is_given(passed: Passed) -> Node:
    return make("given", attr=passed.key, type=Type.BOOL)


def after_given(test: Expr) -> tuple[str, Expr, Expr] | None:
    """For a test like `given(h) and norm(h) > 1`: its operation, the side that asks for
    an input, and the other. It becomes two tests, one inside the other, as code computes
    both arms of a test on tensors."""
    op, args = split(test)
    for first, rest in (
        (args, args[::-1]) if op in ("logical_and", "logical_or") else ()
    ):
        if any(split(each)[0] == "given" for each in first.atoms(AppliedUndef)):
            return op, first, rest
    return None


class ExpressionLowering(ABC):
    """Lowers expressions. A hoisted value is only kept in `env`, and makes no statement."""

    def __init__(
        self, program: Program, inputs: dict[str, Node], guards: Guards
    ) -> None:
        self.program = program
        self.inputs = inputs
        self.guards = guards
        self.env = dict(inputs)
        self.body: list[Step] = []
        self.stored = {state.name: state for state in program.stored}
        self.passed = {each.name: each for each in program.inputs}
        self.uses = dict.fromkeys(self.stored, FALSE)
        self.requirements: list[Requirement] = []
        self.row_lengths: dict[str, int] = {}
        self.host_names: dict[Node, str] = {}
        self.totals: list[tuple[str, str]] = []
        self.forward_dims: list[Position] = []
        self.warnings: list[SpecWarning] = []
        self.position = program.position
        self.equation = ""
        self.singles: dict[Node, Node] = {}
        """For each tensor, the condition under which it is one number; see `uneven.py`."""
        self._filled: dict[Node, Node] = {}
        """For each state, whether it was last assigned one number, which then fills it."""
        self.ranks = {
            inputs[state.name]: const(len(state.sizes.args))
            for state in program.stored
            if state.sizes is not None and split(state.sizes)[0] == "tuple"
        }
        self._matrices = MatrixLowering(self._held, self._insist, self.ranks)
        self._indices = LoopIndices()
        self.default_key = make("step")
        self._path = TRUE
        self._skipped = FALSE
        """The guard under which a `skip()` is sure to have ended the step by now."""
        self._active = TRUE
        self._arm = 0
        self._loops = 0
        self._serial = itertools.count(1)

    @abstractmethod
    def _conditional(self, test: Node, arms: tuple[Expr, ...]) -> Node:
        """The value of `a if test else b`."""

    def _use(self, name: str) -> None:
        if name in self.uses:
            self.uses[name] = self.guards.either(self.uses[name], self._path)
        elif name in self.passed:
            key = self.passed[name].key
            message = f"{self.program.name} reads `{key}` in this step; pass it, as in `step({key}=...)`"
            needless = condition(self._skipped)
            test = build.elementwise(
                "logical_or", needless, is_given(self.passed[name])
            )
            self._demand(test, f"given({name})", (message,))

    def _variable(self, name: str, kind: Kind, type: Type) -> Node:
        return make("var", attr=(name, self._arm), kind=kind, type=type)

    def assign(self, name: str, value: Node, *comments: str) -> None:
        single, state = uneven.is_single(value, self.singles), None
        if name in self.stored or name == self.program.param:
            variable = self.inputs[name]
            in_an_arm = self._path is not TRUE or self._active is not TRUE
            stays_filled = in_an_arm and self._filled.get(variable) is TRUE
            fills = single is TRUE and value is not ZERO
            self._filled[variable] = const(fills or stays_filled)
            value, single, kind = self._fitted(name, value), FALSE, variable.kind
            state = variable if kind is Kind.SHAPED else None
        else:
            kind = value.kind
        if kind is Kind.HOST:
            self.env[name] = value
            self.host_names.setdefault(value, name)
        elif value.op in _BUNDLES and value.type is Type.RAW:
            self.env[name] = with_args(value, map(self._held, value.args))
        else:
            variable = self.env[name] = self._variable(name, kind, value.type)
            self._note_rank(variable, value)
            self._indices.assign(variable, value)
            self.singles[variable] = self._held(single, "single")
            origin = Origin(self.equation, self._path, state)
            self.body.append(Let(variable, value, comments, origin))

    def _note_rank(self, variable: Node, value: Node) -> None:
        if variable.kind is Kind.SHAPED and self.counts_from_the_front:
            rank = rank_of(value, self.ranks)
            before = self.ranks.get(variable, rank)
            self.ranks[variable] = build.where(condition(self._path), rank, before)

    @functools.cached_property
    def counts_from_the_front(self) -> bool:
        """Whether the spec has an operation that needs the ranks of its values."""
        calls = map(split, calls_in(statements(self.program)))
        return any(
            op in ("split", "concat", "unfold")
            or op in REDUCTIONS
            and args[1].free_symbols
            for op, args in calls
        )

    def _warn(self, message: str) -> None:
        self.warnings.append(SpecWarning(message, self.position))

    def _chosen(self, test: Node, a: Node, b: Node, singles: uneven.Singles) -> Node:
        """`a if test else b`, for a test that is not hoisted."""
        if test.kind > Kind.SCALAR:
            return build.where(*uneven.broadcastable((test, a, b), singles))
        value = build.where(test, *uneven.as_arms(a, b))
        if value.kind > Kind.SCALAR and value.op != "var":
            arms = (uneven.is_single(arm, singles) for arm in (a, b))
            self.singles[value] = uneven.either_single(test, *arms)
        return value

    def _held(self, value: Node, name: str = "value") -> Node:
        """`value` in a variable that nothing will overwrite."""
        if value.kind is Kind.HOST:
            return value
        name = f"{name}#{next(self._serial)}"
        self.assign(name, value)
        return self.env.pop(name)

    def _fitted(self, name: str, value: Node) -> Node:
        """`value` in the kind and shape of the state or parameter `name`."""
        self._use(name)
        kind = self.inputs[name].kind
        if kind is Kind.HOST:
            return build.truth(value)
        value = build.number(value)
        if kind is Kind.SCALAR and value.kind > kind:
            raise SpecError(
                f"`{name}` holds one number, but this is a tensor; reduce it, as with `mean(...)`"
            )
        if self._loops and kind is Kind.PARAM:
            raise SpecError(
                f"a counted loop cannot assign `{name}`; work on a copy, and assign `{name}` after it"
            )
        if kind is Kind.SHAPED:
            value = uneven.in_own_shape(value, self.singles)
        if kind is Kind.SHAPED and value.kind < kind:
            return make("fit", build.convert(value, kind), self.env[name])
        return build.convert(value, kind)

    def _require(self, test: Node, text: str, message: tuple[str | Node, ...]) -> None:
        values = [test, self._active, *(p for p in message if isinstance(p, Node))]
        if any(value.kind > Kind.HOST for value in values):
            raise SpecError(
                "an assert may test hyperparameters and shapes, but not tensors"
            )
        self._demand(test, text, message, written=True)

    def _demand(
        self,
        test: Node,
        text: str,
        message: tuple[str | Node, ...],
        written: bool = False,
    ) -> None:
        """`test` must hold on this path, whatever tensors choose there."""
        unreached = condition(self.guards.negate(self._path))
        test = build.elementwise("logical_or", unreached, test)
        self.requirements.append(
            Requirement(test, text, message, self.position, written)
        )

    def _insist(self, test: Node, text: str) -> None:
        """The same, with a message in which `{}` stands for the equation."""
        message = text.replace("{}", f"`{self.equation}`")
        self._demand(test, message, (message,))

    def value(self, expr: Expr) -> Node:
        op, args = split(expr)
        if op == "symbol":
            self._use(args[0])
            return self.env[args[0]]
        if op in ("number", "text"):
            return const(args[0])
        if op in ("none", "true", "false"):
            return const(python_value(expr))
        if op == "where" and (parts := after_given(args[0])):
            joint, first, rest = parts
            inner = call("where", rest, *args[1:])
            pair = (inner, args[2]) if joint == "logical_and" else (args[1], inner)
            return self.value(call("where", first, *pair))
        if op == "where":
            return self._conditional(build.truth(self.value(args[0])), args[1:])
        if (
            op in ("logical_and", "logical_or")
            and names_in(args[1]) & self.passed.keys()
        ):
            # As in Python, `given(h) and ...` reads `h` only if it must.
            right = call("logical_not", call("logical_not", args[1]))
            arms = (
                (right, literal(False))
                if op == "logical_and"
                else (literal(True), right)
            )
            return self._conditional(build.truth(self.value(args[0])), arms)
        if op in BY_WRITTEN_NAME:
            operands = uneven.broadcastable(list(map(self.value, args)), self.singles)
            return build.elementwise(BY_WRITTEN_NAME[op].name, *operands)
        if op == "is":
            return build.is_constant(*map(self.value, args))
        if op in REDUCTIONS:
            dim = self._dim(args[1]) if args[1].free_symbols else python_value(args[1])
            return self._reduction(op, self.value(args[0]), dim, python_value(args[2]))
        if op == "reduced_shape":
            sizes = self._fact("shape", args)
            return make(op, sizes, self._dim(args[1]), type=Type.RAW)
        if op in WRITTEN:
            return self._matrices.value(op, list(map(self.value, args)))
        if op in DRAWS:
            return self._drawn(op, *args)
        if op == "isfinite":
            size = build.elementwise("abs", self.value(args[0]))
            return build.elementwise("lt", size, const(math.inf))
        if op == "len":
            return build.length(self.value(args[0]))
        if op == "nesting":
            return build.nesting(self.value(args[0]))
        if op == "old":
            return self._old(getattr(args[0], "name", ""))
        if op == "tuple":
            return make("tuple", *map(self.value, args), type=Type.RAW)
        if op == "item":
            return self._item(args)
        return self._fact(op, args)

    def _dim(self, expr: Expr) -> Node:
        dim = build.number(self.value(expr))
        if dim.kind > Kind.HOST or make("step") in postorder([dim]):
            raise SpecError("a `dim` must follow from hyperparameters and shapes")
        return dim

    def _item(self, args: tuple[Expr, ...]) -> Node:
        whole = self.value(args[0])
        count = python_value(args[2]) if len(args) > 2 else None
        if whole.op == "shape" and count is not None and not python_value(args[1]):
            fits = build.elementwise("eq", make("ndim"), const(count))
            self._require(fits, f"ndim(p) == {count}", ())
        is_row = whole.op == "entry" and len(whole.args) == 2
        if is_row and whole.args[0].op == "hyper" and count is not None:
            self.row_lengths[whole.args[0].attr[0]] = int(count)
        index = self.value(args[1])
        if whole.op == "split":
            return self._matrices.part_of(whole, index, count)
        has_length = (
            whole.op in ("tuple", "entry") or whole.op == "hyper" and whole.attr[2]
        )
        varies = index.kind > Kind.HOST or index.op != "const" and has_length
        if varies and whole.type is Type.RAW:
            inside = self._indices.lies_within(build.number(index), whole)
            # Under a test on the loop's index, the spec may keep it within the table itself.
            if self._active is TRUE:
                self._insist(inside, "every index in {} must lie within its table")
        return build.item(whole, index, count)

    def _drawn(self, op: str, sizes: Expr, key: Expr, number: Expr) -> Node:
        has_key = split(key)[0] != "none"
        if self._loops and not has_key:
            raise SpecError(
                f"in a counted loop, `{op}` would give the same numbers in each round; "
                "give it a `key` that holds the loop's index"
            )
        chosen = build.number(self.value(key)) if has_key else self.default_key
        seed, shape = self.inputs[SEED], self.value(sizes)
        return drawn(
            op, shape, seed, chosen, python_value(number), self._held, not self._loops
        )

    def _old(self, name: str) -> Node:
        if f"old#{name}" not in self.env:
            raise SpecError("`old` takes the name of the parameter or of a state")
        self._use(name)
        return self.env[f"old#{name}"]

    def _fact(self, op: str, args: tuple[Expr, ...]) -> Node:
        if op in _MISPLACED:
            raise SpecError(_MISPLACED[op])
        if op == "given":
            if getattr(args[0], "name", None) not in self.passed:
                raise SpecError("`given` takes the name of an `Input`")
            return is_given(self.passed[args[0].name])
        if op == "option":
            return make(op, attr=python_value(args[0]), type=Type.BOOL)
        if op == "is_sparse":
            return make(op, type=Type.BOOL)
        if op == "is_tensor":
            value = self.value(args[0])
            if value.kind > Kind.HOST or value.type is not Type.RAW:
                raise SpecError("`is_tensor` takes a hyperparameter")
            return make(op, value, type=Type.BOOL)
        if op == "first":
            name = getattr(args[0], "name", None)
            if name not in self.stored or not hasattr(
                self.stored[name].declared, "shape"
            ):
                raise SpecError("`first` takes the name of a state")
            return make(op, attr=self.stored[name].key, type=Type.BOOL)
        if op not in _FACTS:
            raise SpecError(f"`{op}` is not in the spec language")
        param, name = self.program.param, getattr(args[0], "name", None)
        subject = self.value(args[0])
        if name == param:  # In a counted loop, it has a shape of its own.
            return make(op, type=_FACTS[op])
        if name != self.program.grad and subject.kind is not Kind.PARAM:
            raise SpecError(f"`{op}` takes the parameter, as in `{op}({param})`")
        single = uneven.is_single(subject, self.singles)
        if op == "numel" and subject.kind is Kind.PARAM:
            return build.where(single, const(1), make(op))
        like_parameter = subject.kind is Kind.PARAM and single is FALSE
        if not like_parameter and op != "machine_eps":
            self._warn(
                f"`{op}` gives the parameter's sizes, though this value may have others "
                f"by now; write `{op}({param})`"
            )
        return make(op, type=_FACTS[op])

    def _reduction(
        self,
        op: str,
        value: Node,
        dim: build.Dim | tuple[int, ...],
        over: str | None,
    ) -> Node:
        if op in ("sum", "norm") and uneven.is_single(
            value, self.singles | self._filled
        ) is not uneven.is_single(value, self.singles):
            self._warn(
                f"a number that is assigned to a state fills it, so `{op}` counts it once "
                "for each element; keep the number under a name of its own"
            )
        if over is not None:
            return self._over_parameters(op, build.number(value), over)
        axes: list[build.Dim] = (
            list(dict.fromkeys(dim)) if isinstance(dim, tuple) else [dim]
        )
        for axis in axes:
            if (
                value.kind is Kind.SHAPED
                and not (axis is None or isinstance(axis, Node))
                and (isinstance(axis, str) or axis >= 0)
            ):
                self.forward_dims.append(self.position)
            if isinstance(axis, Node):
                self._check_computed_dim(axis, value)
            value = uneven.reduction(op, value, axis, self.singles)
        return value

    def _check_computed_dim(self, dim: Node, value: Node) -> None:
        """One that is counted from the front is counted in the parameter's dimensions."""
        rank, ndim = at_least_one(rank_of(value, self.ranks)), at_least_one(
            make("ndim")
        )
        if value.kind is Kind.SHAPED and rank is not ndim:
            tests = build.elementwise("lt", dim, ZERO), build.elementwise(
                "eq", rank, ndim
            )
            either = build.elementwise("logical_or", *tests)
            self._insist(either, "count the `dim` in {} from the end, as -1 or -2")

    def _over_parameters(self, op: str, value: Node, scope: str) -> Node:
        if self._active is not TRUE or self._loops:
            raise SpecError(
                "every parameter must reach a reduction with `over`; take it before "
                "this loop, or before this choice on a parameter's own values"
            )
        if op == "norm":
            squares = build.elementwise("square", value)
            return build.elementwise(
                "sqrt", self._over_parameters("sum", squares, scope)
            )
        if op == "amin":
            largest = self._over_parameters(
                "amax", build.elementwise("neg", value), scope
            )
            return build.elementwise("neg", largest)
        if op == "mean":
            ones = build.convert(const(1), value.kind)
            ones = make("fit", ones, value) if value.kind is Kind.SHAPED else ones
            single = uneven.is_single(value, self.singles)
            count = build.where(single, const(1), build.reduction("sum", ones, None))
            parts = (self._over_parameters("sum", x, scope) for x in (value, count))
            return build.elementwise("div", *parts)
        return self._total(op, scope, uneven.reduction(op, value, None, self.singles))

    def _total(self, op: str, scope: str, share: Node) -> Node:
        node = make(
            "total",
            share,
            condition(self._path),
            attr=len(self.totals),
            kind=Kind.SCALAR,
        )
        self.totals.append((op, scope))
        return self._held(node, "total")
