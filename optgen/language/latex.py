"""Equations as LaTeX, in the order and grouping in which they were written."""

import re
import unicodedata
from collections.abc import Iterator

from sympy import Expr

from optgen.language.expressions import python_value, split
from optgen.language.printing import INFIX, REDUCTIONS, display_name, expression_text
from optgen.language.program import SKIP, Block, Choice, Equation, Repeat, assigned

_GREEK = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega""".split()
_LETTERS = {name: f"\\{name}" for name in _GREEK} | {"eps": r"\epsilon"}
_ACCENTS = ("hat", "bar", "tilde")
_SIGNS = {
    "or": r"\lor", "and": r"\land", "<=": r"\le", ">=": r"\ge", "==": "=", "!=": r"\ne",
    "is": r"\equiv", "*": r"\cdot", "@": r"\times", "%": r"\bmod",
}  # fmt: skip
_FENCES = {
    "Abs": ("|", "|"), "floor": (r"\lfloor", r"\rfloor"), "ceiling": (r"\lceil", r"\rceil"),
    "tuple": ("(", ")"),
}  # fmt: skip
_TITLES = {"Max": "max", "Min": "min"}
_ESCAPES = {c: f"\\{c}" for c in "_#$%&{}"} | {
    "\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "\n": " ",
}  # fmt: skip
_ATOM = 9


def plain(text: str) -> str:
    """`text` for LaTeX's text mode."""
    return "".join(_ESCAPES.get(c, c) for c in text)


def _spelt(character: str) -> str:
    words = unicodedata.name(character, "").replace("LAMDA", "LAMBDA").split()
    if words[:1] != ["GREEK"]:
        return character
    return words[-1].title() if "CAPITAL" in words else words[-1].lower()


def _symbol(name: str) -> str:
    name = "".join(map(_spelt, display_name(name)))
    stem, _, accent = name.rpartition("_")
    if stem and accent in _ACCENTS:
        return f"\\{accent}{{{_symbol(stem)}}}"
    match = re.fullmatch(r"([A-Za-z]+)(?:_?(\d+)|_([A-Za-z]+))?", name)
    if not match or len(match[1]) > 1 and match[1] not in _LETTERS:
        return r"\mathrm{" + name.replace("_", r"\_") + "}"
    index = match[2] or match[3] and rf"\mathrm{{{match[3]}}}"
    return _LETTERS.get(match[1], match[1]) + (f"_{{{index}}}" if index else "")


def _number(expr: Expr) -> tuple[int, str]:
    text = expression_text(expr).replace("inf", r"\infty")
    digits, _, exponent = text.partition("e")
    if exponent:
        lead = "" if digits == "1" else rf"{digits} \cdot "
        return 6, f"{lead}10^{{{int(exponent)}}}"
    return (6 if "/" in text else 7 if text[0] == "-" else _ATOM), _LETTERS.get(
        text, text
    )


def _fenced(text: str, left: str = "(", right: str = ")") -> str:
    return rf"\left{left} {text} \right{right}"


def expression_latex(expr: Expr, context: int = 0) -> str:
    strength, text = _latex(expr)
    return _fenced(text) if strength < context else text


def _latex(expr: Expr) -> tuple[int, str]:
    name, args = split(expr)
    if name == "symbol":
        return _ATOM, _symbol(args[0])
    if name == "number":
        return _number(expr)
    if name in ("text", "none", "true", "false"):
        return _ATOM, rf"\texttt{{{plain(repr(python_value(expr)))}}}"
    if name in ("div", "floor_divide"):
        fraction = r"\frac{{{}}}{{{}}}".format(*map(expression_latex, args))
        return 8, fraction if name == "div" else _fenced(fraction, *_FENCES["floor"])
    if name in INFIX:
        strength, sign = INFIX[name]
        left = expression_latex(args[0], strength + (strength == 4))
        right = expression_latex(args[1], strength + 1)
        return strength, f"{left} {_SIGNS.get(sign, sign)} {right}"
    if name in ("pow", "transpose"):
        exponent = expression_latex(args[1]) if name == "pow" else r"\top"
        return 8, f"{{{expression_latex(args[0], _ATOM)}}}^{{{exponent}}}"
    if name in ("neg", "logical_not"):
        return 7, ("-" if name == "neg" else r"\lnot ") + expression_latex(args[0], 7)
    if name == "item":
        return _ATOM, f"{expression_latex(args[0], _ATOM)}[{expression_latex(args[1])}]"
    return _ATOM, _call(name, args)


def _call(name: str, args: tuple[Expr, ...]) -> str:
    parts, index = [expression_latex(arg) for arg in args], ""
    if name == "where":
        test, chosen, other = parts
        return rf"\begin{{cases}} {chosen} & \text{{if }} {test} \\ {other} & \text{{otherwise}} \end{{cases}}"
    if name == "sqrt":
        return rf"\sqrt{{{parts[0]}}}"
    if name in _FENCES:
        return _fenced(", ".join(parts), *_FENCES[name])
    if name in REDUCTIONS:
        along = (x for x in map(expression_text, args[1:]) if x != "None")
        texts = (plain(x.strip("'")) for x in along)
        parts, index = parts[:1], "".join(rf"_{{\text{{{x}}}}}" for x in texts)
    if name in ("rand", "randn"):
        parts = parts[: 1 if split(args[1])[0] == "none" else 2]
    if name == "norm":
        return _fenced(parts[0], r"\|", r"\|") + index
    return rf"\operatorname{{{plain(_TITLES.get(name, name))}}}{index}{_fenced(', '.join(parts))}"


def _rows(block: Block, depth: int) -> Iterator[str]:
    lead = "& " + r"\quad " * depth
    for statement in block:
        match statement:
            case Equation(target=target) if target == SKIP:
                yield rf"{lead}\textbf{{skip this step}}"
            case Equation(target=target, value=value, whole=None):
                names = ", ".join(map(_symbol, display_name(target).split(", ")))
                yield rf"{lead}{names} \leftarrow {expression_latex(value)}"
            case Choice(test=test, then=then, otherwise=otherwise) if assigned(
                (statement,)
            ):
                yield rf"{lead}\textbf{{if }} {expression_latex(test)}:"
                yield from _rows(then, depth + 1)
                if assigned(otherwise):
                    yield rf"{lead}\textbf{{else}}:"
                    yield from _rows(otherwise, depth + 1)
            case Repeat(index=index, count=count, body=body):
                yield rf"{lead}\textbf{{for }} 0 \le {_symbol(index)} < {expression_latex(count)}:"
                yield from _rows(body, depth + 1)


def block_latex(block: Block) -> str:
    """The equations of `block`, without its asserts. It needs `amsmath`."""
    rows = " \\\\\n".join(_rows(block, 0))
    return f"\\begin{{align*}}\n{rows}\n\\end{{align*}}"
