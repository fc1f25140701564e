"""Train a small model with each optimizer, over a sweep of lr, and compare them."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from optgen.cli.arguments import add_json, count
from optgen.cli.outputs import check_outputs, write_whole
from optgen.errors import OptgenError

if TYPE_CHECKING:
    from optgen.racing.race import Race, Result

_USUAL_PLOT = Path("race.png")
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a catalogue name, a spec file or folder, FILE.py:SPEC, or a class's dotted "
        'name; settings may follow, as in "SGD(momentum=0.9)"',
    )
    parser.add_argument(
        "--task",
        default="text",
        help="text (the default), digits, or your own as FILE.py:FUNCTION",
    )
    parser.add_argument(
        "--steps", type=count, metavar="N", help="in each run; the task has a default"
    )
    parser.add_argument(
        "--seeds", type=count, default=3, metavar="N", help="runs at the best rate (3)"
    )
    add_json(parser)
    picture = parser.add_mutually_exclusive_group()
    picture.add_argument(
        "--plot",
        nargs="?",
        const=_USUAL_PLOT,
        type=Path,
        metavar="FILE",
        help=f"where the picture goes ({_USUAL_PLOT}, if matplotlib is installed)",
    )
    picture.add_argument("--no-plot", action="store_true", help="draw no picture")


def _plot_file(options: argparse.Namespace, json_file: Path | None) -> Path | None:
    check_outputs(json_file, options.plot)
    if options.plot or options.no_plot:
        return options.plot
    try:
        check_outputs(json_file, _USUAL_PLOT)
    except OptgenError as error:
        print(f"There will be no picture: {error}", file=sys.stderr)
        return None
    return _USUAL_PLOT


def run(options: argparse.Namespace) -> int:
    # These load torch, which the other commands start faster without.
    from optgen.racing.entrants import entrants
    from optgen.racing.loading import load_task
    from optgen.racing.race import Race

    if options.seeds < 2:
        raise OptgenError("--seeds must be at least 2, as one run has no spread")
    json_file = None if options.json in (None, "-") else Path(options.json)
    plot = _plot_file(options, json_file)
    field, task = entrants(options.targets), load_task(options.task)
    race = Race(
        dataclasses.replace(task, steps=options.steps or task.steps), options.seeds
    )
    refusals = [f"{x.name} cannot start: {y}" for x in field if (y := race.refusal(x))]
    if len(refusals) == len(field):
        raise OptgenError("\n".join(refusals))
    for refusal in refusals:
        print(refusal, file=sys.stderr)

    results = []
    try:
        for result in race.results(field):
            results.append(result)
    except KeyboardInterrupt:
        print(
            f"Stopped after {len(results)} of {len(field)} entrants.", file=sys.stderr
        )
    if results:
        _report(race, results, options.json == "-", json_file, plot)
    if len(results) < len(field):
        return _INTERRUPTED
    return int(any(result.error for result in results))


def _report(
    race: "Race",
    results: "list[Result]",
    print_json: bool,
    json_file: Path | None,
    plot: Path | None,
) -> None:
    from optgen.racing import plots, report
    from optgen.racing.standings import standings

    rows, title, machine = standings(results), race.title(), race.machine()
    record = {
        "task": race.task.description,
        "steps": race.task.steps,
        "seeds": race.seeds,
        "machine": machine,
        "results": list(map(report.data, rows)),
    }
    encoded = json.dumps(record, indent=2)
    print(encoded if print_json else f"{title}\n{machine}\n\n{report.text(rows)}")
    if json_file:
        write_whole(json_file, f"{encoded}\n".encode())
    if plot:
        write_whole(plot, plots.picture(rows, title, plot.suffix[1:]))
        print(f"The picture is {plot}.", file=sys.stderr)
