"""Takes out the branches that settings rule out, and the equations that nothing reads."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
from sympy import Expr

from optgen import limits
from optgen.explaining.folding import UNKNOWN, Folder, Knowledge
from optgen.explaining.kinds import kinds_of_program
from optgen.explaining.outline import is_holder
from optgen.explaining.trees import (
    WHOLE,
    is_atom,
    is_constant,
    names,
    negated,
    op_of,
    parts,
)
from optgen.language.expressions import call
from optgen.language.liveness import stored_names
from optgen.language.printing import is_unpacked
from optgen.language.program import (
    SEED,
    SKIP,
    Block,
    Check,
    Choice,
    Equation,
    Program,
    Repeat,
    Statement,
    assigned,
    read,
    rewritten,
    walk,
)


@dataclass
class Pruner:
    folder: Folder
    stored: Collection[str]
    """A value that is assigned to one of these takes its shape, and so is no mere copy."""
    refused: list[Check] = field(default_factory=list)
    """The asserts that fail, whatever the values that are not known."""

    def block(
        self, block: Block, known: Knowledge, is_sure: bool = True
    ) -> tuple[Block, Knowledge]:
        """The block without its asserts, and what is known after it."""
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Check):
                if is_sure and not self.folder.folded(statement.test, known, True)[1]:
                    self.refused.append(statement)
                continue
            if isinstance(statement, Equation):
                found, known = self._equation(statement, known)
            elif isinstance(statement, Choice):
                found, known = self._choice(statement, known, is_sure)
            else:
                found, known = self._repeat(statement, known)
            result += found
        return tuple(result), known

    def _equation(
        self, equation: Equation, known: Knowledge
    ) -> tuple[Block, Knowledge]:
        target = equation.target
        expr, value = self.folder.folded(equation.value, known)
        if expr == sympy.Symbol(target):
            return (), known
        known = known.without([target])
        if target not in self.stored:
            if value is not UNKNOWN:
                known.values[target] = value
            if _is_mere_copy(equation, expr):
                known.copies[target] = expr
        whole = (
            equation.whole if op_of(expr) == "item" and expr == equation.value else None
        )
        return (replace(equation, value=expr, whole=whole),), known

    def _choice(
        self, choice: Choice, known: Knowledge, is_sure: bool
    ) -> tuple[Block, Knowledge]:
        test, answer = self.folder.folded(choice.test, known, True)
        if answer is not UNKNOWN:
            return self.block(
                choice.then if answer else choice.otherwise, known, is_sure
            )
        then, after_then = self.block(choice.then, known, False)
        otherwise, after_otherwise = self.block(choice.otherwise, known, False)
        return _branched(choice, test, then, otherwise), after_then.shared_with(
            after_otherwise
        )

    def _repeat(self, repeat: Repeat, known: Knowledge) -> tuple[Block, Knowledge]:
        count, value = self.folder.folded(repeat.count, known)
        if isinstance(value, int | float) and value < 1:
            return (), known
        known = known.without([*assigned(repeat.body), *indices((repeat,))])
        body, _ = self.block(repeat.body, known, False)
        return (replace(repeat, count=count, body=body),) if body else (), known


def indices(block: Block) -> Iterator[str]:
    return (each.index for each in walk(block) if isinstance(each, Repeat))


def _is_mere_copy(equation: Equation, value: Expr) -> bool:
    """A constant that its writer has named keeps its name, as does an unpacked part."""
    if not is_atom(value) or equation.target in names(value):
        return False
    if is_constant(value):
        return equation.implied
    if op_of(value) not in ("symbol", "tuple") and WHOLE.name not in names(value):
        return False  # As text, `shape(p)[0]` is longer than its name.
    return is_holder(equation.target) or not any(map(is_holder, names(value)))


def _branched(choice: Choice, test: Expr, then: Block, otherwise: Block) -> Block:
    if otherwise and not then:
        test, then, otherwise = negated(test), otherwise, ()
    return (replace(choice, test=test, then=then, otherwise=otherwise),) if then else ()


def needed(block: Block, live: set[str]) -> tuple[Block, set[str]]:
    """What of `block` leads to the names that are `live` after it, and what that reads."""
    result: list[Statement] = []
    for statement in reversed(block):
        if isinstance(statement, Equation):
            if statement.target in live or statement.target == SKIP:
                live = live - {statement.target} | {*names(statement.value)}
                result.append(statement)
        elif isinstance(statement, Choice):
            then, for_then = needed(statement.then, live)
            otherwise, for_otherwise = needed(statement.otherwise, live)
            if kept := _branched(statement, statement.test, then, otherwise):
                live = for_then | for_otherwise | {*names(statement.test)}
                result += kept
        elif isinstance(statement, Repeat):
            body, more = needed(statement.body, live)
            while not more - {statement.index} <= live:
                live = live | more - {statement.index}
                body, more = needed(statement.body, live)
            if body:
                live = live | {*names(statement.count)}
                result.append(replace(statement, body=body))
    return tuple(reversed(result)), live


def _pruner(program: Program) -> Pruner:
    step = (
        None if program.step in assigned(program.body) else sympy.Symbol(program.step)
    )
    switches = {h.name for h in program.hyperparameters if isinstance(h.default, bool)}
    folder = Folder(
        kinds_of_program(program), step, switches - {*assigned(program.body)}
    )
    return Pruner(folder, stored_names(program))


def refused_asserts(program: Program, settings: Mapping[str, Any]) -> list[Check]:
    with limits.deep_recursion():
        pruner = _pruner(program)
        pruner.block(program.body, Knowledge(dict(settings)))
        return pruner.refused


def pruned(
    program: Program, settings: Mapping[str, Any], also_live: Collection[str] = ()
) -> Program:
    """The program for these settings, without its asserts and whatever they leave unused."""
    with limits.deep_recursion():
        pruner = _pruner(program)
        pruner.stored = results = {*pruner.stored, *also_live}

        def cut(block: Block) -> Block:
            block, _ = pruner.block(block, Knowledge(dict(settings)))
            return _with_whole_unpackings(needed(block, results)[0])

        body = cut(program.body)
        methods = tuple(replace(m, body=cut(m.body)) for m in program.methods)
    everything = sum((method.body for method in methods), body)
    used = {*read(everything), *assigned(everything)}
    stored = tuple(state for state in program.stored if state.name in used)
    used.update(*(names(x) for s in stored for x in (s.init, s.sizes) if x is not None))
    used.update([SEED] * program.draws)
    return replace(
        program,
        body=body,
        methods=methods,
        stored=stored,
        inputs=tuple(each for each in program.inputs if each.name in used),
        hyperparameters=tuple(
            replace(h, default=settings.get(h.name, h.default))
            for h in program.hyperparameters
            if h.name in used
        ),
    )


def _with_whole_unpackings(block: Block) -> Block:
    """Text shows `a, b = whole` on one line, so a part that is left alone is indexed."""
    unpacked = [
        parts(each.value)[1]
        for each in walk(block)
        if isinstance(each, Equation) and each.whole is None and is_unpacked(each.value)
    ]

    def indexed(statement: Statement) -> Statement:
        if not isinstance(statement, Equation) or statement.whole is not None:
            return statement
        if not is_unpacked(statement.value):
            return statement
        whole, index, count = parts(statement.value)[1]
        uses = [unpacked.count((whole, i, count)) for i in range(int(count))]
        if len(set(uses)) == 1:
            return statement
        return replace(statement, value=call("item", whole, index))

    return rewritten(block, indexed)
