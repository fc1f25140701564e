"""Races the whole catalogue, and rewrites the table and the picture of docs/racing.md."""

import argparse
import pickle
import time
from pathlib import Path
from urllib.parse import quote

from optgen import optim
from optgen.cli.outputs import write_whole
from optgen.racing import plots, report
from optgen.racing.entrants import entrants
from optgen.racing.loading import load_task
from optgen.racing.race import Race, Result
from optgen.racing.standings import Standing, standings

PAGE = Path(__file__).parent.parent / "docs" / "racing.md"
BEGIN, END = "<!-- make race: begin -->\n", "<!-- make race: end -->\n"
VARIANTS = [
    "AdamW(betas=(0.7, 0.999))",
    "APOLLO(rank=8)",
    "BlockedShampoo(preconditioning_compute_steps=10)",
    "GaLore(rank=8)",
    "Lars(momentum=0.9, always_adapt=True)",
    "SGD(momentum=0.9)",
    "SGLD(temperature=1e-06)",
]
"""For the classes whose defaults turn off what they are known for, or suit no such run."""
TARGETS = list(dict.fromkeys(["AdamW", *optim.OPTIMIZERS, *VARIANTS]))


def results_of(race: Race, keep: Path | None, minutes: float) -> list[Result]:
    results, start = [], time.monotonic()
    for entrant in entrants(TARGETS):
        file = keep and keep / f"{quote(entrant.name)}.pickle"
        if file and file.exists():
            result, race.fallback_rate = pickle.loads(file.read_bytes())
        elif time.monotonic() - start > 60 * minutes:
            raise SystemExit(f"{len(results)} of {len(TARGETS)} are done; run it again")
        else:
            (result,) = race.results([entrant])
            print(f"{len(results) + 1} of {len(TARGETS)}: {entrant.name}", flush=True)
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
                write_whole(file, pickle.dumps((result, race.fallback_rate)))
        results.append(result)
    return results


def table(rows: list[Standing], size: int) -> str:
    lines = [
        "| optimizer | best lr | held-out loss | against AdamW | steps to its loss | state bytes per parameter |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for row in rows:
        cells = (
            f"`{row.name}`",
            f"{row.rate:g}" if row.rate else "",
            report.loss_text(row, "±"),
            row.verdict,
            str(row.steps_to_baseline or ""),
            "" if row.state_bytes is None else f"{row.state_bytes / size:.1f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    notes = [f"- `{row.name}`: {note}." for row in rows for note in row.notes]
    return "\n".join(lines + ["", *notes] * bool(notes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="save each result, and reuse those here",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=float("inf"),
        help="start no entrant after that",
    )
    options = parser.parse_args()
    race = Race(load_task("text"))
    rows = standings(results_of(race, options.keep, options.minutes))
    section = f"The task is {race.title()}. The machine is {race.machine()}.\n\n"
    section += table(rows, race.model_size())
    before, rest = PAGE.read_text(encoding="utf-8").split(BEGIN)
    page = f"{before}{BEGIN}{section}\n{END}{rest.split(END)[1]}"
    write_whole(PAGE.with_suffix(".png"), plots.picture(rows, race.title(), "png"))
    write_whole(PAGE, page.encode())


if __name__ == "__main__":
    main()
