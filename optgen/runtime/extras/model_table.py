"""The table that `inspect()` gives: as data, as text and as HTML."""

import html
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, get_args

from .summary import some_names
from .watching import NonFinite, NonFiniteKind

_CAPTION = "Root mean squares. The update and the states are those of the next step."


class ParameterRow(NamedTuple):
    """Each size is a root mean square, or None where there is nothing to measure."""

    name: str
    shape: tuple[int, ...]
    weights: float | None = None
    gradient: float | None = None
    update: float | None = None
    """Of the change in the weights, after their rounding."""
    states: Mapping[str, float] = {}
    """By key, as the step would leave them."""
    nonfinite: NonFinite | None = None
    status: str = ""
    """Why it takes no step, or why that is not foretold."""
    refusal: str = ""
    """What the step would raise."""


class ModelTable:
    """What the next step would do to each parameter.

    Attributes:
        rows: One for each parameter.
        sources: The rows in which a NaN or an infinity arose first.
    """

    def __init__(self, rows: Iterable[ParameterRow]) -> None:
        self.rows = list(rows)
        self._keys = list(dict.fromkeys(key for x in self.rows for key in x.states))
        suspects = [row for row in self.rows if row.nonfinite]
        first = min(map(_precedence, suspects), default=None)
        self.sources = [row for row in suspects if _precedence(row) == first]

    def __repr__(self) -> str:
        cells = [self._header(), *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [_aligned(line, widths) for line in cells]
        return "\n".join([_CAPTION, *lines, *self._verdict()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str], style: str = "") -> str:
            sides = ["left", *["right"] * (len(cells) - 2), "left"]
            inner = "".join(
                f'<{tag} style="text-align: {side}{style}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{inner}</tr>"

        bold = dict.fromkeys(map(id, self.sources), "; font-weight: bold")
        body = (line("td", self._cells(x), bold.get(id(x), "")) for x in self.rows)
        return "\n".join(
            [
                *(f"<p>{html.escape(text)}</p>" for text in self._verdict()),
                f"<table><caption>{_CAPTION}</caption>",
                f"<thead>{line('th', self._header())}</thead><tbody>",
                *body,
                "</tbody></table>",
            ]
        )

    def _header(self) -> list[str]:
        return ["parameter", "shape", "weights", "gradient", "update", *self._keys, ""]

    def _cells(self, row: ParameterRow) -> list[str]:
        sizes = [
            row.weights,
            row.gradient,
            row.update,
            *map(row.states.get, self._keys),
        ]
        found = row.nonfinite
        is_victim = found and found.kind == "sum"
        remarks = (row.status, "affected through a sum" if is_victim else found)
        return [
            row.name,
            "x".join(map(str, row.shape)) or "()",
            *map(_figure, sizes),
            "; ".join(str(each) for each in remarks if each),
        ]

    def _verdict(self) -> Iterator[str]:
        for refusal, names in _names_by(self.rows, lambda row: row.refusal).items():
            yield f"step() would refuse {some_names(names)}: {refusal}"
        if all(row.gradient is None for row in self.rows):
            yield "No parameter has a gradient; inspect between backward() and step()."
        for text, names in _names_by(self.sources, _cause).items():
            yield f"First not finite: {some_names(names)}: {text}"
        if self.sources and not any(map(_is_spoilt, self.rows)):
            yield "The weights and states stay finite."
        elif not self.sources and any(row.update is not None for row in self.rows):
            yield "No NaN or infinity arises."


def _is_spoilt(row: ParameterRow) -> bool:
    sizes = (row.weights, row.update, *row.states.values())
    return not all(math.isfinite(size or 0) for size in sizes)


def _precedence(row: ParameterRow) -> tuple[bool, bool, int]:
    """A sum only passes trouble on. What is stored counts before what is not."""
    assert row.nonfinite
    kind = row.nonfinite.kind
    is_passing = kind == "equation" and not _is_spoilt(row)
    return kind == "sum", is_passing, get_args(NonFiniteKind).index(kind)


def _cause(row: ParameterRow) -> str:
    return str(row.nonfinite)


def _names_by(
    rows: Iterable[ParameterRow], text_of: Callable[[ParameterRow], str]
) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for row in rows:
        if text := text_of(row):
            names.setdefault(text, []).append(row.name)
    return names


def _figure(size: float | None) -> str:
    if size is None or size == 0:
        return "-" if size is None else "0"
    return "NaN" if math.isnan(size) else f"{size:.2e}"


def _aligned(cells: list[str], widths: list[int]) -> str:
    name, *figures, remark = cells
    columns = map(str.rjust, figures, widths[1:])
    return "  ".join([name.ljust(widths[0]), *columns, remark]).rstrip()
