"""An outline as the lines of an algorithm, before they are laid out for a page or a screen."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from sympy import Expr, Symbol

from optgen.explaining.formulas import (
    SUM,
    Formulas,
    Tex,
    constant,
    fenced,
    listed,
)
from optgen.explaining.legend import legend
from optgen.explaining.notation import Notation
from optgen.explaining.outline import Argument, Outline, Start, is_holder, label
from optgen.explaining.time_indices import always_assigned
from optgen.explaining.trees import is_part, names, nodes_in, op_of, parts
from optgen.language.declarations import Shared
from optgen.language.expressions import call, literal
from optgen.language.latex import BREAK, WEAK_BREAK, word
from optgen.language.program import (
    REQUIRED,
    SKIP,
    Block,
    Choice,
    Equation,
    Repeat,
    assigned,
)

_IN_WORDS = {
    "lr": "learning rate", "learning_rate": "learning rate", "weight_decay": "weight decay",
    "momentum": "momentum",
}  # fmt: skip
_SHAPES = {
    "scalar": "one number",
    "row": "a number for each row",
    "column": "a number for each column",
}


class Row(NamedTuple):
    depth: int
    tex: str
    """For math mode."""


@dataclass(frozen=True)
class Listing:
    """Its prose has formulas between `$`, and no user's text outside them."""

    title: str
    preamble: list[tuple[str, str]]
    """Headings, each with its prose."""
    procedures: list[list[Row]]
    notes: str


def _lead(text: str) -> str:
    return rf"\textbf{{{text}}}\ "


def _end(text: str) -> str:
    return rf"\ \textbf{{{text}}}"


class _Rows:
    def __init__(self, formulas: Formulas, block: Block, result: str = "") -> None:
        self.formulas, self.result = formulas, result
        self.readings = Counter(x.name for x in nodes_in(block) if x.is_Symbol)
        self.rows = list(self._block(block, 1))

    def _block(self, block: Block, depth: int) -> Iterator[Row]:
        place = 0
        while place < len(block):
            statement = block[place]
            taken, row = self._unpacking(block[place:])
            place += taken or 1
            if taken:
                yield Row(depth, row)
            elif isinstance(statement, Equation):
                yield from self._equation(statement, depth)
            elif isinstance(statement, Choice):
                yield from self._choice(statement, depth, "if")
            elif isinstance(statement, Repeat):
                yield Row(depth, self._loop(statement))
                yield from self._block(statement.body, depth + 1)

    def _unpacking(self, block: Block) -> tuple[int, str]:
        """`(a, b) = whole` on one line, and the number of statements that this stands for."""
        first = block[0]
        if not isinstance(first, Equation):
            return 0, ""
        is_held = is_holder(first.target) and not is_part(first.value)
        group = _group(block[is_held:])
        targets = {each.place: each.target for each in group}
        if not group or self.result in targets.values():
            return 0, ""
        source, size = group[0].whole, group[0].size
        if is_held:
            if source != Symbol(first.target) or self.readings[first.target] != len(
                group
            ):
                return 0, ""
            source = first.value
        left = [
            self.formulas.symbol(targets[i]) if i in targets else Tex(r"\_")
            for i in range(size)
        ]
        right = self.formulas.whole(source) or self.formulas.tex(source)
        return (
            is_held + len(targets),
            rf"{fenced(listed(left)).text} \gets {WEAK_BREAK}{right.text}",
        )

    def _equation(self, equation: Equation, depth: int) -> Iterator[Row]:
        formulas, target, value = self.formulas, equation.target, equation.value
        if target == SKIP:
            yield Row(depth, r"\textbf{skip}\text{ this step}")
            return
        place: list[str] = []
        if op_of(value) == "with_part":
            _, index, value = parts(value)[1]
            place = [formulas.tex(index, True).text]
        right = formulas.whole(value)
        if right is None and not place and formulas.kinds.is_number(parts(value)[1][0]):
            test, chosen, other = parts(value)[1]
            arms = ((replace(equation, value=x),) for x in (chosen, other))
            yield from self._choice(
                Choice(test, next(arms), next(arms), equation.position), depth, "if"
            )
            return
        text = (right or formulas.tex(value)).text
        if target == self.result:
            yield Row(depth, _lead("return") + WEAK_BREAK + text)
        else:
            yield Row(
                depth,
                rf"{formulas.symbol(target, *place).text} \gets {WEAK_BREAK}{text}",
            )

    def _choice(self, choice: Choice, depth: int, word: str) -> Iterator[Row]:
        yield Row(
            depth,
            _lead(word) + self.formulas.tex(choice.test, True).text + _end("then"),
        )
        yield from self._block(choice.then, depth + 1)
        match choice.otherwise:
            case [Choice() as chained]:
                yield from self._choice(chained, depth, "else if")
            case [_, *_]:
                yield Row(depth, r"\textbf{else}")
                yield from self._block(choice.otherwise, depth + 1)

    def _loop(self, repeat: Repeat) -> str:
        formulas, count = self.formulas, repeat.count
        index = formulas.symbol(repeat.index).text
        if op_of(count) == "dimensions":
            whole = formulas.tex(parts(count)[1][0]).text
            return rf"{_lead('for')}\text{{each dimension }} {index} \text{{ of }} {whole}{_end('do')}"
        op, args = parts(count)
        start, less = args if op == "sub" and args[1].is_Integer else (count, 0)
        last = (
            str(count - 1)
            if count.is_Integer
            else formulas.tex(call("sub", start, literal(less + 1)), True).text
        )
        return rf"{_lead('for')}{index} = 0, \ldots, {BREAK}{last}{_end('do')}"


