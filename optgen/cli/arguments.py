"""Arguments that several subcommands share."""

import argparse

from optgen.compiler import IMPLEMENTATIONS


def add_targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a spec file, a folder of them, or a catalogue name",
    )


def _implementations(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if unknown := [name for name in names if name not in IMPLEMENTATIONS]:
        raise argparse.ArgumentTypeError(
            f"{unknown[0]!r} is not one of {', '.join(IMPLEMENTATIONS)}"
        )
    return names


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        type=_implementations,
        default=IMPLEMENTATIONS,
        metavar="NAMES",
        help=f"some of {','.join(IMPLEMENTATIONS)}; leaves the others out",
    )
