"""The reference interpreter: a spec's SymPy equations, evaluated directly in float64.

It shares the reader with the compiler, and nothing else: no IR, no rewrite, no table of
operations and no runtime. It is meant to be obvious, not fast.
"""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import Tensor

from optgen.checking import reference_math
from optgen.checking.reference_draws import drawn
from optgen.checking.reference_math import fitted, truth
from optgen.checking.reference_matrices import MATRIX
from optgen.checking.reference_scan import InputScan, Scan
from optgen.checking.reference_terms import SPARSE, Site, Term, Terms, term
from optgen.language.declarations import Definition, State
from optgen.language.printing import REDUCTIONS, statement_text
from optgen.language.program import (
    REQUIRED,
    SEED,
    SKIP,
    Block,
    Check,
    Choice,
    Equation,
    Program,
    Repeat,
    Statement,
    Stored,
)
from optgen.language.reader import read_spec


class _Total(Exception):
    """Stops an expression at a reduction over parameters, until all have got there."""

    def __init__(self, reduction: Term, share: Tensor) -> None:
        self.reduction, self.share = reduction, share
        self.order = (*reduction.site, math.inf)  # After those inside it.


class _Skipped(Exception):
    """Ends a parameter's step, with nothing stored."""


class NotGiven(ValueError):
    """The equations read an input that the step was not given."""


Waiting = Generator[_Total, Tensor, Any]
_OF_GROUP = " of group "


class Misfit(ValueError):
    """An equation that has no value, as the shapes of its operands do not fit."""

    def __init__(self, statement: Statement, p: Tensor, step: int, why: str) -> None:
        super().__init__(
            f"shapes do not fit in `{statement_text(statement)}` on line "
            f"{statement.position.line}, for a parameter of shape {tuple(p.shape)} at "
            f"step {step}: {why}"
        )
        self.shape = tuple(p.shape)


class Probe:
    """Sees what the interpreter computes, and may disturb it. This one does neither."""

    def statement(self, p: Tensor, site: Site) -> None:
        """Called as a statement starts."""

    def operands(self, p: Tensor, site: Site, op: str, values: list[Any]) -> list[Any]:
        """Called before each operation. An `if` is the operation "if", on its test."""
        return values

    def result(self, op: str, value: Any) -> Any:
        return value


def shared_place(name: str) -> tuple[str, int | None]:
    """The key of a number in `Reference.shared`, and its group, if it is one group's."""
    key, _, number = name.partition(_OF_GROUP)
    return key, int(number) if number else None


def declared_settings(program: Program) -> dict[str, Any]:
    """The default of each hyperparameter, and of `maximize`."""
    return {h.name: h.default for h in program.hyperparameters} | {"maximize": False}


