"""A race's standings as text, and as data for JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from optgen.measuring.contest import aligned
from optgen.racing.standings import Standing

_HEADINGS = (
    "optimizer",
    "verdict",
    "best lr",
    "held-out loss",
    "steps",
    "seconds",
    "state bytes",
)


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def loss_text(row: Standing, sign: str = "+-") -> str:
    if not row.curve:
        return "-"
    style = ".3f" if 0.1 <= abs(row.loss) < 1e4 else ".2e"
    return f"{row.loss:{style}} {sign} {row.spread:{style}}"


def _cells(row: Standing) -> list[str]:
    return [
        row.name,
        row.verdict,
        _shown(row.rate, "g"),
        loss_text(row),
        _shown(row.steps_to_baseline, "d"),
        _shown(row.seconds_to_baseline, ".2f"),
        _shown(row.state_bytes, ","),
    ]


def _remarks(rows: Sequence[Standing]) -> list[str]:
    lines = []
    first, *others = rows
    if baseline := next((row for row in rows if row.verdict == "baseline"), None):
        if others:
            tied = [x.name for x in others if x.curve and x.against(first) == "tie"]
            ties = f", in a tie with {', '.join(tied)}" if tied else ""
            lines.append(f"The lowest loss is that of {first.name}{ties}.")
        lines.append(f"Steps and seconds are until the final loss of {baseline.name}.")
    if helped := [row for row in rows if row.result.fallback_rate]:
        lines.append(
            f"AdamW, at its own best lr of {helped[0].result.fallback_rate:g}, steps all "
            f"but the hidden matrices for {', '.join(row.name for row in helped)}."
        )
    if steady := [row.name for row in rows if row.result.schedule == "constant"]:
        lines.append(f"The rate does not decay for {', '.join(steady)}.")
    return lines + [f"{row.name}: {note}" for row in rows for note in row.notes]


def text(rows: Sequence[Standing]) -> str:
    table = aligned([_HEADINGS, *map(_cells, rows)], left=2)
    return "\n".join([table, "", *_remarks(rows)])


def data(row: Standing) -> dict[str, Any]:
    result = row.result
    return {
        "optimizer": row.name,
        "verdict": row.verdict,
        "best_lr": row.rate,
        "loss": row.loss if row.curve else None,
        "spread": row.spread if row.curve else None,
        "steps_to_baseline": row.steps_to_baseline,
        "seconds_to_baseline": row.seconds_to_baseline,
        "state_bytes": row.state_bytes,
        "schedule": result.schedule,
        "fallback_lr": result.fallback_rate,
        "notes": row.notes,
        "sweep": list(map(dataclasses.asdict, result.sweep)),
        "finals": list(map(dataclasses.asdict, result.finals)),
    }
