"""Lowers SymPy statements to IR statements. This is where SymPy ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from sympy import Expr, S, Symbol

from optgen.errors import SpecError
from optgen.ir import build, uneven
from optgen.ir.dataflow import Flow
from optgen.ir.guards import condition
from optgen.ir.lower_expressions import ExpressionLowering, after_given, is_given
from optgen.ir.nodes import (
    FALSE,
    TRUE,
    Kind,
    Loop,
    Node,
    Type,
    make,
    postorder,
    transform,
)
from optgen.ir.statements import Branch, Let, Note, Origin, Step
from optgen.language.expressions import python_value, split
from optgen.language.printing import (
    REDUCTIONS,
    display_name,
    expression_text,
    statement_text,
)
from optgen.language.program import (
    SKIP,
    Block,
    Check,
    Choice,
    Equation,
    Repeat,
    Statement,
    assigned,
    calls_in,
    read,
    walk,
)


class _Arm(NamedTuple):
    env: dict[str, Node]
    body: list[Step]
    singles: dict[Node, Node]
    path: Node


def _has_totals(choice: Choice) -> bool:
    """Such an arm cannot stand twice, as all parameters must wait at one place."""
    calls = map(split, calls_in(walk(choice.then + choice.otherwise)))
    return any(op in REDUCTIONS and python_value(args[2]) for op, args in calls)


class Lowering(ExpressionLowering):
    """Runs statements on nodes."""

    def run_whole(self, block: Block) -> None:
        """Runs a step or a method, from the values that it finds."""
        self._keep_old_values(block)
        skips = [i for i, s in enumerate(block, 1) if SKIP in assigned((s,))]
        doubtful, rest = block[: max(skips, default=0)], block[max(skips, default=0) :]
        # Until the step is sure to be taken, its results stay out of the stored tensors.
        stored = [
            x for x in assigned(doubtful) if x in (*self.stored, self.program.param)
        ]
        self._arm = next(self._serial) if stored else 0
        self.run(doubtful)
        self._arm = 0
        for name in stored:
            home, value = self.inputs[name], self.env[name]
            if home.kind > Kind.HOST:
                store, used = Let(home, value), condition(self.uses.get(name, TRUE))
                self.body.append(store if used is TRUE else Branch(used, (store,), ()))
                self.env[name] = home
        self.run(rest)

    def _keep_old_values(self, block: Block) -> None:
        calls = map(split, calls_in(walk(block)))
        wanted = {str(args[0]) for op, args in calls if op == "old"}
        for name in (x for x in (self.program.param, *self.stored) if x in wanted):
            value = kept = self.inputs[name]
            if value.kind > Kind.HOST:
                attr = (f"old_{name}", next(self._serial))
                kept = make("var", attr=attr, kind=value.kind)
                self._note_rank(kept, value)
                self.body.append(Let(kept, value))
            self.env[f"old#{name}"] = kept

    def _skip(self) -> None:
        if self._loops or self._active.kind > Kind.SCALAR:
            raise SpecError(
                "`skip()` needs one answer for the whole parameter, outside any counted loop"
            )
        self._total("skip", "parameter", build.number(self._active))
        if self._active is TRUE:
            self._skipped = self.guards.either(self._skipped, self._path)

    def run(self, block: Block) -> None:
        for statement in block:
            self._at(statement)
            try:
                match statement:
                    case Equation(target=target) if target == SKIP:
                        self._skip()
                    case Equation():
                        self._equation(statement)
                    case Choice():
                        self._choice(statement)
                    case Repeat():
                        self._repeat(statement)
                    case Check():
                        self._check(statement)
            except SpecError as error:
                raise error.at(statement.position) from None

    def _at(self, statement: Statement) -> None:
        self.position, self.equation = statement.position, statement_text(statement)

    def assign(self, name: str, value: Node, *comments: str) -> None:
        super().assign(name, value, *comments)
        # The number that a raw value is converted to takes that value's name.
        if value.op in ("item", "where") and self.host_names.get(value) == name:
            with suppress(SpecError):
                if value.type is Type.RAW:
                    self.host_names.setdefault(build.number(value), name)

    def _equation(self, equation: Equation) -> None:
        name, text = equation.target, self.equation
        self.assign(name, self.value(equation.value), text)
        value = self.env[name]
        for_asserts = value.kind is Kind.HOST and any(
            node.op in ("option", "is_tensor") for node in postorder([value])
        )
        if value.type is not Type.RAW and not for_asserts:
            self._note(value, display_name(name), equation.rounds)

    def _note(self, value: Node, name: str = "", rounds: tuple[int, ...] = ()) -> None:
        self.body.append(
            Note(name, self.equation, value, self._active, self._path, rounds)
        )

    def _total(self, op: str, scope: str, share: Node) -> Node:
        self._note(total := super()._total(op, scope, share))
        return total

    @contextmanager
    def _inside(self, test: Node) -> Iterator[_Arm]:
        """Lowers one arm of an `if` apart from the other."""
        outer = self.env, self.body, self.singles, self._path, self._active, self._arm
        self.env, self.body, self.singles = dict(self.env), [], dict(self.singles)
        if test.kind is Kind.HOST:
            self._path = self.guards.both(self._path, self.guards.of(test))
        else:
            self._active = build.elementwise("logical_and", self._active, test)
            self._arm = next(self._serial)
        yield _Arm(self.env, self.body, self.singles, self._path)
        self.env, self.body, self.singles, self._path, self._active, self._arm = outer

    def _choice(self, choice: Choice) -> None:
        if (parts := after_given(choice.test)) and not _has_totals(choice):
            op, first, rest = parts
            inner = (replace(choice, test=rest),)
            if op == "logical_and":
                return self._choice(replace(choice, test=first, then=inner))
            return self._choice(replace(choice, test=first, otherwise=inner))
        test = build.truth(self.value(choice.test))
        if test.kind >= Kind.SHAPED and not choice.elementwise:
            raise SpecError(
                "an `if` needs one answer for the whole parameter; to choose element "
                "by element, write `x = a if test else b`"
            )
        test = self._held(test, "test")
        with self._inside(test) as then:
            self.run(choice.then)
        with self._inside(build.negated(test)) as otherwise:
            self.run(choice.otherwise)
        self._at(choice)
        self._merge(test, then, otherwise)

    def _merge(self, test: Node, then: _Arm, otherwise: _Arm) -> None:
        if test.kind > Kind.HOST:
            self.body += then.body + otherwise.body
        for name, value in then.env.items():
            if name in otherwise.env:
                self._join(name, test, value, otherwise.env[name], (then, otherwise))
        if test.op == "const":
            self.body += then.body if test.attr else otherwise.body
        elif test.kind is Kind.HOST:
            self.body.append(Branch(test, tuple(then.body), tuple(otherwise.body)))

    def _join(
        self, name: str, test: Node, a: Node, b: Node, arms: tuple[_Arm, _Arm]
    ) -> None:
        """Gives `name` the value `a` where `test` holds, and `b` elsewhere."""
        hoisted = max(test.kind, a.kind, b.kind) is Kind.HOST
        if a.op == b.op == "tuple" and len(a.args) == len(b.args) and not hoisted:
            parts = []
            for x, y in zip(a.args, b.args, strict=True):
                self._join(part := f"{name}#{next(self._serial)}", test, x, y, arms)
                parts.append(self.env.pop(part))
            self.env[name] = make("tuple", *parts, type=Type.RAW)
        elif a is b:
            self.env[name] = a
            self._join_singles(a, test, a, b, arms)
        elif hoisted:
            self.assign(name, build.where(test, a, b))
        elif test.kind > Kind.HOST:
            singles = arms[0].singles | arms[1].singles
            self._assign_where_used(name, self._chosen(test, a, b, singles))
        else:
            a, b = build.same_type(a, b)
            kind = build.merged_kind(a, b)
            self.env[name] = merged = self._variable(name, kind, a.type)
            self._join_singles(merged, test, a, b, arms)
            self._note_rank(merged, make("where", test, a, b, kind=kind))
            for value, arm in zip((a, b), arms, strict=True):
                if value is not merged:
                    origin = Origin(self.equation, arm.path)
                    arm.body.append(Let(merged, build.convert(value, kind), (), origin))

    def _assign_where_used(self, name: str, value: Node) -> None:
        """A choice by tensors calls for no state that switches in its arms rule out."""
        guards, used = self.guards, self.uses.get(name, TRUE)
        if guards.both(self._path, guards.negate(used)) is FALSE:
            return self.assign(name, value)
        test = condition(used)
        with self._inside(test) as then:
            self.assign(name, value)
        with self._inside(build.negated(test)) as otherwise:
            pass
        self._merge(test, then, otherwise)

    def _join_singles(
        self, merged: Node, test: Node, a: Node, b: Node, arms: tuple[_Arm, _Arm]
    ) -> None:
        if merged.kind > Kind.SCALAR:
            name = f"single#{next(self._serial)}"
            a = uneven.is_single(a, arms[0].singles)
            b = uneven.is_single(b, arms[1].singles)
            if a is b or max(a.kind, b.kind) is Kind.HOST:
                self.singles[merged] = uneven.either_single(test, a, b)
            else:
                self._join(name, test, a, b, arms)
                self.singles[merged] = self.env.pop(name)

    def _conditional(self, test: Node, arms: tuple[Expr, ...]) -> Node:
        if test.kind > Kind.HOST:
            outer, self._active = self._active, test
            a, b = map(self.value, arms)
            self._active = outer
            return self._chosen(test, a, b, self.singles)
        # This becomes a branch, so the arm not taken costs nothing and needs no state.
        name = f"choice#{next(self._serial)}"
        with self._inside(test) as then:
            a = self.value(arms[0])
        with self._inside(build.negated(test)) as otherwise:
            b = self.value(arms[1])
        if a.kind is b.kind is Kind.HOST:
            return build.where(test, a, b)
        self._merge(
            test, then._replace(env={name: a}), otherwise._replace(env={name: b})
        )
        return self.env.pop(name)

    def _repeat(self, repeat: Repeat) -> None:
        count = build.number(self.value(repeat.count))
        if count.kind > Kind.HOST:
            raise SpecError(
                "a loop's count must follow from the hyperparameters and shapes"
            )
        if repeat.index in (*self.stored, self.program.param):
            raise SpecError(f"`{repeat.index}` is stored, so it cannot count a loop")
        carried = [
            n for n in assigned(repeat.body) if n in self.env and n != repeat.index
        ]
        names = read(repeat.body)
        free = sorted(
            n
            for n in (names | {f"old#{x}" for x in names}) - {*carried, repeat.index}
            if n in self.env and self.env[n].kind > Kind.HOST
        )
        outer = {n: self._for_loop(build.number(self.env[n])) for n in carried}
        outer |= {n: self._for_loop(self._or_zero(n)) for n in free}
        while True:
            loop = self._loop_body(repeat, count, outer, len(carried))
            grown = [
                n
                for n, c, r in zip(carried, loop.carried, loop.results, strict=True)
                if r.kind > c.kind
            ]
            if not grown:
                break
            outer |= {n: build.convert(outer[n], Kind.SHAPED) for n in grown}
        self._at(repeat)
        node = make(
            "loop", count, *outer.values(), attr=loop, kind=Kind.SHAPED, type=Type.RAW
        )
        results = self._held(node, "loop")
        self._note(results)
        for index, name in enumerate(carried):
            self.assign(
                name, make("result", results, attr=index, kind=loop.carried[index].kind)
            )
            self._note_rank(self.env[name], loop.results[index])

    def _or_zero(self, name: str) -> Node:
        """An input that was not given still needs a value to enter a loop with."""
        if name not in self.passed:
            return self.env[name]
        return self._conditional(is_given(self.passed[name]), (Symbol(name), S.Zero))

    def _for_loop(self, value: Node) -> Node:
        """In a counted loop, every tensor has a shape of its own."""
        value = uneven.in_own_shape(value, self.singles)
        return build.convert(value, min(value.kind, Kind.SHAPED))

    def _loop_body(
        self, repeat: Repeat, count: Node, outer: dict[str, Node], carried: int
    ) -> Loop:
        before = self.env, self.body, self._arm
        self.env, self.body, self._arm = dict(self.env), [], next(self._serial)
        for name, value in outer.items():
            self.env[name] = self._variable(
                name, max(value.kind, Kind.SCALAR), value.type
            )
            self._note_rank(self.env[name], value)
            self._indices.assign(self.env[name], value)
        index = self.env[repeat.index] = self._variable(
            repeat.index, Kind.SCALAR, Type.NUMBER
        )
        holders = tuple(self.env[name] for name in outer)
        self._indices.start(index, count)
        self._loops += 1
        self.run(repeat.body)
        self._loops -= 1
        flow = Flow().run(tuple(self.body))
        finals = (
            uneven.in_own_shape(build.number(self.env[name]), self.singles)
            for name in outer
        )
        results = tuple(
            build.convert(flow.value(final), holder.kind)
            for holder, final in zip(holders[:carried], finals, strict=False)
        )
        self.env, self.body, self._arm = before
        # A test around the loop is out of its body's reach. The loop's own note has it.
        notes = tuple(
            replace(note, active=transform(note.active, self._without_active))
            for note in flow.watched
        )
        return Loop(
            index, holders[:carried], holders[carried:], results, flow.origins, notes
        )

    def _without_active(self, node: Node) -> Node:
        if node.op == "logical_and" and node.args[0] is TRUE:
            return node.args[1]
        return TRUE if node is self._active else node

    def _check(self, check: Check) -> None:
        message = tuple(
            p if isinstance(p, str) else self.value(p) for p in check.message
        )
        self._require(
            build.truth(self.value(check.test)), expression_text(check.test), message
        )
