"""The fused function: the single-tensor one, with its elementwise runs compiled.

A kernel sees flat tensors of a dynamic length, numbers as 0-d tensors, and switches as
bools. So only a switch or a dtype compiles it again. Reductions and matrix operations
stay with torch, between the kernels.
"""

import dataclasses
import itertools
from dataclasses import dataclass

from optgen.backends.code import Code, indented
from optgen.backends.inplace import OUTSIDE
from optgen.backends.names import Names, describe
from optgen.backends.plain import forms
from optgen.backends.plain.expressions import ExpressionWriter, call, method
from optgen.backends.plain.numbers import Numbers, literal
from optgen.backends.plain.statements import StatementWriter, without_echoes
from optgen.backends.plain.tidying import MAXIMIZE, reads, remarks
from optgen.ir.guards import atoms
from optgen.ir.nodes import (
    ONE,
    TRUE,
    Kind,
    Node,
    Type,
    make,
    postorder,
    tensor_args,
    with_args,
)
from optgen.ir.rewrites import rewritten
from optgen.ir.stages import is_literal
from optgen.ir.statements import (
    Body,
    Branch,
    Let,
    Note,
    Step,
    is_total,
    live_after_each,
    live_before,
    targets,
)

_FEWEST_OPERATIONS = 2
"""A shorter run gains nothing from being compiled."""
_LONGEST_NAME = 28


@dataclass(frozen=True)
class KernelSource:
    name: str
    arguments: list[str]
    lines: list[str]
    results: list[str]


def _stays_outside(node: Node) -> bool:
    """Whether a kernel must be given this value, as torch computes it from tensors."""
    if node.op in ("spread", "draw"):
        return node.op == "draw" or node.args[0].kind is Kind.SHAPED
    inside = postorder([node], tensor_args)
    return node.kind is Kind.SCALAR and any(n.kind > Kind.SCALAR for n in inside)


def _operations(body: Body) -> int:
    """About as many as the calls that eager code makes for `body`."""
    count = 0
    for step in body:
        if isinstance(step, Branch):
            count += _operations(step.then + step.otherwise)
        elif isinstance(step, Let):
            nodes = postorder([rewritten(step.value)], tensor_args)
            count += sum(n.kind is Kind.PARAM and n.op != "var" for n in nodes)
    return count


