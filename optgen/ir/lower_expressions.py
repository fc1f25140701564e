"""Lowers SymPy expressions to nodes, and gives names their values."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass

from sympy import Expr

from optgen.errors import Position, SpecError, SpecWarning
from optgen.ir import build, uneven
from optgen.ir.guards import Guards, condition
from optgen.ir.nodes import FALSE, TRUE, ZERO, Kind, Node, Type, const, make
from optgen.ir.statements import Let, Origin, Step
from optgen.language.expressions import python_value, split
from optgen.language.printing import (
    REDUCTIONS,
)
from optgen.language.program import (
    Program,
)
from optgen.operations import BY_WRITTEN_NAME, DECOMPOSITIONS, MATRIX_OPERATIONS

_FACTS = {
    "shape": Type.RAW,
    "ndim": Type.NUMBER,
    "numel": Type.NUMBER,
    "machine_eps": Type.NUMBER,
}


@dataclass(frozen=True)
class Requirement:
    """An assert: `test` is true wherever the assert holds or is not reached."""

    test: Node
    text: str
    message: tuple[str | Node, ...]
    position: Position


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
        self.uses = dict.fromkeys(self.stored, FALSE)
        self.requirements: list[Requirement] = []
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
        self._path = TRUE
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
        elif value.op == "tuple":
            parts = [self._held(part) for part in value.args]
            self.env[name] = make("tuple", *parts, type=Type.RAW)
        else:
            variable = self.env[name] = self._variable(name, kind, value.type)
            self.singles[variable] = self._held(single, "single")
            origin = Origin(self.equation, self._path, state)
            self.body.append(Let(variable, value, comments, origin))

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
        unreached = condition(self.guards.negate(self._path))
        test = build.elementwise("logical_or", unreached, test)
        self.requirements.append(Requirement(test, text, message, self.position))

    def value(self, expr: Expr) -> Node:
        op, args = split(expr)
        if op == "symbol":
            self._use(args[0])
            return self.env[args[0]]
        if op in ("number", "text"):
            return const(args[0])
        if op in ("none", "true", "false"):
            return const(python_value(expr))
        if op == "where":
            return self._conditional(build.truth(self.value(args[0])), args[1:])
        if op in BY_WRITTEN_NAME:
            operands = uneven.broadcastable(list(map(self.value, args)), self.singles)
            return build.elementwise(BY_WRITTEN_NAME[op].name, *operands)
        if op == "is":
            return build.is_constant(*map(self.value, args))
        if op in REDUCTIONS:
            return self._reduction(
                op, self.value(args[0]), *map(python_value, args[1:])
            )
        if op in MATRIX_OPERATIONS:
            return self._matrix(op, list(map(self.value, args)))
        if op == "tuple":
            return make("tuple", *map(self.value, args), type=Type.RAW)
        if op == "item":
            return self._item(args)
        return self._fact(op, args)

    def _item(self, args: tuple[Expr, ...]) -> Node:
        whole = self.value(args[0])
        count = python_value(args[2]) if len(args) > 2 else None
        if whole.op == "shape" and count is not None and not python_value(args[1]):
            fits = build.elementwise("eq", make("ndim"), const(count))
            self._require(fits, f"ndim(p) == {count}", ())
        return build.item(whole, self.value(args[1]), count)

    def _fact(self, op: str, args: tuple[Expr, ...]) -> Node:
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
        dim: int | str | tuple[int, ...] | None,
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
        axes: list[int | str | None] = (
            list(dict.fromkeys(dim)) if isinstance(dim, tuple) else [dim]
        )
        for axis in axes:
            if (
                value.kind is Kind.SHAPED
                and axis is not None
                and (isinstance(axis, str) or axis >= 0)
            ):
                self.forward_dims.append(self.position)
            value = uneven.reduction(op, value, axis, self.singles)
        return value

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
        share = uneven.reduction(op, value, None, self.singles)
        node = make(
            "total",
            share,
            condition(self._path),
            attr=len(self.totals),
            kind=Kind.SCALAR,
        )
        self.totals.append((op, scope))
        return self._held(node, "total")

    def _matrix(self, op: str, args: list[Node]) -> Node:
        tensors = {"eye": 0, "matmul": 2, "take": 2}.get(op, 1)
        if any(arg.kind <= Kind.SCALAR for arg in args[:tensors]):
            raise SpecError(
                f"`{'@' if op == 'matmul' else op}` takes tensors, not single numbers"
            )
        if any(arg.kind > Kind.HOST for arg in args[tensors:]):
            raise SpecError(
                f"the sizes in `{op}` must follow from hyperparameters and shapes"
            )
        if op == "reshape" and args[1].op not in ("tuple", "shape"):
            raise SpecError(
                "`reshape` takes `shape(p)` or a tuple of sizes, written in place"
            )
        operands = [
            build.convert(build.number(arg), Kind.SHAPED) for arg in args[:tensors]
        ]
        if op not in DECOMPOSITIONS:
            return make(op, *operands, *args[tensors:], kind=Kind.SHAPED)
        factors = self._held(make(op, *operands, type=Type.RAW), "factors")
        results = (make("result", factors, attr=i) for i in range(DECOMPOSITIONS[op]))
        return make("tuple", *results, type=Type.RAW)
