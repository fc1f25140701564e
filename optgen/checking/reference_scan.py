"""What is known before a step: which states it calls for, and which asserts fail."""

from collections.abc import Callable
from typing import Any

from optgen.checking.reference_terms import Term, Terms
from optgen.language.program import (
    Block,
    Check,
    Choice,
    Equation,
    Program,
    Repeat,
    assigned,
)

Names = dict[str, Any]


class Scan:
    """Goes through every arm that the hyperparameters and the shape do not rule out.

    A state exists if it is among the names that those arms have `touched`.
    """

    def __init__(
        self,
        program: Program,
        evaluate: Callable[[Term, Names], Any],
        known: Names,
        asserts: bool = False,
    ) -> None:
        self.asserts = asserts
        self.failed: list[Check | Equation] = []
        self.terms, self.evaluate = Terms.of(program), evaluate
        self.stored = {state.name for state in program.stored} | {program.param}
        self.stored |= {x.name for x in program.inputs if x.name not in known}
        self.touched: set[str] = set()
        self._block(program.body, known)

    def _answer(self, test: Term, names: Names) -> bool | None:
        if test.needs <= names.keys():
            return bool(self.evaluate(test, names))
        if not test.op.startswith("logical_"):
            return None
        answers = [self._answer(arg, names) for arg in test.args]
        if test.op == "logical_not":
            return None if answers[0] is None else not answers[0]
        decisive = test.op == "logical_or"
        return decisive if decisive in answers else None

    def _visit(self, term: Term, names: Names) -> None:
        args = term.args
        if term.op == "symbol":
            self.touched.add(term.value)
        elif term.op == "where" and (taken := self._answer(args[0], names)) is not None:
            args = (args[1 if taken else 2],)
        for arg in args:
            if not arg.needs.isdisjoint(self.stored):
                self._visit(arg, names)

    def _block(self, block: Block, names: Names) -> None:
        for statement in block:
            term = self.terms[statement]
            if isinstance(statement, Check):
                if self.asserts and self._answer(term, names) is False:
                    self.failed.append(statement)
            elif isinstance(statement, Equation):
                if self.asserts and self._cannot_unpack(term, names):
                    self.failed.append(statement)
                self._equation(statement.target, term, names)
            elif isinstance(statement, Repeat):
                self._either_way(statement, names)
            elif (taken := self._answer(term, names)) is None:
                self._either_way(statement, names)
            else:
                self._block(statement.then if taken else statement.otherwise, names)

    def _cannot_unpack(self, value: Term, names: Names) -> bool:
        """`rows, columns = shape(p)` asserts the number of dimensions."""
        if value.op != "item" or len(value.args) < 3 or not value.needs <= names.keys():
            return False
        whole, _, count = (self.evaluate(arg, names) for arg in value.args)
        return isinstance(whole, tuple) and len(whole) != count

    def _equation(self, target: str, value: Term, names: Names) -> None:
        self.touched.add(target)
        if target not in self.stored and value.needs <= names.keys():
            names[target] = self.evaluate(value, names)
        else:
            self._visit(value, names)
            names.pop(target, None)

    def _either_way(self, statement: Choice | Repeat, names: Names) -> None:
        self._visit(self.terms[statement], names)
        unsure = assigned((statement,))
        if isinstance(statement, Choice):
            self._block(statement.then, dict(names))
            self._block(statement.otherwise, dict(names))
        else:
            changing = {*unsure, statement.index}
            steady = {name: x for name, x in names.items() if name not in changing}
            self._block(statement.body, steady)
        for name in unsure:
            names.pop(name, None)


class InputScan(Scan):
    """Its tests and asserts touch what they read too, from left to right. A test with
    a tensor in it may go either way, unless it begins by asking for an input."""

    def __init__(
        self, program: Program, evaluate: Callable[[Term, Names], Any], known: Names
    ) -> None:
        super().__init__(program, evaluate, known, asserts=True)

    def _answer(self, test: Term, names: Names) -> bool | None:
        if test.op in ("logical_and", "logical_or"):
            left, decisive = self._answer(test.args[0], names), test.op == "logical_or"
            if left is not decisive:
                self._answer(test.args[1], names)
            elif any(each.op == "given" for each in test.args[0].walk()):
                return left
        else:
            self._visit(test, names)
        return bool(self.evaluate(test, names)) if test.needs <= names.keys() else None

    def _visit(self, term: Term, names: Names) -> None:
        if term.op in ("logical_and", "logical_or"):
            self._answer(term, names)
        else:
            super()._visit(term, names)
