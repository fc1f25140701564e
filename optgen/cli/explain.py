"""Show a spec's equations, state, operation counts and passes over memory."""

import argparse

from optgen.cli.arguments import add_settings, add_targets, target_specs
from optgen.compiler import analyse
from optgen.errors import OptgenError
from optgen.language.reader import read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--latex",
        action="store_true",
        help="an algorithm for a paper; it needs amsmath",
    )
    form.add_argument("--markdown", action="store_true", help="a catalogue page")
    add_settings(
        parser,
        "fix a hyperparameter, and leave out what that rules out; may be repeated",
    )
    parser.add_argument(
        "--defaults", action="store_true", help="fix each other switch at its default"
    )


def run(options: argparse.Namespace) -> int:
    # These load torch, which the other commands start faster without.
    from optgen.explaining.explanation import Explanation
    from optgen.explaining.settings import check_keys
    from optgen.explaining.text import as_markdown

    specs, settings = target_specs(options), dict(options.set)
    if options.markdown:
        if settings or options.defaults:
            raise OptgenError(
                "a catalogue page shows whole specs; leave out --set and --defaults"
            )
        print(as_markdown([analyse(spec) for spec in specs]))
        return 0
    for key, value in options.set:
        if repr(value) != repr(settings[key]):
            raise OptgenError(f"`{key}` is set to both {value!r} and {settings[key]!r}")
    if settings:
        check_keys([read_spec(spec) for spec in specs], settings)
    found = [Explanation(spec, settings, options.defaults) for spec in specs]
    print(
        "\n\n".join(x.latex for x in found)
        if options.latex
        else "\n\n\n".join(map(str, found))
    )
    return 0
