"""Lowers SymPy statements to IR statements. This is where SymPy ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from sympy import Expr

from optgen.errors import SpecError
from optgen.ir import build
from optgen.ir.dataflow import Flow
from optgen.ir.lower_expressions import ExpressionLowering
from optgen.ir.nodes import Kind, Loop, Node, Type, make, postorder
from optgen.ir.statements import Branch, Let, Note, Step
from optgen.language.printing import (
    display_name,
    equation_text,
    expression_text,
)
from optgen.language.program import (
    Block,
    Check,
    Choice,
    Equation,
    Repeat,
    assigned,
    read,
)


class Lowering(ExpressionLowering):
    """Runs statements on nodes."""

    def run(self, block: Block) -> None:
        for statement in block:
            self.position = statement.position
            try:
                match statement:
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

    def _equation(self, equation: Equation) -> None:
        name, text = equation.target, equation_text(equation)
        self.assign(name, self.value(equation.value), text)
        value = self.env[name]
        if value.op in ("hyper", "item") and not any(
            n.op == "tuple" for n in postorder([value])
        ):
            self.host_names.setdefault(make("number", value), name)
        for_asserts = value.kind is Kind.HOST and any(
            node.op in ("option", "is_tensor") for node in postorder([value])
        )
        if value.type is not Type.RAW and not self._loops and not for_asserts:
            self.body.append(
                Note(display_name(name), text, value, self._active, self._path)
            )

    @contextmanager
    def _inside(self, test: Node) -> Iterator[list[Step]]:
        """Lowers one arm of an `if` apart from the other."""
        outer = self.env, self.body, self._path, self._active, self._arm
        self.env, self.body = dict(self.env), []
        if test.kind is Kind.HOST:
            self._path = self.guards.both(self._path, self.guards.of(test))
        else:
            self._active = build.elementwise("logical_and", self._active, test)
            self._arm = next(self._serial)
        yield self.body
        self.env, self.body, self._path, self._active, self._arm = outer

    def _choice(self, choice: Choice) -> None:
        test = build.truth(self.value(choice.test))
        if test.kind >= Kind.SHAPED and not choice.elementwise:
            raise SpecError(
                "an `if` needs one answer for the whole parameter; to choose element "
                "by element, write `x = a if test else b`"
            )
        test = self._held(test, "test")
        arms = []
        for holds, block in (
            (test, choice.then),
            (build.elementwise("logical_not", test), choice.otherwise),
        ):
            with self._inside(holds) as body:
                self.run(block)
                arms.append((self.env, body))
        self.position = choice.position
        self._merge(test, *arms)

    def _merge(
        self,
        test: Node,
        then: tuple[dict[str, Node], list[Step]],
        otherwise: tuple[dict[str, Node], list[Step]],
    ) -> None:
        pairs = {
            name: (value, otherwise[0][name])
            for name, value in then[0].items()
            if name in otherwise[0]
        }
        if test.kind > Kind.HOST:
            self.body += then[1] + otherwise[1]
        for name, (a, b) in pairs.items():
            self._join(name, test, a, b, (then[1], otherwise[1]))
        if test.op == "const":
            self.body += then[1] if test.attr else otherwise[1]
        elif test.kind is Kind.HOST:
            self.body.append(Branch(test, tuple(then[1]), tuple(otherwise[1])))

    def _join(
        self, name: str, test: Node, a: Node, b: Node, arms: tuple[list[Step], ...]
    ) -> None:
        """Gives `name` the value `a` where `test` holds, and `b` elsewhere."""
        hoisted = max(test.kind, a.kind, b.kind) is Kind.HOST
        if a is b:
            self.env[name] = a
        elif a.op == b.op == "tuple" and len(a.args) == len(b.args) and not hoisted:
            parts = []
            for x, y in zip(a.args, b.args, strict=True):
                self._join(part := f"{name}#{next(self._serial)}", test, x, y, arms)
                parts.append(self.env.pop(part))
            self.env[name] = make("tuple", *parts, type=Type.RAW)
        elif test.kind > Kind.HOST or hoisted:
            self.assign(name, build.where(test, a, b))
        else:
            a, b = build.same_type(a, b)
            kind = build.merged_kind(a, b)
            self.env[name] = merged = self._variable(name, kind, a.type)
            for value, body in zip((a, b), arms, strict=True):
                if value is not merged:
                    body.append(Let(merged, build.convert(value, kind)))

    def _conditional(self, test: Node, arms: tuple[Expr, ...]) -> Node:
        if test.kind > Kind.HOST:
            outer, self._active = self._active, test
            values = list(map(self.value, arms))
            self._active = outer
            return build.where(test, *values)
        # As a branch, so that the arm not taken costs nothing and calls for no state.
        name = f"choice#{next(self._serial)}"
        lowered = []
        for holds, arm in zip(
            (test, build.elementwise("logical_not", test)), arms, strict=True
        ):
            with self._inside(holds) as body:
                lowered.append(({name: self.value(arm)}, body))
        values = [env[name] for env, _ in lowered]
        if all(value.kind is Kind.HOST for value in values):
            return build.where(test, *values)
        self._merge(test, *lowered)
        return self.env.pop(name)

    def _repeat(self, repeat: Repeat) -> None:
        count = build.number(self.value(repeat.count))
        if count.kind > Kind.HOST:
            raise SpecError(
                "a loop's count must follow from the hyperparameters and shapes"
            )
        carried = [
            n for n in assigned(repeat.body) if n in self.env and n != repeat.index
        ]
        free = sorted(
            n
            for n in read(repeat.body) - {*carried, repeat.index}
            if n in self.env and self.env[n].kind > Kind.HOST
        )
        outer = {n: self._as_carried(self.env[n]) for n in carried}
        outer |= {
            n: build.convert(self.env[n], min(self.env[n].kind, Kind.SHAPED))
            for n in free
        }
        while True:
            loop = self._loop_body(repeat, outer, len(carried))
            grown = [
                n
                for n, c, r in zip(carried, loop.carried, loop.results, strict=True)
                if r.kind > c.kind
            ]
            if not grown:
                break
            outer |= {n: build.convert(outer[n], Kind.SHAPED) for n in grown}
        self.position = repeat.position
        node = make(
            "loop", count, *outer.values(), attr=loop, kind=Kind.SHAPED, type=Type.RAW
        )
        results = self._held(node, "loop")
        for index, name in enumerate(carried):
            self.assign(
                name, make("result", results, attr=index, kind=loop.carried[index].kind)
            )

    @staticmethod
    def _as_carried(value: Node) -> Node:
        return build.convert(build.number(value), min(value.kind, Kind.SHAPED))

    def _loop_body(self, repeat: Repeat, outer: dict[str, Node], carried: int) -> Loop:
        before = self.env, self.body, self._arm
        self.env, self.body, self._arm = dict(self.env), [], next(self._serial)
        for name, value in outer.items():
            self.env[name] = self._variable(
                name, max(value.kind, Kind.SCALAR), value.type
            )
        index = self.env[repeat.index] = self._variable(
            repeat.index, Kind.SCALAR, Type.NUMBER
        )
        holders = tuple(self.env[name] for name in outer)
        self._loops += 1
        self.run(repeat.body)
        self._loops -= 1
        flow = Flow().run(tuple(self.body))
        results = tuple(
            build.convert(flow.value(build.number(self.env[name])), holder.kind)
            for name, holder in zip(outer, holders[:carried], strict=False)
        )
        self.env, self.body, self._arm = before
        return Loop(index, holders[:carried], holders[carried:], results)

    def _check(self, check: Check) -> None:
        message = tuple(
            p if isinstance(p, str) else self.value(p) for p in check.message
        )
        self._require(
            build.truth(self.value(check.test)), expression_text(check.test), message
        )
