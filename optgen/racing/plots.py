"""A race's picture: the loss curves, loss against rate, and for many entrants a ranking."""

import io
import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from optgen.measuring.contest import figure_class
from optgen.racing.standings import Standing

_COLOURS = [f"C{index}" for index in range(10) if index != 7]  # That one is grey.
_GREY = "0.8"
_TITLE_WIDTH = 120


def picture(rows: Sequence[Standing], title: str, file_format: str) -> bytes:
    import matplotlib

    # A name with dollar signs is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        file = io.BytesIO()
        drawn(rows, title).savefig(file, format=file_format, dpi=100)
    return file.getvalue()


def drawn(rows: Sequence[Standing], title: str) -> Any:
    crowded = len(rows) > len(_COLOURS)
    size = (13, max(8, 1 + 0.16 * len(rows))) if crowded else (11, 4.6)
    figure = figure_class()(figsize=size, layout="constrained")
    layout = (
        [["ranks", "curves"], ["ranks", "rates"]] if crowded else [["curves", "rates"]]
    )
    panels = figure.subplot_mosaic(layout)
    colours = _colours(rows)
    lines = {}
    for row in rows:
        style = {
            "color": colours.get(row.name, _GREY),
            "zorder": 2 + (row.name in colours),
        }
        lines[row.name] = _draw_sweep(panels["rates"], row, style)
        _draw_curve(panels["curves"], row, style)
    panels["curves"].set(
        title="At the best rate", xlabel="step", ylabel="held-out loss"
    )
    panels["rates"].set(
        title="The sweep; crosses diverged or lie above",
        xlabel="lr",
        ylabel="final loss",
    )
    if any(run.rate for row in rows for run in row.result.sweep):
        panels["rates"].set_xscale("log")
        panels["rates"].xaxis.set_major_formatter("{x:g}")
        panels["rates"].xaxis.set_minor_formatter("")
    panels["curves"].legend([lines[name] for name in colours], list(colours))
    _set_ranges(panels, rows)
    for row in (row for row in rows if row.name in colours):
        _mark_misses(panels["rates"], row, colours[row.name])
    if crowded:
        _draw_ranks(panels["ranks"], rows, colours, panels["curves"].get_ylim()[1])
    for row in (row for row in rows if row.verdict == "baseline"):
        panels["curves"].axhline(row.loss, color="0.4", linestyle=":", linewidth=1)
        if crowded:
            panels["ranks"].axvline(row.loss, color="0.4", linestyle=":", linewidth=1)
    # matplotlib's own wrapping reads dollar signs as a formula, whatever it is told.
    figure.suptitle(textwrap.fill(title, _TITLE_WIDTH))
    return figure


def _colours(rows: Sequence[Standing]) -> dict[str, str]:
    """In a crowd, for the baseline, the user's own specs and the leaders."""
    keen = sorted(rows, key=lambda x: (x.verdict != "baseline", not x.result.from_file))
    count = len(rows) if len(rows) <= len(_COLOURS) else 5
    return dict(zip((row.name for row in keen[:count]), _COLOURS, strict=False))


def _draw_curve(panel: Any, row: Standing, style: dict[str, Any]) -> None:
    if curve := row.curve:
        panel.plot(curve.steps, curve.losses, **style)
        if style["color"] != _GREY:
            pairs = list(zip(curve.losses, curve.spreads, strict=True))
            low, high = ([x + sign * y for x, y in pairs] for sign in (-1, 1))
            panel.fill_between(curve.steps, low, high, alpha=0.2, linewidth=0, **style)


def _draw_sweep(panel: Any, row: Standing, style: dict[str, Any]) -> Any:
    runs = [run for run in row.result.sweep if run.rate]
    losses = [run.loss if run.finished else math.nan for run in runs]
    marker = "" if style["color"] == _GREY else "."
    return panel.plot([run.rate for run in runs], losses, marker=marker, **style)[0]


def _set_ranges(panels: dict[str, Any], rows: Sequence[Standing]) -> None:
    """The first fall of the loss, and bad rates, would squeeze all that matters."""
    curves = [row.curve for row in rows if row.curve]
    if not curves:
        return
    sweeps = (run.loss for row in rows for run in row.result.sweep)
    low = min(*sweeps, *(min(x.losses) - x.spreads[-1] for x in curves))
    early = statistics.median(x.losses[len(x.losses) // 8] for x in curves)
    finals = [x.losses[-1] + x.spreads[-1] for x in curves]
    high = max(early, statistics.median(finals) if "ranks" in panels else max(finals))
    if margin := 0.05 * (high - low):
        for name in ("curves", "rates"):
            panels[name].set_ylim(low - margin, high + 2 * margin)


def _mark_misses(panel: Any, row: Standing, colour: str) -> None:
    top = panel.get_ylim()[1]
    rates = [run.rate for run in row.result.sweep if run.rate and run.loss > top]
    on_the_frame = {"clip_on": False, "in_layout": False, "scaley": False}
    panel.plot(rates, [top] * len(rates), "x", color=colour, **on_the_frame)


def _draw_ranks(
    panel: Any, rows: Sequence[Standing], colours: dict[str, str], limit: float
) -> None:
    """A loss above `limit` is written out, so that the others keep their room."""
    for place, row in enumerate(rows):
        if row.loss <= limit:
            colour = colours.get(row.name, "0.4")
            panel.errorbar(row.loss, place, xerr=row.spread, fmt=".", color=colour)
        else:
            text = f"{row.loss:.3g}" if row.curve else row.verdict
            at_the_edge = panel.get_yaxis_transform()
            panel.text(
                0.99, place, text, ha="right", va="center", transform=at_the_edge
            )
    names = [row.name for row in rows]
    panel.set_yticks(range(len(rows)), names, fontsize=8)
    panel.set(title="Final held-out loss, with its spread", ylim=(len(rows), -1))
    panel.grid(axis="y", color="0.93")
