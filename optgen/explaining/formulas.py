"""Expressions as TeX, in the order in which they were written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sympy import Expr

from optgen.explaining.kinds import Kinds
from optgen.explaining.trees import (
    COMPARISONS,
    CONSTANTS,
    LOGIC,
    TESTS,
    is_constant,
    is_size,
    is_width,
    op_of,
    parts,
)
from optgen.language.expressions import call, literal, python_value
from optgen.language.latex import BREAK, WEAK_BREAK, number, unbroken, width, word
from optgen.language.printing import REDUCTIONS

CHOICE, OR, AND, NOT, TEST, MOD, SUM, EACH, SLASH, PRODUCT, POWER, ATOM = range(12)
"""How tightly each form binds. `EACH` is the product of two tensors' elements."""
WIDEST = 190
"""Points in a piece that TeX cannot break, such as a fraction."""
_SHORT = 110
"""Points in a bracket that is better not broken."""
_SIGNS = {
    "lt": "<", "le": r"\le", "gt": ">", "ge": r"\ge", "eq": "=", "ne": r"\ne", "is": "=",
    "add": "+", "sub": "-",
}  # fmt: skip
_FENCES = {
    "Abs": (r"\lvert", r"\rvert"), "floor": (r"\lfloor", r"\rfloor"),
    "ceiling": (r"\lceil", r"\rceil"), "norm": (r"\lVert", r"\rVert"),
}  # fmt: skip
_KNOWN_TO_TEX = {
    "Max": "max", "Min": "min", "amax": "max", "amin": "min", "atan": "arctan",
    **{name: name for name in ("exp", "log", "sin", "cos", "tanh")},
}  # fmt: skip


class Tex(NamedTuple):
    text: str
    strength: int = ATOM
    is_tall: bool = False
    is_word: bool = False
    """Whether a name in words stands in it, which could run into a factor beside it."""


def keyword(text: str) -> str:
    return rf"\ \textbf{{{text}}}\ {BREAK}"


def fenced(inner: Tex, left: str = "(", right: str = ")") -> Tex:
    size = width(inner.text)
    text = unbroken(inner.text) if size <= _SHORT else inner.text
    gap = "" if left in "([" else " "
    if not inner.is_tall:
        return Tex(f"{left}{gap}{text}{gap}{right}")
    if size <= WIDEST:
        return Tex(rf"\left{left} {unbroken(text)} \right{right}", is_tall=True)
    return Tex(rf"\biggl{left} {text} \biggr{right}", is_tall=True)


def listed(items: Sequence[Tex]) -> Tex:
    return Tex(
        f", {BREAK}".join(x.text for x in items), CHOICE, any(x.is_tall for x in items)
    )


def _between(left: Tex, sign: str, right: Tex, strength: int) -> Tex:
    is_word = strength >= EACH and (left.is_word or right.is_word)
    return Tex(
        left.text + sign + right.text, strength, left.is_tall or right.is_tall, is_word
    )


def _at_least(tex: Tex, strength: int) -> Tex:
    return fenced(tex) if tex.strength < strength else tex


def _has_matrix_product(expr: Expr) -> bool:
    op, args = parts(expr)
    return op == "matmul" or op == "mul" and any(map(_has_matrix_product, args))


def constant(value: Any) -> Tex:
    if value is None or isinstance(value, bool):
        return Tex(word(str(value).lower()), is_word=True)
    if isinstance(value, str):
        return Tex(rf"\text{{“}}{word(value)}\text{{”}}", is_word=True)
    if isinstance(value, tuple):
        inner = listed([constant(x) for x in value])
        return _table(value) or fenced(
            inner._replace(text=inner.text + "," * (len(value) == 1))
        )
    text = number(value)
    strength = (
        SUM
        if text[0] == "-"
        else PRODUCT if "cdot" in text else POWER if "^" in text else ATOM
    )
    return Tex(text, strength)


