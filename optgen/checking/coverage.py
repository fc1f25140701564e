"""What a run has reached: equations, the sides of tests, `Min` and `Max`, and states."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from optgen.checking.reference import Probe
from optgen.checking.reference_math import COMPARISONS, apply, is_number, number, truth
from optgen.checking.reference_terms import Site, Term, Terms
from optgen.errors import Position, SpecWarning
from optgen.language.printing import expression_text, statement_text
from optgen.language.program import (
    SKIP,
    Block,
    Check,
    Choice,
    Program,
    Repeat,
    assigned,
    statements,
)

TWO_SIDED = (*COMPARISONS, "Max", "Min")
_TESTS = ("if", "where", "logical_and", "logical_or")
_WATCHED = frozenset([*TWO_SIDED, *_TESTS, "remainder", "floor_divide", "sign"])


class Event(NamedTuple):
    site: Site
    op: str
    outcome: Any


class Watcher(Probe):
    """Notes events for each parameter. Beside those that are reported when they are
    missing, there are ties, near misses and the operands of `and` and `or`: a run that
    has them shows a comparison or a period that is off by one."""

    def __init__(self) -> None:
        self.events: dict[Tensor, set[Event]] = defaultdict(set)
        self.numbers: set[tuple[Site, float]] = set()
        """The hoisted operands of comparisons and remainders."""
        self._last: dict[Site, frozenset[Any]] = {}

    def statement(self, p: Tensor, site: Site) -> None:
        self.events[p].add(Event(site, "statement", "ran"))

    def operands(self, p: Tensor, site: Site, op: str, values: list[Any]) -> list[Any]:
        if op not in _WATCHED:
            return values
        if op not in _TESTS:
            self.numbers.update(
                ((*site, index), x) for index, x in enumerate(values) if is_number(x)
            )
        outcomes = _outcomes(op, values)
        if op in COMPARISONS:
            self._last[site] = frozenset(outcomes)
        elif op.startswith("logical_"):
            # A near miss on one side counts again for each answer of the other.
            for side, other in ((0, 1), (1, 0)):
                if isinstance(answer := truth(values[other]), bool):
                    outcomes.append((side, self._last.get((*site, side)), answer))
        for outcome in outcomes:
            self.events[p].add(Event(site, op, outcome))
        return values


def is_exhausted(term: Term, events: set[Event]) -> bool:
    """Whether a hoisted comparison, `Min` or `Max` has had every outcome that it can show."""
    outcomes: list[Any] = ["below", "above"]
    if term.op in COMPARISONS:
        outcomes += ["equal", 1, -1]
    return all(Event(term.site, term.op, each) in events for each in outcomes)


def _sides(test: Any) -> list[bool]:
    return [test] if isinstance(test, bool) else list(test.unique().tolist())


def _outcomes(op: str, values: list[Any]) -> list[Any]:
    if op in ("if", "where"):
        return _sides(values[0])
    if op in ("logical_and", "logical_or"):
        left, right = map(truth, values)
        return [(a, b) for a in _sides(left) for b in _sides(right)]
    if op == "sign":
        return ["zero"] if (number(values[0]) == 0).any() else []
    if op not in TWO_SIDED:
        return []
    if all(map(is_number, values)):
        a, b = values
        tests = {"below": a < b, "above": a > b, "equal": a == b}
        sides = [side for side, holds in tests.items() if holds]
        if op not in COMPARISONS or not 0 < abs(a - b) <= 1:
            return sides
        return [*sides, a - b if abs(a - b) == 1 else f"just {sides[0]}"]
    if not any(isinstance(x, Tensor) for x in values):
        return [values[0] == values[1]]
    a, b = map(number, values)
    tests = {"below": a < b, "above": a > b, "tie": a == b}
    return [side for side, test in tests.items() if test.any()]


class _Goal(NamedTuple):
    position: Position
    complaint: str
    met_by: set[Event]
    only_after: set[Event]
    """It is worth reporting only once one of these has happened."""


class Goals:
    """What must happen before a run has shown all of a spec."""

    def __init__(self, program: Program) -> None:
        self._terms = Terms.of(program)
        # A helper's or a constant loop's line stands several times, and counts once.
        self._goals: dict[tuple[Any, ...], _Goal] = {}
        self._tests: list[tuple[Term, Event, Event]] = []
        for body in (program.body, *(method.body for method in program.methods)):
            self._block(body)
        changed = {program.param: ("", program.position)}
        changed |= {s.name: (s.key, s.position) for s in program.stored}
        for name in assigned(tuple(statements(program))):
            if name in changed:
                key, position = changed[name]
                complaint = f"`{name}` never changed its value"
                self._add(name, position, complaint, {Event((), "moved", key)})

    def _add(
        self,
        name: Any,
        position: Position,
        complaint: str,
        met_by: set[Event],
        only_after: Iterable[Event] = (),
    ) -> None:
        new = _Goal(position, complaint, set(), set())
        goal = self._goals.setdefault((position, name), new)
        goal.met_by.update(met_by)
        goal.only_after.update(only_after)

    def _block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Check):
                continue
            root, position = self._terms[statement], statement.position
            if isinstance(statement, Choice):
                self._choice(statement, root)
            elif isinstance(statement, Repeat):
                self._block(statement.body)
            elif not statement.implied or statement.target.endswith((".return", SKIP)):
                complaint = f"`{statement_text(statement)}` was never reached"
                ran = Event(root.site, "statement", "ran")
                self._add("ran", position, complaint, {ran})
            for term in root.walk():
                if term.op == "where":
                    self._test(term.args[0], term.site, "where", position)
                elif term.op in ("Max", "Min") and term.expr.free_symbols:
                    self._extreme(term, position)

    def _choice(self, choice: Choice, test: Term) -> None:
        if (constant := _constant_side(test)) is not None:
            self._block(choice.then if constant else choice.otherwise)
            return
        arms = {True: choice.then, False: choice.otherwise}
        # An arm's equations speak for its side.
        sides = [
            side
            for side, arm in arms.items()
            if choice.elementwise or not assigned(arm)
        ]
        if assigned((choice,)):
            self._test(test, test.site, "if", choice.position, sides)
        self._block(choice.then + choice.otherwise)

    def _test(
        self,
        test: Term,
        site: Site,
        op: str,
        position: Position,
        sides: Iterable[bool] = (True, False),
    ) -> None:
        self._tests.append((test, Event(site, op, True), Event(site, op, False)))
        for side in sides if test.expr.free_symbols else ():
            complaint = f"`{expression_text(test.expr)}` was never {str(side).lower()}"
            met, other = ({Event(site, op, each)} for each in (side, not side))
            self._add((site[1:], op, side), position, complaint, met, other)

    def _extreme(self, term: Term, position: Position) -> None:
        op, site, text = term.op, term.site, expression_text(term.expr)
        wins = ("above", "below") if op == "Max" else ("below", "above")
        self._tests.append((term, Event(site, op, "above"), Event(site, op, "below")))
        reached = {Event(site, op, each) for each in (*wins, "tie")}
        for arg, side in zip(term.args, wins, strict=True):
            complaint = f"`{text}` never took `{expression_text(arg.expr)}`"
            met = {Event(site, op, side), Event(site, op, "equal")}
            self._add((site[1:], op, side), position, complaint, met, reached)

    def one_sided(self, events: set[Event]) -> list[tuple[Site, Term]]:
        """Each test, `Min` and `Max` that has shown one of its sides only, and its place."""
        return [
            (a.site, test)
            for test, a, b in self._tests
            if (a in events) != (b in events)
        ]

    def missed(self, events: set[Event]) -> list[SpecWarning]:
        return [
            SpecWarning(goal.complaint, goal.position)
            for goal in self._goals.values()
            if events.isdisjoint(goal.met_by)
            and (not goal.only_after or not events.isdisjoint(goal.only_after))
        ]


def _constant_side(test: Term) -> bool | None:
    """The answer of a test on constants, as where a patch has replaced a name by 0."""
    if test.op == "constant":
        return bool(test.value)
    if test.op in COMPARISONS and all(arg.op == "constant" for arg in test.args):
        return bool(apply(test.op, [arg.value for arg in test.args]))
    sides = [_constant_side(arg) for arg in test.args]
    return False if test.op == "logical_and" and False in sides else None
