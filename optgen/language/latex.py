"""Users' names, strings and numbers in TeX's math mode, as pdfLaTeX with `amsmath`,
MathJax and KaTeX all read it. No character of theirs acts as markup."""

import math
import re
import unicodedata

BREAK, WEAK_BREAK = "\ue000", "\ue001"
"""Marks of where a long line had best be broken, and where it may be."""
GREEK = (
    """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi
Omega""".split()
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030c",
        "grave acute hat tilde bar breve dot ddot check".split(),
        strict=True,
    )
)
_SIGNS = {c: f"\\{c}" for c in "_#%&{} "} | {
    "$": r"\$", "\\": r"{\backslash}", "^": r"{\wedge}", "~": r"{\sim}", "'": r"\text{'}",
    "-": r"\text{-}", '"': r"\text{''}", "`": r"\text{`}",
}  # fmt: skip
_LONG = 200
"""Points in a name or a string that is never broken."""
FOREIGN = re.compile(r"\\langle U\{\+\}([0-9A-F]+)\\rangle ")
"""How a character stands that pdfLaTeX has no glyph for."""


def greek_name(character: str) -> str | None:
    """`beta` for β, if TeX has that letter."""
    words = unicodedata.name(character, "").replace("LAMDA", "LAMBDA").split()
    if len(words) != 4 or words[0] != "GREEK" or words[2] != "LETTER":
        return None
    name = words[3].title() if words[1] == "CAPITAL" else words[3].lower()
    return name if name in GREEK else None


def accented(letter: str) -> tuple[str, list[str]]:
    """A letter with its marks, taken apart: the bare letter, and TeX's names of them."""
    bare, *marks = list(unicodedata.normalize("NFD", letter))
    if all(mark in _ACCENTS for mark in marks):
        return bare, [_ACCENTS[mark] for mark in marks]
    return letter, []


def letters(text: str) -> list[str]:
    """The characters of `text`, each with the accents that follow it."""
    return re.findall(f"(?s).[{''.join(_ACCENTS)}]*", text)


def _character(letter: str) -> str:
    bare, accents = accented(letter)
    if bare in _SIGNS:
        tex = _SIGNS[bare]
    elif bare.isascii() and bare.isprintable():
        tex = bare if bare.isalnum() else f"{{{bare}}}"
    elif len(bare) == 1 and (name := greek_name(bare)):
        tex = f"{{\\{name}}}"
    elif bare in tuple("ßæœøÆŒØłŁ"):
        tex = rf"\text{{{bare}}}"
    else:
        return "".join(rf"\langle U{{+}}{ord(c):04X}\rangle " for c in letter)
    for accent in accents:
        tex = f"\\{accent}{{{tex}}}"
    return tex


def word(text: str, font: str = "mathrm") -> str:
    """`text` letter for letter. A long one is in pieces, between which a line may end."""
    characters = list(map(_character, letters(text)))
    is_long = sum(map(width, characters)) > _LONG
    pieces, size = [""], 0.0
    for tex in characters:
        is_gap = pieces[-1].endswith(("_", " "))
        if is_long and size > (_LONG / 2 if is_gap else _LONG * 2 / 3):
            pieces, size = [*pieces, ""], 0
        pieces[-1] += tex
        size += width(tex)
    return WEAK_BREAK.join(f"\\{font}{{{piece}}}" for piece in pieces)


def number(value: float) -> str:
    """With all the digits that tell it from its neighbours."""
    if value != value:
        return r"\mathrm{NaN}"
    if value < 0:
        return "-" + number(-value)
    if value == math.inf:
        return r"\infty"
    text = repr(value).removesuffix(".0")
    if (
        len(text) > 8
        and math.frexp(value)[0] == 0.5
        and value == 2.0 ** (power := math.frexp(value)[1] - 1)
    ):
        return f"2^{{{power}}}"
    if re.fullmatch("100000+", text):
        return f"10^{{{len(text) - 1}}}"
    digits, _, exponent = text.partition("e")
    if not exponent:
        return text
    return ("" if digits == "1" else rf"{digits} \cdot ") + f"10^{{{int(exponent)}}}"


def comment(text: str) -> str:
    return "% " + "".join(c for c in " ".join(text.split()) if c.isprintable())


def width(tex: str) -> float:
    """A rough measure in points, at 10 pt. A fraction counts as if it were on one line."""
    signs = len(re.findall(r" [-+=<>] | \\(?:gets|[lgn]e|odot|cdot|times|bmod) ", tex))
    tex = re.sub(
        r"\\(?:math\w\w|text\w*|operatorname|frac|left|right|hat|begin\{\w+\}|end\{\w+\})",
        "",
        tex,
    )
    tex = re.sub(
        rf"[\s{{}}^{BREAK}{WEAK_BREAK}]|(?<!\\)_", "", re.sub(r"\\[A-Za-z]+", "x", tex)
    )
    return (
        5.0 * len(tex.replace("\\", ""))
        + 7 * signs
        + 3 * len(re.findall("[A-Zmw]", tex))
    )


def unbroken(tex: str) -> str:
    return tex.replace(BREAK, "").replace(WEAK_BREAK, "")
