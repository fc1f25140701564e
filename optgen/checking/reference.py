"""The reference interpreter: a spec's SymPy equations, evaluated directly in float64.

It shares the reader with the compiler, and nothing after it: no IR, no rewrite, no
table of operations and no runtime. It is meant to be obvious, not fast.
"""

import math
from collections.abc import Generator, Iterable
from typing import Any

import torch
from sympy import Expr
from torch import Tensor

from optgen.checking import reference_math
from optgen.checking.reference_scan import FULL, Extents, states_called_for
from optgen.language.declarations import Definition, State
from optgen.language.expressions import python_value, split
from optgen.language.printing import REDUCTIONS
from optgen.language.program import (
    REQUIRED,
    Block,
    Choice,
    Equation,
    Repeat,
    Stored,
    walk,
)
from optgen.language.reader import read_spec

Site = tuple[float, ...]
Waiting = Generator[tuple[Site, str, str, Tensor], Tensor, Any]


class Reference(torch.optim.Optimizer):
    """An optimizer for dense float64 parameters that interprets `spec`.

    Attributes:
        nominal_dtype: The dtype that `machine_eps` reports, if not the parameter's.
        jitter: Relative noise for each equation's result, to learn how far rounding
            errors of that size can move the outcome.
    """

    def __init__(
        self, spec: Definition, params: Iterable[Any], **hyperparameters: Any
    ) -> None:
        self.program = program = read_spec(spec)
        defaults = {h.name: h.default for h in program.hyperparameters} | {
            "maximize": False
        }
        if unknown := set(hyperparameters) - set(defaults):
            raise TypeError(f"{program.name} has no hyperparameter {sorted(unknown)}")
        defaults |= hyperparameters
        if missing := [name for name, value in defaults.items() if value is REQUIRED]:
            raise TypeError(f"{program.name} needs {missing}")
        super().__init__(params, defaults)
        self.nominal_dtype: torch.dtype | None = None
        self.jitter = 0.0
        self.noise = torch.Generator().manual_seed(0)
        self.extents = Extents(program)
        self.order = {
            id(statement): index for index, statement in enumerate(walk(program.body))
        }
        self.shared: dict[str, Any] = {}
        for state in program.stored:
            if not isinstance(state.declared, State):
                self.shared[state.key] = _Run(self, defaults, torch.zeros(())).constant(
                    state.init
                )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        shared = dict(self.shared)
        running: list[Any] = [
            (index, self._step(p, group, shared), None)
            for index, group in enumerate(self.param_groups)
            for p in group["params"]
            if p.grad is not None
        ]
        waiting: list[Any] = []
        while running:
            for index, task, answer in running:
                try:
                    waiting.append((index, task, *task.send(answer)))
                except StopIteration:
                    pass
            site = min((entry[2] for entry in waiting), default=None)
            here = [entry for entry in waiting if entry[2] == site]
            waiting = [entry for entry in waiting if entry[2] != site]
            running = []
            for index, task, _, op, scope, _ in here:
                parts = [
                    e[5].flatten()
                    for e in here
                    if scope == "optimizer" or e[0] == index
                ]
                running.append(
                    (index, task, reference_math.reduce(op, torch.cat(parts), None, 1))
                )

    def _step(
        self, p: Tensor, group: dict[str, Any], shared: dict[str, Any]
    ) -> Waiting:
        program, entry = self.program, self.state[p]
        assert p.grad is not None
        run = _Run(self, group, p, shared)
        run.values[program.grad] = -p.grad if group["maximize"] else p.grad.clone()
        needed = states_called_for(program, run.constant, run.values)
        for state in needed:
            if state.key not in entry:
                entry[state.key] = run.allocated(state)
                run.new.add(state.name)
            run.values[state.name] = entry[state.key].clone()
        entry["step"] = entry.get("step", 0) + 1
        run.values[program.step] = entry["step"]
        yield from run.block(program.body)
        self._keep(run, needed)

    def _keep(self, run: "_Run", states: list[Stored]) -> None:
        run.p.copy_(reference_math.fitted(run.values[self.program.param], run.p.shape))
        for state in states:
            kept = self.state[run.p][state.key]
            kept.copy_(reference_math.fitted(run.values[state.name], kept.shape))
        for state in self.program.stored:
            if not isinstance(state.declared, State):
                self.shared[state.key] = run.values[state.name]

    @torch.no_grad()
    def call(self, name: str) -> None:
        """Runs the spec's method `name`."""
        body = next(
            method.body for method in self.program.methods if method.name == name
        )
        shared = dict(self.shared)
        for group in self.param_groups:
            for p in group["params"]:
                run, entry = _Run(self, group, p, shared), self.state[p]
                states = [
                    s
                    for s in self.program.stored
                    if s.key in entry and isinstance(s.declared, State)
                ]
                # Without states only the modes change, so the tensors are stand-ins.
                run.p = p if entry else p.clone()
                run.values |= {
                    s.name: p.clone()
                    for s in self.program.stored
                    if isinstance(s.declared, State)
                }
                run.values |= {state.name: entry[state.key].clone() for state in states}
                list(run.block(body))
                self._keep(run, states)