class Reference:
    """An optimizer for float64 parameters that interprets `spec`.

    Attributes:
        nominal_dtype: The dtype that the parameters stand for. `machine_eps` reports it,
            and a state's first value is rounded to it.
        widens: Whether a state cannot bear `nominal_dtype`, under a group's settings.
        allocated: For each parameter, the first values of its states.
    """

    def __init__(
        self, spec: Definition | Program, params: Iterable[Any], **hyperparameters: Any
    ) -> None:
        self.program = program = read_spec(spec)
        defaults = declared_settings(program)
        if unknown := set(hyperparameters) - set(defaults):
            raise TypeError(f"{program.name} has no hyperparameter {sorted(unknown)}")
        defaults |= hyperparameters
        if missing := [name for name, value in defaults.items() if value is REQUIRED]:
            raise TypeError(f"{program.name} needs {missing}")
        if program.draws and defaults[SEED] is None:
            defaults[SEED] = torch.initial_seed()
        given = list(params)
        groups = given if isinstance(given[0], dict) else [{"params": given}]
        self.param_groups: list[dict[str, Any]] = [defaults | g for g in groups]
        self.state: dict[Tensor, dict[str, Any]] = {
            p: {} for group in self.param_groups for p in group["params"]
        }
        self.positions = {p: index for index, p in enumerate(self.state)}
        self.nominal_dtype: torch.dtype | None = None
        self.widens: Callable[[Stored, dict[str, Any]], bool] = lambda *_: False
        self.allocated: dict[Tensor, dict[str, Tensor]] = {}
        self.probe = Probe()
        self.terms = Terms.of(program)
        self._scans: dict[str, list[Stored]] = {}
        self.states = [s for s in program.stored if isinstance(s.declared, State)]
        self.shared: dict[str, Any] = {}
        for state in (s for s in program.stored if s not in self.states):
            for group in self.param_groups:
                key = self.shared_key(state, group)
                start = _Run(
                    self, defaults if key == state.key else group, torch.zeros(())
                )
                self.shared[key] = start.constant(term(state.init))

    def shared_key(self, state: Stored, group: dict[str, Any]) -> str:
        """Where `shared` keeps a number for this group."""
        if getattr(state.declared, "over", None) != "group":
            return state.key
        number = [each is group for each in self.param_groups].index(True)
        return f"{state.key}{_OF_GROUP}{number}"

    def stored_dtype(self, state: Stored, group: dict[str, Any]) -> torch.dtype:
        """The dtype in which an optimizer of `nominal_dtype` keeps `state`."""
        declared, dtype = state.declared, self.nominal_dtype or torch.float64
        if not isinstance(declared, State) or declared.dtype == "float64":
            return torch.float64
        if declared.dtype or declared.shape == "scalar" or self.widens(state, group):
            return torch.promote_types(dtype, torch.float32)
        return dtype

    def failed_assert(
        self, shape: tuple[int, ...], sparse: bool = False
    ) -> Check | Equation | None:
        """The first assert that would stop a step. `step` itself makes none."""
        p = torch.zeros((), dtype=torch.float64).expand(shape)
        run = _Run(self, self.param_groups[0], p)
        modes = {s.name: self.shared[s.key] for s in self.program.stored if s.is_mode}
        known = run.hyperparameters | modes | {SPARSE: sparse}
        scan = Scan(self.program, run.constant, known, asserts=True)
        return next(iter(scan.failed), None)

    @torch.no_grad()
    def step(self, **inputs: Any) -> None:
        """An input is one number, or a list with a tensor for each parameter."""
        shared = dict(self.shared)
        running: list[Any] = [
            (index, self._step(p, group, shared, inputs), None)
            for index, group in enumerate(self.param_groups)
            for p in group["params"]
            if p.grad is not None
        ]
        waiting: list[tuple[int, Waiting, _Total]] = []
        while running:
            for index, task, answer in running:
                with contextlib.suppress(StopIteration):
                    waiting.append((index, task, task.send(answer)))
            first = min((total.order for _, _, total in waiting), default=None)
            here = [entry for entry in waiting if entry[2].order == first]
            waiting = [entry for entry in waiting if entry[2].order != first]
            running = []
            for index, task, total in here:
                op, (_, scope) = total.reduction.op, total.reduction.value
                shares = [
                    other.share.flatten()
                    for group, _, other in here
                    if scope != "group" or group == index
                ]
                answer = reference_math.reduce(op, torch.cat(shares), None, 1)
                running.append((index, task, answer))

    def _step(
        self,
        p: Tensor,
        group: dict[str, Any],
        shared: dict[str, Any],
        inputs: dict[str, Any],
    ) -> Waiting:
        program, entry = self.program, self.state[p]
        before = dict(entry)
        assert p.grad is not None
        run = _Run(self, group, p, shared)
        grad = p.grad.to_dense()
        run.values[program.grad] = -grad if group["maximize"] else grad
        for each in (x for x in program.inputs if inputs.get(x.key) is not None):
            value = inputs[each.key]
            run.values[each.name] = (
                value if each.is_scalar else value[self.positions[p]]
            )
        self._check_inputs(run, entry.get("step", 0) + 1)
        needed = self._called_for(run)
        for state in needed:
            if state.key not in entry:
                entry[state.key] = run.allocated(state)
                run.new.add(state.name)
                self.allocated.setdefault(p, {})[state.key] = entry[state.key].clone()
        kept = self._kept(p, needed)
        run.load(kept)
        run.values[program.step] = run.step = entry["step"] = entry.get("step", 0) + 1
        try:
            yield from run.block(program.body)
        except _Skipped:
            self.state[p] = before
            self.allocated.pop(p, None)
        else:
            self._store(run, kept)

    def _check_inputs(self, run: "_Run", step: int) -> None:
        """An input is needed wherever only tensors could keep it from being read."""
        program = self.program
        if lacking := {x.name for x in program.inputs} - run.values.keys():
            known = run.hyperparameters | {program.step: step}
            known |= {f"given({x.name})": x.name not in lacking for x in program.inputs}
            known |= {
                x.name: run.values[x.name]
                for x in program.inputs
                if x.is_scalar and x.name not in lacking
            }
            if read := lacking & InputScan(program, run.constant, known).touched:
                raise NotGiven(f"the equations read `{min(read)}`, which was not given")

    def _called_for(self, run: "_Run") -> list[Stored]:
        known = dict(run.hyperparameters)
        deciding = [x for name, x in known.items() if name in self.terms.deciding]
        key = repr([run.p.shape, *deciding])
        if key not in self._scans:
            touched = Scan(self.program, run.constant, known).touched
            self._scans[key] = [state for state in self.states if state.name in touched]
        return self._scans[key]

    def _kept(self, p: Tensor, states: list[Stored]) -> dict[str, Tensor]:
        return {self.program.param: p} | {s.name: self.state[p][s.key] for s in states}

    def _store(self, run: "_Run", kept: dict[str, Tensor]) -> None:
        for name, tensor in kept.items():
            tensor.copy_(fitted(run.values[name], tensor.shape))
        for state in self.program.stored:
            if not isinstance(state.declared, State):
                self.shared[self.shared_key(state, run.group)] = run.values[state.name]

    @torch.no_grad()
    def call(self, name: str) -> None:
        """Runs the spec's method `name`."""
        body = next(m.body for m in self.program.methods if m.name == name)
        shared = dict(self.shared)
        for group in self.param_groups:
            for p in group["params"]:
                run, entry = _Run(self, group, p, shared), self.state[p]
                # Without states only the modes change, so the tensors are stand-ins.
                run.values |= {state.name: p.clone() for state in self.states}
                present = [state for state in self.states if state.key in entry]
                kept = self._kept(p, present) if entry else {}
                run.load(kept)
                list(run.block(body))
                self._store(run, kept)


