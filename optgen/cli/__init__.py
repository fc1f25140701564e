"""The `optgen` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from optgen import __version__
from optgen.cli import bench, explain, generate, listing, migrate, race, verify
from optgen.errors import OptgenError, SpecError

_COMMANDS = {
    "generate": generate,
    "verify": verify,
    "explain": explain,
    "list": listing,
    "bench": bench,
    "race": race,
    "migrate": migrate,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="optgen", description="An optimizer compiler for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"optgen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    try:
        status: int = _COMMANDS[options.command].run(options)
    except OptgenError as error:
        placed = isinstance(error, SpecError) and error.position
        print(error if placed else f"optgen: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # As with `| head`. Python would fail again on its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