class _Run:
    """The equations on one parameter. It yields at each reduction over parameters."""

    def __init__(
        self,
        owner: Reference,
        group: dict[str, Any],
        p: Tensor,
        shared: dict[str, Any] | None = None,
    ) -> None:
        self.owner, self.p = owner, p
        program = owner.program
        self.values = {h.name: group[h.name] for h in program.hyperparameters} | {
            program.param: p.clone()
        }
        self.values |= {
            s.name: shared[s.key]
            for s in program.stored
            if shared and not isinstance(s.declared, State)
        }
        self.new: set[str] = set()
        self.statement: Any = None

    def constant(self, expr: Expr, values: dict[str, Any] | None = None) -> Any:
        """An expression that has no reduction over parameters."""
        own, self.values = self.values, self.values if values is None else values
        try:
            next(self.value(expr, ()))
        except StopIteration as stop:
            return stop.value
        finally:
            self.values = own

    def allocated(self, state: Stored) -> Tensor:
        shape = list(self.p.shape)
        kind = getattr(state.declared, "shape", None)
        if state.sizes is not None:
            shape = [int(size) for size in self.constant(state.sizes)]
        elif kind == "scalar":
            shape = []
        elif kind is not None and len(shape) >= (back := 1 if kind == "row" else 2):
            shape[-back] = 1
        return reference_math.fitted(
            self.constant(state.init), torch.Size(shape)
        ).clone()

    def block(self, block: Block) -> Waiting:
        for statement in block:
            self.statement = statement
            site = (self.owner.order.get(id(statement), 0),)
            if isinstance(statement, Equation):
                value = yield from self.value(statement.value, site)
                self._assign(statement, value)
            elif isinstance(statement, Choice):
                test = reference_math.truth(
                    (yield from self.value(statement.test, site))
                )
                yield from self._choose(test, statement)
            elif isinstance(statement, Repeat):
                for index in range(int((yield from self.value(statement.count, site)))):
                    self.values[statement.index] = index
                    yield from self.block(statement.body)

    def _jittered(self, value: Any) -> Any:
        owner = self.owner
        if not (
            owner.jitter
            and isinstance(value, Tensor)
            and value.ndim
            and value.is_floating_point()
        ):
            return value
        size = (
            owner.jitter
            if value.dtype is torch.float64
            else math.copysign(torch.finfo(value.dtype).eps / 2, owner.jitter)
        )
        noise = torch.randn(value.shape, generator=owner.noise, dtype=torch.float64)
        return (value * (1 + size * noise)).to(value.dtype)

    def _assign(self, equation: Equation, value: Any) -> None:
        owner, name = self.owner, equation.target
        if equation.value.args:
            value = self._jittered(value)
        stored = [
            owner.program.param,
            *(s.name for s in owner.program.stored if isinstance(s.declared, State)),
        ]
        self.values[name] = (
            reference_math.fitted(value, self.values[name].shape)
            if name in stored
            else value
        )

    def _choose(self, test: Tensor, choice: Choice) -> Waiting:
        if test.ndim == 0:
            yield from self.block(choice.then if test else choice.otherwise)
            return
        before, arms = self.values, []
        for block in (choice.then, choice.otherwise):
            self.values = dict(before)
            yield from self.block(block)
            arms.append(self.values)
        for name, other in arms[1].items():
            if arms[0].get(name, other) is not other:
                self.values[name] = reference_math.apply(
                    "where", [test, arms[0][name], other]
                )

    def value(self, expr: Expr, site: Site) -> Waiting:
        op, args = split(expr)
        if op == "symbol":
            return self.values[args[0]]
        if op in ("number", "text", "none", "true", "false"):
            return args[0] if op == "number" else python_value(expr)
        if op == "first":
            return args[0].name in self.new
        if op in reference_math.FACTS:
            return reference_math.FACTS[op](
                self.p, self.owner.nominal_dtype or self.p.dtype
            )
        first = (yield from self.value(args[0], (*site, 0))) if args else None
        if op == "where" and (test := reference_math.truth(first)).ndim == 0:
            arm = 1 if test else 2
            return (yield from self.value(args[arm], (*site, arm)))
        if op in REDUCTIONS:
            if self.owner.extents.of(args[0], self.statement) == FULL:
                first = reference_math.fitted(first, self.p.shape)
            if op in (
                "sum",
                "mean",
            ):  # Where terms cancel, their rounding is what is left.
                first = self._jittered(first)
            dim, scope = map(python_value, args[1:])
            if scope is None:
                return reference_math.reduce(op, first, dim, self.p.ndim)
            return (yield (*site, torch.inf), op, scope, reference_math.number(first))
        operands = [first] * bool(args)
        for index, arg in enumerate(args[1:], 1):
            operands.append((yield from self.value(arg, (*site, index))))
        if (
            op in reference_math.MATRIX
            and op != "eye"
            and self.owner.extents.of(args[0], self.statement) == FULL
        ):
            operands[0] = reference_math.fitted(first, self.p.shape)
        if op in ("eigh", "qr", "svd") and self.owner.jitter:
            # A solver's error is relative to the whole matrix, not to each element.
            x = reference_math.number(operands[0]).double()
            largest = x.abs().amax().expand(x.shape)
            operands[0] = x + (self._jittered(largest) - largest)
        return reference_math.apply(op, operands)