class _Part(NamedTuple):
    """One name of `a, b = whole`."""

    target: str
    whole: Expr
    place: int
    size: int


def _group(block: Block) -> list[_Part]:
    """The parts of one whole with which `block` begins."""
    group: list[_Part] = []
    for statement in block:
        if not isinstance(statement, Equation) or not is_part(statement.value):
            break
        whole, place, size = parts(statement.value)[1]
        part = _Part(statement.target, whole, int(place), int(size))
        if group and (whole != group[0].whole or part.place <= group[-1].place):
            break
        if size == 1 or any(each.target in names(whole) for each in group):
            break
        group.append(part)
    return group


def _argument(notation: Notation, name: str, argument: Argument) -> str:
    glyph = notation.symbols[name]
    words = "" if glyph.is_word else _IN_WORDS.get(label(name), "")
    value = (
        ""
        if argument.value is REQUIRED
        else f" = {WEAK_BREAK}{constant(argument.value).text}"
    )
    return f"{words.replace(' ', '~')}~${glyph.tex()}{value}$".lstrip("~")


def _start(formulas: Formulas, start: Start) -> str:
    index = [formulas.symbol(start.index).text] if start.index else []
    text = f"${formulas.symbol(start.name, *index).text} = {WEAK_BREAK}{formulas.tex(start.value, True).text}$"
    remarks = []
    if isinstance(start.declared, Shared):
        remarks.append(
            "one for each group"
            if start.declared.over == "group"
            else "one for the model"
        )
    elif start.sizes is not None:
        op, sizes = parts(start.sizes)
        texts = [formulas.value(x, True, SUM + 1).text for x in sizes if op == "tuple"]
        shape = (
            rf" \times {BREAK}".join(texts)
            if len(texts) > 1
            else formulas.tex(start.sizes, True).text
        )
        remarks.append(f"of shape ${shape}$")
    elif start.declared.shape:
        remarks.append(_SHAPES[start.declared.shape])
    remarks += (f"for each dimension ${each}$" for each in index)
    return f"{text} ({', '.join(remarks)})" if remarks else text


def _step(notation: Notation) -> list[Row]:
    outline, formulas = notation.outline, notation.in_step()
    rows = [
        Row(
            1,
            rf"{_lead('receive')}{formulas.symbol(each.name).text}\ ({word(each.key)})",
        )
        for each in outline.inputs
    ]
    rows += _Rows(formulas, outline.body).rows
    if outline.after:
        return [Row(row.depth - 1, row.tex) for row in rows]
    grad, weights = formulas.symbol(outline.grad).text, notation.symbols[
        outline.param
    ].tex("t-1")
    return [
        Row(0, rf"{_lead('for')}t = 1, 2, \ldots{_end('do')}"),
        Row(1, rf"{grad} \gets \nabla \mathcal{{L}}_t({weights})"),
        *rows,
    ]


def _procedures(notation: Notation) -> Iterator[list[Row]]:
    yield _step(notation)
    for name, body in notation.outline.methods.items():
        head = Row(0, f"{_lead('procedure')}{word(name, 'operatorname')}()")
        yield [head, *_Rows(notation.timeless(), body).rows]
    for op, function in notation.outline.functions.items():
        formulas = notation.in_function(function)
        parameters = fenced(listed([formulas.symbol(x) for x in function.parameters]))
        head = Row(0, _lead("function") + notation.titles[op] + parameters.text)
        yield [head, *_Rows(formulas, function.body, function.result).rows]


def _notes(notation: Notation) -> Iterator[str]:
    outline = notation.outline
    if notation.changing - always_assigned(outline.body):
        yield "What a step does not assign keeps its value from step $t-1$."
    if SKIP in assigned(outline.body):
        yield "A step that is skipped changes nothing, and does not count."
    if outline.steps_rows:
        yield "The gradient is sparse, and a step changes only the rows that it has."
    if outline.methods:
        yield "The user calls a procedure between two steps."
    yield from legend(notation.used, notation.symbols[outline.param].tex())


def listing(outline: Outline) -> Listing:
    notation = Notation(outline)
    procedures = list(filter(None, _procedures(notation)))
    starts = [_start(notation.at_start(), start) for start in outline.starts]
    given = [f"weights ${notation.symbols[outline.param].tex('0')}$"]
    if outline.after:
        given = [
            f"${notation.in_step().symbol(name).text}$" for name in outline.borrowed
        ]
    if "size" in notation.used:
        size = notation.size_letter
        shape = rf"of shape ${size}_0 \times {size}_1 \times \cdots$"
        if "width" in notation.used:
            shape += rf", where $\bar{{{size}}} = {size}_1 {size}_2 \cdots$"
        weights = f"${notation.symbols[outline.param].tex()}$"
        given[0] += f", with {weights} {shape}" if outline.after else f" {shape}"
    free, fixed = (
        [
            _argument(notation, k, x)
            for k, x in outline.arguments.items()
            if x.is_fixed is wanted
        ]
        for wanted in (False, True)
    )
    sections = {
        "Input": given,
        "Hyperparameters, with defaults": free,
        "Constants": fixed,
        "Initial values": starts,
    }
    title = word(outline.name, "mathbf")
    if outline.after:
        title += rf"\text{{, a patch after }} {BREAK}{word(outline.after, 'mathit')}"
    return Listing(
        title,
        [(heading, ", ".join(items)) for heading, items in sections.items() if items],
        procedures,
        " ".join(_notes(notation)),
    )