class FusedWriter(StatementWriter):
    def __init__(self, numbers: Numbers) -> None:
        super().__init__(numbers, lists=False)
        self.kernels: list[KernelSource] = []
        self._serial = itertools.count()

    def is_switch(self, test: Node) -> bool:
        return test is MAXIMIZE or self.algorithm.only_switches(test)

    def _fits_kernel(self, step: Step) -> bool:
        if isinstance(step, Note):
            return True
        if isinstance(step, Let):
            nodes = postorder([step.value], tensor_args)
            absent = [
                s.variable for s in self.algorithm.small_slots if s.exists is not TRUE
            ]
            outside = any(_stays_outside(node) or node in absent for node in nodes)
            return step.target.kind is Kind.PARAM and not outside
        # Unless the test is a switch, a kernel computes both arms, with their states.
        deciding = {
            atom for slot in self.algorithm.slots for atom in atoms(slot.exists)
        }
        tested = atoms(self.algorithm.guards.of(step.test))
        may_be_absent = not deciding.isdisjoint(tested) or not reads(
            (step,)
        ).isdisjoint(self.algorithm.tensor_inputs)
        can_choose = self.is_switch(step.test) or not may_be_absent
        return can_choose and all(map(self._fits_kernel, step.then + step.otherwise))

    def _split(self, step: Step) -> list[Step]:
        """`step`, after steps of their own for the parts that no kernel can compute."""
        if not isinstance(step, Let) or step.target.kind is not Kind.PARAM:
            return [step]
        parts: list[Step] = []

        def rest(node: Node) -> Node:
            if _stays_outside(node):
                hint = "term" if node.kind is Kind.PARAM else "scalar"
                name = f"{hint}#fused{next(self._serial)}"
                held = make("var", attr=(name, 0), kind=node.kind, type=node.type)
                parts.append(Let(held, node))
                return held
            return (
                with_args(node, map(rest, node.args))
                if node.kind is Kind.PARAM
                else node
            )

        if _stays_outside(step.value):
            return [step]
        value = rest(step.value)
        if not parts:
            return [step]
        return [
            *remarks(step.comments),
            *parts,
            dataclasses.replace(step, value=value, comments=()),
        ]

    def _depends(self, later: Body, earlier: Body) -> bool:
        def overlap(a: set[Node], b: set[Node]) -> bool:
            return bool(set(map(self.variable, a)) & set(map(self.variable, b)))

        written = targets(earlier)
        return overlap(reads(later), written) or overlap(
            targets(later), reads(earlier) | written
        )

    def _runs(self, body: Body) -> list[Body]:
        """Runs of steps that fit a kernel, and others. Those go first, where they may."""
        done: list[Body] = []
        run: Body = ()
        notes: Body = ()
        for step in itertools.chain.from_iterable(map(self._split, body)):
            unit, notes = (*notes, step), ()
            if isinstance(step, Note):
                notes = unit
            elif self._fits_kernel(step):
                run += unit
            else:
                # Only what prepares a kernel is worth moving out of the spec's order.
                stores = any(self.variable(x) in self.homes for x in targets(unit))
                if stores or is_total(step) or self._depends(unit, run):
                    done, run = [*done, run], ()
                done.append(unit)
        return [steps for steps in (*done, run + notes) if steps]

    def _body(self, body: Body, live: frozenset[Node]) -> None:
        runs = self._runs(body)
        for index, run in enumerate(runs):
            after = live_before(tuple(itertools.chain(*runs[index + 1 :])), live)
            fits = all(map(self._fits_kernel, run))
            if fits and _operations(run) >= _FEWEST_OPERATIONS:
                self._launch(run, after)
            else:
                super()._body(run, after)

    def _launch(self, run: Body, live: frozenset[Node]) -> None:
        def names(nodes: set[Node] | frozenset[Node]) -> list[str]:
            found = {self.variable(node) for node in nodes if node.kind is Kind.PARAM}
            stored = [self.variable(node) for node in self.tensors]
            return [name for name in stored if name in found] + sorted(
                found - set(stored)
            )

        changed = names(targets(run))
        written = [self.p, *(n for n in changed if n in self.homes and n != self.p)]
        results = [n for n in names(targets(run) & live) if n not in self.homes]
        read = [
            n for n in names(live_before(run, live & targets(run))) if n not in written
        ]
        for name in names(live_before(run, live)):
            if self.borrowed.get(name, frozenset()) & set(changed) & self.homes:
                self._bind(name, f"{name}.clone()")
                del self.borrowed[name]
        kernel = _KernelWriter(self, set(changed), bool(results))
        kernel.body(run, live)
        number = f"_{len(self.kernels) + 1}" if self.kernels else ""
        title = f"{self.traits.prefix}_kernel{number}"
        optional = {
            self.variable(variable)
            for variable, exists in self.algorithm.operands.items()
            if exists is not TRUE
        }
        arguments = [
            f"{n}: {'Any' if n in optional else 'Tensor'}" for n in written + read
        ]
        lines = without_echoes(kernel.lines)
        self.kernels.append(
            KernelSource(title, [*arguments, "given: Any"], lines, results)
        )
        given = [f"{name}={text}" for name, text in kernel.given.items()]
        launch = call(
            "_launch", title, f"[{', '.join(written)}]", f"[{', '.join(read)}]", *given
        )
        self.lines.append(
            f"[{', '.join(results)}] = {launch.text}" if results else launch.text
        )
        for name in results:
            # One that the kernel also reads may come back as it went in.
            roots = self.borrowed.pop(name, None)
            if name in read and roots:
                self.borrowed[name] = roots
            if len(results) > 1:  # Several results may be one tensor.
                self.borrowed[name] = self.borrowed.get(name, frozenset()) | OUTSIDE
        for known in (self.declared, self.bound, self.holding):
            known.update(results)


def _as_choice(branch: Branch) -> Let | None:
    """Arms that only set one variable, as one select."""
    match branch.then, branch.otherwise:
        case [Let() as a], [Let() as b] if a.target is b.target:
            value = make(
                "where",
                branch.test,
                a.value,
                b.value,
                kind=Kind.PARAM,
                type=a.target.type,
            )
            return Let(a.target, value, a.comments + b.comments)
    return None


def _last_target(run: Body, writer: FusedWriter) -> str:
    last = [step for step in run if not isinstance(step, Note)][-1]
    if isinstance(last, Let):
        return writer.variable(last.target)
    return _last_target(last.then or last.otherwise, writer)


