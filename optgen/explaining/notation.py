"""The symbols of a whole outline: those of its step, its methods and each function."""

from collections.abc import Callable, Iterator

from sympy import Symbol

from optgen.explaining.formulas import ATOM, POWER, Formulas, Tex
from optgen.explaining.kinds import FULL, kinds_of_outline
from optgen.explaining.outline import STEP, Function, Outline, label, present
from optgen.explaining.symbols import Glyph, Symbols
from optgen.explaining.trees import WHOLE, names, nodes_in, op_of
from optgen.language.latex import word
from optgen.language.program import (
    SKIP,
    Block,
    Equation,
    Repeat,
    assigned,
    expression_of,
    walk,
)


def _names_in(block: Block) -> Iterator[str]:
    for statement in walk(block):
        yield from map(present, names(expression_of(statement)))
        if isinstance(statement, Repeat):
            yield statement.index
        elif isinstance(statement, Equation) and statement.target != SKIP:
            yield statement.target


class Notation:
    """Attributes:
    changing: The states that a step assigns, and the parameter.
    used: The notations that have been printed so far.
    """

    def __init__(self, outline: Outline) -> None:
        self.outline, self.kinds = outline, kinds_of_outline(outline)
        self.used: set[str] = set()
        self.changing = {outline.param, *assigned(outline.body)} & outline.stored - {
            *outline.borrowed
        }
        self.titles = self._titles()
        self._switches = {
            k for k, x in outline.arguments.items() if isinstance(x.value, bool | str)
        }
        self._timed = self._timed_names()
        everything = [name for block in outline.blocks() for name in _names_in(block)]
        stems = {
            label(name).rstrip("0123456789").partition("_")[0]
            for name in (*everything, *outline.arguments, *outline.stored)
        }
        self.size_letter = next((x for x in "ndsk" if x not in stems), word("size"))
        self.symbols = self._of_step()

    def _titles(self) -> dict[str, str]:
        """Capitals tell a function of the spec's from an operation of the language."""
        titles: dict[str, str] = {}
        for op, function in self.outline.functions.items():
            title = (
                "".join(x[:1].upper() + x[1:] for x in function.name.split("_")) or "F"
            )
            while title in titles.values():
                title += "'"
            titles[op] = title
        return {op: word(title, "operatorname") for op, title in titles.items()}

    def _timed_names(self) -> set[str]:
        """The names that stand for another value at each step."""
        outline = self.outline
        timed = {
            STEP.name,
            outline.grad,
            *self.changing,
            *(x.name for x in outline.inputs),
        }
        timed |= {*outline.borrowed} & {"update"}
        equations = [s for s in walk(outline.body) if isinstance(s, Equation)]
        while (
            more := {
                s.target
                for s in equations
                if not timed.isdisjoint(map(present, names(s.value)))
            }
            - timed
        ):
            timed |= more
        return timed - {STEP.name} - ({outline.param} & {*outline.borrowed})

    def _of_step(self) -> Symbols:
        outline, symbols = self.outline, Symbols()
        states = [start.name for start in outline.starts]
        blocks = (outline.body, *outline.methods.values())
        others = [
            *states,
            *outline.arguments,
            *outline.borrowed,
            *(each.name for each in outline.inputs),
            *(name for block in blocks for name in _names_in(block)),
            *(name for value in outline.first_values() for name in names(value)),
            *(start.index for start in outline.starts if start.index),
        ]
        own = {STEP.name: "t", outline.param: r"\theta", outline.grad: "g"}
        spelt = {label(name) for name in others if name not in own}
        for name, stem in own.items():
            if name == STEP.name or spelt.isdisjoint(
                [stem.lstrip("\\"), "θ" * (name == outline.param)]
            ):
                symbols.claim(name, [Glyph(stem)], name != STEP.name)
        indexed = {
            *own,
            *self.changing,
            *(start.name for start in outline.starts if start.index),
        }
        wanted = (name for name in (*own, *others) if name != WHOLE.name)
        symbols.name_all(wanted, self._switches, indexed)
        return symbols

    def _formulas(self, symbol: Callable[..., Tex]) -> Formulas:
        return Formulas(self.kinds, symbol, self.size_letter, self.titles, self.used)

    def _tex(self, symbols: Symbols, name: str, *indices: str) -> Tex:
        glyph = (
            self.symbols[self.outline.param] if name == WHOLE.name else symbols[name]
        )
        return Tex(
            glyph.tex(*indices), POWER if glyph.primes else ATOM, is_word=glyph.is_word
        )

    def in_step(self) -> Formulas:
        inputs = {each.name for each in self.outline.inputs}

        def symbol(name: str, *indices: str) -> Tex:
            if name != present(name):
                is_constant = present(name) not in {self.outline.param, *self.changing}
                return self._tex(
                    self.symbols, present(name), *indices, *["t-1"] * (not is_constant)
                )
            is_kept = name in self.changing or name in inputs
            is_timed = is_kept or name in self._timed and not self.symbols[name].is_word
            return self._tex(self.symbols, name, *indices, *["t"] * is_timed)

        return self._formulas(symbol)

    def at_start(self) -> Formulas:
        """A state starts from the first weights, and from the gradient of step 1."""
        loops = [
            each.index
            for each in walk(self.outline.body)
            if isinstance(each, Repeat) and op_of(each.count) == "dimensions"
        ]

        def symbol(name: str, *indices: str) -> Tex:
            if name in (start.index for start in self.outline.starts):
                name = (loops or [name])[0]
            is_kept = name in self.changing or name == self.outline.param
            time = ["1"] if name == self.outline.grad else ["0"] * is_kept
            return self._tex(self.symbols, name, *indices, *time)

        return self._formulas(symbol)

    def timeless(self) -> Formulas:
        return self._formulas(lambda name, *at: self._tex(self.symbols, name, *at))

    def in_function(self, function: Function) -> Formulas:
        symbols, own = Symbols(), [*function.parameters, *_names_in(function.body)]
        for name in self.outline.arguments.keys() & own:
            symbols.alias(name, self.symbols[name])
        if WHOLE in nodes_in(function.body):
            symbols.alias(WHOLE.name, self.symbols[self.outline.param])
        for name in function.parameters:
            is_param = (
                label(name) == self.outline.param
                and self.kinds.of(Symbol(name)) == FULL
            )
            if is_param and name not in assigned(function.body):
                symbols.alias(name, self.symbols[self.outline.param])
        symbols.name_all(
            (x for x in own if x not in (WHOLE.name, function.result)), (), ()
        )
        return self._formulas(lambda name, *at: self._tex(symbols, name, *at))
