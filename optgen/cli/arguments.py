"""Arguments that several subcommands share."""

import argparse
import ast
from collections.abc import Callable, Collection
from typing import Any

from optgen.compiler import IMPLEMENTATIONS
from optgen.language.declarations import Definition
from optgen.targets import resolve

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


def add_targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a spec file, a folder of them, or a catalogue name",
    )


def target_specs(options: argparse.Namespace) -> list[Definition]:
    return [spec for file in resolve(options.targets) for spec in file.specs]


def some_of(known: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    """The type of an argument that lists names, with commas between them."""

    def parse(text: str) -> tuple[str, ...]:
        names = tuple(name.strip() for name in text.split(","))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(
                f"{unknown[0]!r} is not one of {', '.join(known)}"
            )
        return names

    return parse


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON to FILE, or print it in place of the table",
    )


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        type=some_of(IMPLEMENTATIONS),
        default=IMPLEMENTATIONS,
        metavar="NAMES",
        help=f"some of {','.join(IMPLEMENTATIONS)}; leaves the others out",
    )


def _setting(text: str) -> tuple[str, Any]:
    key, sign, written = (part.strip() for part in text.partition("="))
    if not sign or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form key=value")
    try:
        value = ast.literal_eval(written)
    except (ValueError, SyntaxError):
        value = _WORDS.get(written.lower(), written)
    return key, tuple(value) if isinstance(value, list) else value


def add_settings(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=help,
    )