class _KernelWriter(ExpressionWriter):
    """`given` has the code by which the caller computes each number and switch."""

    def __init__(self, caller: FusedWriter, changed: set[str], returns: bool) -> None:
        super().__init__(caller.algorithm, caller.names, caller.numbers)
        self.caller, self.returns = caller, returns
        self.dtype = f"{self.p}.dtype"
        self.given: dict[str, str] = {}
        self._given_names = Names(reserved=())
        self._changed = changed & caller.homes
        self._unwritten = set(self._changed)
        self._target = ""

    def form(self, node: Node) -> forms.Form:
        return forms.NUMBER if is_literal(node) else forms.LIKE_PARAM

    def constant(self, number: Code, dtype: str = "") -> Code:
        return Code(f"{self.p}.new_full((), {number.text})")

    def code(self, node: Node) -> Code:
        if node.kind is Kind.PARAM:
            return super().code(node)
        if is_literal(node):
            return literal(node)
        if node.type is not Type.BOOL:
            return self._argument(node, self.caller.code(node).text)
        value = self.caller.code(node).text
        if self.caller.form(node).is_number:
            value = f"1.0 if {self.caller.code(node).within(1)} else 0.0"
        return method(self._argument(node, value), "bool()")

    def _beside(self, operand: Node, user: Node) -> Code:
        return self.code(operand)

    def _as_tensor(self, node: Node, kind: Kind) -> Code:
        if is_literal(node):
            return call("torch.full_like", self.p, literal(node))
        return method(self.code(node), f"expand_as({self.p})")

    def _argument(self, node: Node, value: str) -> Code:
        hint = value if value.isidentifier() else self._hint(node)
        name = self._given_names.of(value, hint)
        self.given[name] = value
        return Code(f"given.{name}")

    def _hint(self, node: Node) -> str:
        if node is MAXIMIZE or node is ONE:
            return "one" if node is ONE else "maximize"
        named = {
            n: name for n, name in self.algorithm.host_names.items() if n.op != "const"
        }
        words = describe(node, named) if node.kind is Kind.HOST else ""
        too_long = node.type is not Type.BOOL and len(words) > _LONGEST_NAME
        if words not in ("", "factor", "condition") and not too_long:
            return words
        return (
            f"updates_{self._target}"
            if node.type is Type.BOOL
            else f"{self._target}_factor"
        )

    def body(
        self,
        body: Body,
        live: frozenset[Node],
        tests: tuple[tuple[Node, bool], ...] = (),
        kept: frozenset[Node] = frozenset(),
    ) -> None:
        """Where one of `tests` fails, the variables of `kept` must keep their values."""
        for step, after in zip(body, live_after_each(body, live), strict=True):
            if isinstance(step, Note):
                self.lines.append(f"# {step.equation}")
            elif isinstance(step, Let):
                self.lines += [f"# {comment}" for comment in step.comments]
                stays = (
                    step.target in kept or self.variable(step.target) in self._changed
                )
                self._let(step, tests if stays else ())
            elif self.caller.is_switch(step.test):
                self._switch(step, after, tests, kept)
            elif choice := _as_choice(step):
                self.body((choice,), after, tests, kept)
            else:
                needed = live_before(step.otherwise, after)
                self.body(step.then, after, (*tests, (step.test, True)), kept | needed)
                self.body(
                    step.otherwise, after, (*tests, (step.test, False)), kept | after
                )

    def _switch(
        self,
        branch: Branch,
        live: frozenset[Node],
        tests: tuple[tuple[Node, bool], ...],
        kept: frozenset[Node],
    ) -> None:
        self._target = _last_target((branch,), self.caller)
        name = self._argument(branch.test, self.numbers.boolean(branch.test).text).text
        outer, before, unwritten = self.lines, self._unwritten, set()
        for title, arm in ((f"if {name}:", branch.then), ("else:", branch.otherwise)):
            self.lines, self._unwritten = [], set(before)
            self.body(arm, live, tests, kept)
            unwritten |= self._unwritten
            if arm:
                outer += [
                    title if branch.then else f"if not {name}:",
                    *indented(self.lines),
                ]
        self.lines, self._unwritten = outer, unwritten

    def _let(self, let: Let, tests: tuple[tuple[Node, bool], ...]) -> None:
        self._target = target = self.variable(let.target)
        value = self.code(let.value)
        if tests:
            value = self._selected(tests, value, Code(target))
        elif value.text in self._unwritten:
            self.lines.append(
                "# Inductor would read a mere copy only after the tensor has changed."
            )
            value = Code(f"{value.text} * {self._argument(ONE, '1').text}", 6)
        elif let.value.op in ("var", "spread") and target not in self._changed:
            if self.returns or value.text in self._changed:
                value = method(value, "clone()")
        if target in self._changed:
            self.lines.append(f"{target}.copy_({value.text})")
            self._unwritten.discard(target)
        else:
            self.lines.append(f"{target} = {value.text}")

    def _selected(
        self, tests: tuple[tuple[Node, bool], ...], new: Code, old: Code
    ) -> Code:
        for test, holds in reversed(tests):
            arms = (new, old) if holds else (old, new)
            new = call("torch.where", self.code(test), *arms)
        return new