class _Run:
    """The equations on one parameter. It yields at each reduction over parameters."""

    def __init__(
        self,
        owner: Reference,
        group: dict[str, Any],
        p: Tensor,
        shared: dict[str, Any] | None = None,
    ) -> None:
        self.owner, self.p, self.probe, self.group = owner, p, owner.probe, group
        program = owner.program
        self.hyperparameters = {h.name: group[h.name] for h in program.hyperparameters}
        self.values = self.hyperparameters | {program.param: p}
        self.values[SPARSE] = p.grad is not None and p.grad.is_sparse
        for state in program.stored if shared else ():
            if not isinstance(state.declared, State):
                self.values[state.name] = (
                    shared and shared[owner.shared_key(state, group)]
                )
        self.stored: dict[str, torch.Size] = {}
        self.old: dict[str, Any] = {}
        self.new: set[str] = set()
        self.statement: Any = None
        self.step = 0
        self.totals: dict[Site, Tensor] = {}

    def load(self, kept: dict[str, Tensor]) -> None:
        self.values |= {name: tensor.clone() for name, tensor in kept.items()}
        self.stored = {name: tensor.shape for name, tensor in kept.items()}
        self.old = dict(self.values)

    def constant(self, expr: Term, values: dict[str, Any] | None = None) -> Any:
        """An expression that has no reduction over parameters, unseen by the probe."""
        own, probe = self.values, self.probe
        self.values, self.probe = own if values is None else values, Probe()
        try:
            return self.value(expr)
        finally:
            self.values, self.probe = own, probe

    def allocated(self, state: Stored) -> Tensor:
        self.statement = Equation(state.name, state.init, state.position)
        shape = list(self.p.shape)
        kind = getattr(state.declared, "shape", None)
        if state.sizes is not None:
            shape = self.constant(term(state.sizes))
        elif kind == "scalar":
            shape = []
        elif kind is not None and len(shape) >= (back := 1 if kind == "row" else 2):
            shape[-back] = 1
        start = self._fitted(self.constant(term(state.init)), shape)
        dtype = self.owner.stored_dtype(state, self.values)
        return start.to(dtype).to(torch.float64, copy=True)

    def _fitted(self, value: Any, shape: Any) -> Tensor:
        try:
            return fitted(value, torch.Size(map(int, shape)))
        except (RuntimeError, ValueError, OverflowError):
            why = f"{_described(value)} does not broadcast to {tuple(shape)}"
            raise Misfit(self.statement, self.p, self.step, why) from None

    def block(self, block: Block) -> Waiting:
        for statement in block:
            self.statement, expr = statement, self.owner.terms[statement]
            if isinstance(statement, Check):
                continue
            self.probe.statement(self.p, expr.site)
            if isinstance(statement, Equation) and statement.target == SKIP:
                raise _Skipped
            value = yield from self._with_totals(expr)
            if isinstance(statement, Equation):
                self._assign(statement.target, value)
            elif isinstance(statement, Choice):
                self.probe.operands(self.p, expr.site, "if", [truth(value)])
                yield from self._choose(truth(value), statement)
            else:
                yield from self._repeat(statement, int(value))

    def _with_totals(self, expr: Term) -> Waiting:
        """The expression starts again each time that it has got a total."""
        while True:
            try:
                return self.value(expr)
            except _Total as stop:
                total = stop
            self.totals[total.reduction.site] = yield total

    def _assign(self, name: str, value: Any) -> None:
        """The parameter and the states keep their shapes: a smaller value fills them."""
        if name in self.stored:
            whole = self._fitted(value, self.stored[name])
            state = next((s for s in self.owner.states if s.name == name), None)
            has_own_shape = state and getattr(state.declared, "shape", None)
            is_tensor = isinstance(value, Tensor) and value.ndim
            value = value if has_own_shape and is_tensor else whole
        self.values[name] = value

    def _repeat(self, repeat: Repeat, count: int) -> Waiting:
        shadowed = self.values.get(repeat.index)
        for index in range(count):
            self.values[repeat.index] = index
            yield from self.block(repeat.body)
        self.values[repeat.index] = shadowed

    def _choose(self, test: Any, choice: Choice) -> Waiting:
        if isinstance(test, bool):
            yield from self.block(choice.then if test else choice.otherwise)
            return
        before, arms = self.values, []
        for block in (choice.then, choice.otherwise):
            self.values = dict(before)
            yield from self.block(block)
            arms.append(self.values)
        for name, other in arms[1].items():
            if arms[0].get(name, other) is not other:
                self.values[name] = self._apply("where", [test, arms[0][name], other])

    def value(self, expr: Term) -> Any:
        op, args, value, site, _, _ = expr
        if op == "symbol":
            return self.values[value]
        if op == "given":
            return self.values.get(f"given({value})", value in self.values)
        if op == "old":
            return self.old[args[0].value]
        if op == "constant":
            return value
        if op == "is_sparse":
            return self.values[SPARSE]
        if op == "first":
            return value in self.new
        if op == "numel" and self.step:  # Before the step, only the parameter is known.
            return (
                self.p.numel() if reference_math.number(self.value(value)).ndim else 1
            )
        if op in reference_math.FACTS:
            dtype = self.owner.nominal_dtype or self.p.dtype
            return reference_math.FACTS[op](self.p, dtype)
        if op == "where":
            test = truth(self.value(args[0]))
            self.probe.operands(self.p, site, op, [test])
            if isinstance(test, bool):
                return self.value(args[1 if test else 2])
            return self._apply(op, [test, *map(self.value, args[1:])])
        if op in ("logical_and", "logical_or") and self._lacks_an_input(args[1]):
            left = truth(self.value(args[0]))
            if left is (op == "logical_or"):
                return left
        operands = self.probe.operands(self.p, site, op, list(map(self.value, args)))
        if op in ("rand", "randn"):
            return self.probe.result(op, self._drawn(op, *operands))
        if op not in REDUCTIONS:
            return self.probe.result(op, self._apply(op, operands))
        dim, scope = (int(operands[1]), None) if operands[1:] else value
        if scope is None:
            result = reference_math.reduce(op, operands[0], dim, self.p.ndim)
            return self.probe.result(op, result)
        if site not in self.totals:
            raise _Total(expr, reference_math.number(operands[0]))
        return self.probe.result(op, self.totals[site])

    def _lacks_an_input(self, expr: Term) -> bool:
        inputs = self.owner.program.inputs
        return any(x.name in expr.needs and x.name not in self.values for x in inputs)

    def _drawn(self, op: str, sizes: Any, key: Any, call: float) -> Tensor:
        seed, position = self.hyperparameters[SEED], self.owner.positions[self.p]
        return drawn(
            op, sizes, seed, position, int(call), self.step if key is None else key
        )

    def _apply(self, op: str, operands: list[Any]) -> Any:
        if op in MATRIX and op not in ("eye", "concat"):
            # An arm may give a number in place of a tensor like the parameter.
            for index in range(2 if op in ("matmul", "take", "solve") else 1):
                operands[index] = reference_math.number(operands[index])
                if not operands[index].ndim and op != "cast":
                    operands[index] = operands[index].expand(self.p.shape)
        try:
            return reference_math.apply(op, operands)
        except (RuntimeError, ValueError, IndexError, OverflowError):
            shapes = " and ".join(map(_described, operands))
            why = f"`{op}` has no value for {shapes}"
            raise Misfit(self.statement, self.p, self.step, why) from None


def _described(value: Any) -> str:
    if isinstance(value, tuple):
        return f"the sizes ({', '.join(f'{size:g}' for size in value)})"
    return str(tuple(value.shape) if isinstance(value, Tensor) else value)
