"""A listing for a paper, where TeX breaks lines and pages, and for a notebook."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from optgen.explaining.listing import Listing, Row
from optgen.language.latex import BREAK, FOREIGN, WEAK_BREAK, comment, unbroken, width

_FORMULA = re.compile(r"(?<!\\)\$((?:\\.|[^$\\])*)\$")
_COLUMN = 170
"""Points in a formula that fits any column, and so needs no advice on breaking it."""
_SCREEN = 430
"""Points in a line of a notebook."""
_OPENING = r"""\begingroup
\par\vskip 0pt plus 0.15\vsize\penalty-100\vskip\bigskipamount\vskip 0pt plus -0.15\vsize
\raggedright\parskip=2pt \lineskip=1pt \lineskiplimit=1pt
\relpenalty=3000 \binoppenalty=2000 \interlinepenalty=9999
\setcounter{enumiv}{0}
\def\Line#1{\par\stepcounter{enumiv}\dimen0=INDENTem \dimen0=#1\dimen0
  \hangindent=\dimexpr\dimen0+4em\relax
  \noindent\makebox[1.6em][r]{\scriptsize\arabic{enumiv}:}\hspace{\dimexpr\dimen0+0.5em}}
\def\Rule{\par\nobreak\vskip 3pt\hrule\nobreak\vskip 3pt}"""


def _for_tex(formula: str) -> str:
    formula = formula.replace(r"\text{“}", r"\text{``}").replace(
        r"\text{”}", r"\text{''}"
    )
    if width(formula) <= _COLUMN:
        return unbroken(formula)
    return formula.replace(BREAK, r"\allowbreak ").replace(WEAK_BREAK, r"\penalty700 ")


def _prose_for_tex(text: str) -> str:
    return _FORMULA.sub(lambda match: f"${_for_tex(match[1])}$", text)


def _tex_rows(rows: list[Row]) -> Iterator[str]:
    for row, following in zip(rows, [*rows[1:], rows[-1]], strict=True):
        # No page ends with an `if`, a `for` or the head of a function, or starts with a last line.
        is_tied = following.depth > row.depth or following is rows[-1] is not row
        end = r" \par\nobreak" if is_tied else ""
        yield rf"\Line{{{row.depth}}}$\displaystyle {_for_tex(row.tex)}${end}"


def for_paper(listing: Listing, remarks: Iterable[str] = ()) -> str:
    """It needs only `amsmath`, and its definitions end with it. `remarks` become comments."""
    deepest = max((row.depth for rows in listing.procedures for row in rows), default=0)
    lines = [
        _OPENING.replace("INDENT", f"{min(1.2, 7 / max(deepest, 1)):.2g}"),
        r"\hrule height 0.8pt\nobreak\vskip 3pt",
        rf"\noindent\textbf{{Algorithm}} ${_for_tex(listing.title)}$ \Rule",
    ]
    for heading, text in listing.preamble:
        lines.append(
            rf"\hangindent=1em \textbf{{{heading}:}} {_prose_for_tex(text)} \par\nobreak"
        )
    for rows in listing.procedures:
        lines += [r"\par\smallskip", *_tex_rows(rows)]
    lines.append(r"\Rule")
    if listing.notes:
        lines.append(
            rf"{{\footnotesize\interlinepenalty=0 {_prose_for_tex(listing.notes)} \par}}"
        )
    return "\n".join([*lines, r"\endgroup\bigskip", *map(comment, remarks)])


def _wrapped(tex: str, depth: int) -> Iterator[str]:
    lead, line = r"\quad " * depth, ""
    for phrase in tex.split(BREAK):
        is_long = width(phrase) > _SCREEN / 2
        for piece in phrase.split(WEAK_BREAK) if is_long else [phrase]:
            if line and width(line + piece) + 10 * depth > _SCREEN:
                yield lead + line
                lead, line = r"\quad " * (depth + 2), ""
            line += piece
    yield lead + line


def _as_math(prose: str) -> str:
    pieces = _FORMULA.split(prose)
    for place in range(0, len(pieces), 2):
        words = re.findall(r"\S+ ?| ", pieces[place])
        pieces[place] = "".join(
            rf"\text{{{x.replace('~', ' ')}}}" + BREAK * x.endswith(" ") for x in words
        )
    return "".join(pieces)


def _glyph(match: re.Match[str]) -> str:
    character = chr(int(match[1], 16))
    return (
        rf"\text{{{character}}}"
        if unicodedata.category(character)[0] == "L"
        else match[0]
    )


def for_notebook(listing: Listing, remarks: Iterable[str] = ()) -> str:
    """One formula, for MathJax or KaTeX. `remarks` are prose."""
    heads = [
        rf"\textbf{{{k}}}\text{{: }}{_as_math(text)}" for k, text in listing.preamble
    ]
    notes = [_as_math(text) for text in (listing.notes, *remarks) if text]
    sections = [
        [Row(0, text) for text in (listing.title, *heads)],
        *listing.procedures,
        [Row(0, text) for text in notes],
    ]
    body = " \\\\[1ex]\n".join(
        " \\\\\n".join(
            f"& {line}" for row in rows for line in _wrapped(row.tex, row.depth)
        )
        for rows in sections
        if rows
    )
    body = FOREIGN.sub(_glyph, unbroken(body))
    while (joined := re.sub(r"(\\text\{[^{}]* )\}\\text\{", r"\1", body)) != body:
        body = joined
    # MathJax expands these three as macros, which it refuses within a long formula.
    body = re.sub(
        r"\\textbf(\{.*?\})", lambda m: r"\mathbf" + m[1].replace(" ", r"\;"), body
    )
    body = re.sub(r"\\.", lambda m: r"\;" if m[0] == "\\ " else m[0], body)
    body = body.replace(r"\bmod", r"\mathbin{\mathrm{mod}}")
    return f"$\\displaystyle \\begin{{aligned}}\n{body}\n\\end{{aligned}}$"
