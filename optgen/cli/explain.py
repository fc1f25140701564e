"""Show a spec's equations, state, operation counts and passes over memory."""

import argparse

from optgen.cli.arguments import add_targets, target_specs
from optgen.compiler import analyse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--latex", action="store_true", help="the equations for amsmath")
    form.add_argument("--markdown", action="store_true", help="a catalogue page")


def run(options: argparse.Namespace) -> int:
    # It loads torch, which the other commands start faster without.
    from optgen.explaining.text import as_latex, as_markdown, as_text

    algorithms = [analyse(spec) for spec in target_specs(options)]
    form = as_latex if options.latex else as_markdown if options.markdown else as_text
    print(form(algorithms))
    return 0