def _table(rows: tuple[Any, ...]) -> Tex | None:
    if not 1 < len(rows) <= 16 or not all(
        isinstance(x, tuple) and 0 < len(x) == len(rows[0]) <= 8 for x in rows
    ):
        return None
    if not all(type(x) in (int, float) for row in rows for x in row):
        return None
    cells = [list(map(number, row)) for row in rows]
    size = sum(max(map(width, column)) + 10 for column in zip(*cells, strict=True))
    body = r" \\ ".join(map(" & ".join, cells))
    if size <= WIDEST:
        return Tex(rf"\begin{{pmatrix}} {body} \end{{pmatrix}}", is_tall=True)
    small = rf"\left( \begin{{smallmatrix}} {body} \end{{smallmatrix}} \right)"
    return Tex(small, is_tall=True) if size <= 1.75 * WIDEST else None


@dataclass
class Formulas:
    """`flat` asks for one line's height, as within a fraction or an exponent."""

    kinds: Kinds
    symbol: Callable[..., Tex]
    """Of a name, with further indices."""
    size_letter: str
    functions: Mapping[str, str]
    used: set[str] = field(default_factory=set)
    """The notations so far, for the legend."""

    def whole(self, expr: Expr) -> Tex | None:
        """The right side of an equation; None for a choice that is too wide for a brace."""
        cases = []
        while op_of(expr) == "where":
            test, chosen, expr = parts(expr)[1]
            cases.append(
                (self.tex(chosen, True), rf"\text{{if }} {self.tex(test, True).text}")
            )
        if not cases:
            return (
                fenced(self.tex(expr)) if op_of(expr) in COMPARISONS else self.tex(expr)
            )
        cases.append((self.tex(expr, True), r"\text{otherwise}"))
        size = max(width(x.text) for x, _ in cases) + max(width(x) for _, x in cases)
        if size > 1.15 * WIDEST or len(cases) > 8 or any(x.is_tall for x, _ in cases):
            return None
        rows = r" \\ ".join(f"{value.text} & {test}" for value, test in cases)
        return Tex(unbroken(rf"\begin{{cases}} {rows} \end{{cases}}"), is_tall=True)

    def value(self, expr: Expr, flat: bool, strength: int) -> Tex:
        """In arithmetic a test counts as 1 or 0."""
        tex = self.tex(expr, flat)
        if op_of(expr) in TESTS:
            self.used.add("indicator")
            inner = fenced(tex, "[", "]")
            return inner._replace(text=r"\mathbf{1}" + inner.text)
        return _at_least(tex, strength)

    def tex(self, expr: Expr, flat: bool = False) -> Tex:
        op, args = parts(expr)
        if op == "symbol":
            return self.symbol(expr.name)
        if op == "number" and expr.is_NumberSymbol and str(expr) in ("pi", "E"):
            return Tex(r"\pi" if str(expr) == "pi" else r"\exp(1)")
        if op == "number" and expr.is_Rational and not expr.is_Integer:
            return self._quotient(literal(expr.p), literal(expr.q), flat)
        if op in CONSTANTS or op == "tuple" and is_constant(expr):
            return constant(python_value(expr))
        if op in ("add", "sub"):
            left, right = self.value(args[0], flat, SUM), self.value(
                args[1], flat, EACH
            )
            return _between(left, f" {_SIGNS[op]} {BREAK}", right, SUM)
        if op == "neg":
            inner = self.value(args[0], flat, EACH)
            return inner._replace(text="-" + inner.text, strength=SUM)
        if op in ("mul", "matmul"):
            return self._product(op, args[0], args[1], flat)
        if op == "div":
            return self._quotient(args[0], args[1], flat)
        if is_width(expr):
            self.used.update(["size", "width"])
            return Tex(rf"\bar{{{self.size_letter}}}")
        if op == "floor_divide":
            return fenced(self._quotient(args[0], args[1], True), *_FENCES["floor"])
        if op == "remainder":
            left, right = (self.value(x, flat, POWER) for x in args)
            return _between(left, rf" \bmod {WEAK_BREAK}", right, MOD)
        if op in ("pow", "sqrt", "transpose"):
            return self._power(op, args, flat)
        if op in (*COMPARISONS, *LOGIC, "where", "given"):
            return self._logic(op, args, flat)
        if op in ("item", "part"):
            return self._item(expr, flat)
        if op in REDUCTIONS:
            return self._reduction(op, args, flat)
        return self._call(op, args, flat)

    def _product(self, op: str, a: Expr, b: Expr, flat: bool) -> Tex:
        if op == "mul" and op_of(b) == "div" and parts(b)[1][0] == 1:
            return self._quotient(a, parts(b)[1][1], flat)
        if op == "mul" and not (self.kinds.is_number(a) or self.kinds.is_number(b)):
            self.used.add("each")
            left, right = (
                self.value(x, flat, POWER if _has_matrix_product(x) else least)
                for x, least in ((a, EACH), (b, PRODUCT))
            )
            left = fenced(left) if left.strength == SLASH else left
            return _between(left, rf" \odot {BREAK}", right, EACH)
        self.used.add(op)
        is_signed = (
            (a.is_Float or a.is_Integer)
            and a < 0
            or op_of(a) == "neg"
            and parts(a)[1][0].is_Symbol
        )
        left = self.value(a, flat, SUM if is_signed else PRODUCT)
        right = self.value(b, flat, POWER if op == "matmul" else PRODUCT)
        has_dot = left.is_word or right.is_word or right.text[0].isdigit()
        sign = r" \cdot " if has_dot else r" \, "
        return _between(left, sign + WEAK_BREAK, right, SUM if is_signed else PRODUCT)

    def _quotient(self, a: Expr, b: Expr, flat: bool) -> Tex:
        op, factors = parts(a)
        if not flat and op == "mul" and op_of(factors[0]) == "div" and factors[1] != 1:
            # Two fractions in a row read better than one within the other.
            return self._product(op, factors[0], call("div", factors[1], b), flat)
        above, below = self.value(a, True, OR), self.value(b, True, OR)
        if not flat and max(width(above.text), width(below.text)) <= WIDEST:
            return Tex(unbroken(rf"\frac{{{above.text}}}{{{below.text}}}"), POWER, True)
        return _between(
            _at_least(above, PRODUCT), f" / {BREAK}", _at_least(below, POWER), SLASH
        )

    def _power(self, op: str, args: tuple[Expr, ...], flat: bool) -> Tex:
        if op == "pow" and args[1] == -1:  # It is no matrix's inverse.
            return self._quotient(literal(1), args[0], flat)
        if op == "sqrt":
            inner = self.value(args[0], flat, OR)
            if width(inner.text) <= WIDEST:
                return Tex(rf"\sqrt{{{unbroken(inner.text)}}}", POWER, inner.is_tall)
        base = self.value(args[0], flat, ATOM)
        above = r"\top" if op == "transpose" else "1 / 2"
        if op == "pow":
            above = unbroken(self.value(args[1], True, OR).text)
        if width(above) > WIDEST:
            return self._call(op, args, flat)
        above = above if len(above) == 1 else f"{{{above}}}"
        return base._replace(text=f"{base.text}^{above}", strength=POWER)

    def _logic(self, op: str, args: tuple[Expr, ...], flat: bool) -> Tex:
        if op == "given":
            return Tex(self.tex(args[0]).text + r"\text{ is given}", TEST)
        if op in COMPARISONS:
            left, right = (self.value(x, flat, MOD) for x in args)
            return _between(left, f" {_SIGNS[op]} {WEAK_BREAK}", right, TEST)
        if op == "logical_not":
            inner = _at_least(self.tex(args[0], flat), ATOM)
            return Tex(r"\textbf{not}\ " + inner.text, NOT, inner.is_tall)
        if op == "where":
            test = _at_least(self.tex(args[0], flat), OR)
            chosen = _at_least(self.tex(args[1], flat), EACH)
            head = _between(chosen, keyword("if"), test, CHOICE)
            return _between(head, keyword("else"), self.tex(args[2], flat), CHOICE)
        (first, lower), (second, upper) = map(parts, args)
        if (
            op == "logical_and"
            and {first, second} <= {"lt", "le"}
            and lower[1] == upper[0]
        ):
            sign = f" {_SIGNS[second]} {WEAK_BREAK}"
            return _between(
                self.tex(args[0], flat), sign, self.value(upper[1], flat, MOD), TEST
            )
        # `and` within `or` is bracketed, as not every reader knows which comes first.
        left, right = (
            _at_least(self.tex(x, flat), OR if op_of(x) == op else NOT) for x in args
        )
        return _between(
            left,
            keyword(op.removeprefix("logical_")),
            right,
            OR if op == "logical_or" else AND,
        )

    def _item(self, expr: Expr, flat: bool) -> Tex:
        op, (whole, index, *_) = parts(expr)
        place = self.tex(index, True)
        if op == "part":
            return self.symbol(whole.name, unbroken(place.text))
        if is_size(expr) and width(place.text) <= _SHORT:
            self.used.add("size")
            text = unbroken(place.text)
            return Tex(
                f"{self.size_letter}_{text if len(text) == 1 else f'{{{text}}}'}"
            )
        self.used.add("item")
        left, right = self.value(whole, flat, ATOM), fenced(place, "[", "]")
        return _between(left, "", right, ATOM)._replace(is_word=False)

    def _reduction(self, op: str, args: tuple[Expr, ...], flat: bool) -> Tex:
        x, dim, over = args
        inner, below = self.tex(x, flat), ""
        if op_of(over) != "none":
            scope = "group" if python_value(over) == "group" else "all"
            self.used.add(scope)
            below = word(scope)
        elif (
            op == "norm"
            and is_constant(dim)
            and python_value(dim) in ((-1, -2), (-2, -1))
        ):
            below = r"\mathrm{F}"
        elif op_of(dim) == "text":
            self.used.add("unit")
            below = word("unit")
        elif op_of(dim) != "none":
            self.used.add("dim")
            below = r"\mathrm{dim} = " + unbroken(self.tex(dim, True).text)
        if width(below) > WIDEST:
            return self._call(op, (x, dim), flat)
        below = below and f"_{{{below}}}"
        if op == "norm":
            tex = fenced(inner, *_FENCES[op])
            return tex._replace(text=tex.text + below)
        # `\max` would set the index underneath, as if it named a set to range over.
        title = self._operator(op) + (
            r"\nolimits" if below and op in _KNOWN_TO_TEX else ""
        )
        tex = fenced(inner)
        return tex._replace(text=title + below + tex.text)

    @staticmethod
    def _operator(name: str) -> str:
        if name in _KNOWN_TO_TEX:
            return "\\" + _KNOWN_TO_TEX[name]
        return word(name, "operatorname")

    def _call(self, op: str, args: tuple[Expr, ...], flat: bool) -> Tex:
        if op in _FENCES and len(args) == 1:
            return fenced(self.tex(args[0], flat), *_FENCES[op])
        if op == "eye" and width(size := self.tex(args[0], True).text) <= _SHORT:
            return Tex(rf"\mathbf{{I}}_{{{unbroken(size)}}}")
        if op == "dimensions":
            op, args = "Max", (call("ndim", *args), literal(1))
        while op in ("Max", "Min") and op_of(args[0]) == op:
            args = (*parts(args[0])[1], *args[1:])
        if op == "cast":
            op, args = python_value(args[1]), args[:1]
        elif op in ("rand", "randn"):
            args = args[: 1 if op_of(args[1]) == "none" else 2]
            self.used.update(["key"] * (len(args) - 1))
        elif op == "solve" and python_value(args[2]) not in ("upper", "lower"):
            args = args[:2]
        elif op == "triu" and args[1] == 0:
            args = args[:1]
        elif op == "fold" and op_of(args[2]) == "shape":
            args = args[:2]
        elif op == "reshape" and op_of(args[1]) == "shape":
            op, args = "unmat", args[:1]
        elif op == "reshape" and _keeps_rows(args[1]):
            op, args = "mat", args[:1]
        self.used.add(op)
        items = [self.tex(x, flat) for x in args]
        inner = listed([_at_least(x, OR) for x in items] if items[1:] else items)
        if op == "tuple":
            return fenced(inner._replace(text=inner.text + "," * (len(args) == 1)))
        tex = fenced(inner)
        return tex._replace(
            text=(self.functions.get(op) or self._operator(op)) + tex.text
        )


def _keeps_rows(sizes: Expr) -> bool:
    """Whether they are `(shape(p)[0], -1)`."""
    op, items = parts(sizes)
    if op != "tuple" or len(items) != 2 or not is_size(items[0]):
        return False
    return bool(parts(items[0])[1][1] == 0 and items[1] == -1)
