"""Hold every implementation, or any optimizer class, to a spec's equations."""

import argparse
import functools
import itertools
from typing import Any

from optgen.checking.shapes import written_shape
from optgen.cli.arguments import (
    add_only,
    add_settings,
    add_targets,
    count,
    target_specs,
)
from optgen.compiler import IMPLEMENTATIONS


def _shape(text: str) -> tuple[int, ...]:
    if (shape := written_shape(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 64x32")
    return shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_only(parser)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--plain", action="store_true", help="check the code of `generate --plain`"
    )
    subject.add_argument(
        "--against",
        metavar="DOTTED.NAME",
        help="check this class, in place of the spec's own implementations",
    )
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        help="a parameter's shape, such as 64x32, in place of the usual ones; may be repeated",
    )
    add_settings(parser, "keep a hyperparameter at this value; may be repeated")
    parser.add_argument(
        "--steps", type=count, metavar="N", help="the number of steps in each case"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also exit 1 for a warning, an equation never reached or an inconclusive row",
    )
    parser.add_argument(
        "--samples",
        type=int,
        default=3,
        metavar="N",
        help="further combinations of switches to try (3)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="picks those combinations, and the data (0)"
    )
    parser.add_argument(
        "--compile-all",
        action="store_true",
        help="have Inductor compile fused in every dtype, not only in float32",
    )


def _alternatives(settings: list[tuple[str, Any]]) -> list[dict[str, Any]]:
    """A key that is set more than once is tried with each of its values."""
    values: dict[str, list[Any]] = {}
    for key, value in settings:
        values.setdefault(key, []).append(value)
    return [
        dict(zip(values, each, strict=True))
        for each in itertools.product(*values.values())
    ]


def run(options: argparse.Namespace) -> int:
    # It loads torch, which the other commands start faster without.
    from optgen.checking.running import Options, verification

    asked = Options(
        None if options.only is IMPLEMENTATIONS else options.only,
        options.shape,
        _alternatives(options.set),
        options.steps,
        options.against or None,
        options.strict,
        options.plain,
        options.samples,
        options.seed,
        options.compile_all,
    )
    show = functools.partial(print, flush=True)
    return 0 if verification(target_specs(options), asked, show).passed else 1
