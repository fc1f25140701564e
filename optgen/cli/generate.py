"""Write a package of optimizers that needs only torch."""

import argparse
import sys
from pathlib import Path

from optgen.cli.arguments import add_only, add_targets
from optgen.compiler import analyse
from optgen.output import folder
from optgen.package import Options, package_files
from optgen.targets import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the package's folder"
    )
    parser.add_argument(
        "--header",
        type=Path,
        metavar="FILE",
        help="your own notice, for the top of each file",
    )
    parser.add_argument(
        "--single-file",
        action="store_true",
        help="put the support code inside each module",
    )
    parser.add_argument(
        "--plain",
        action="store_true",
        help="write each optimizer as a person would, with no support code",
    )
    add_only(parser)
    parser.set_defaults(only=None)
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing; exit 1 if DIR is out of date",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="overwrite files that were edited, or are not optgen's",
    )


def run(options: argparse.Namespace) -> int:
    with folder.claimed(options.out, read_only=options.check):
        return _generate(options)


def _generate(options: argparse.Namespace) -> int:
    out = options.out
    spec_files = resolve(options.targets)
    for spec in (spec for file in spec_files for spec in file.specs):
        for warning in analyse(spec).warnings:
            print(warning, file=sys.stderr)
    files = package_files(
        spec_files,
        Options(out, options.single_file, options.only, options.header, options.plain),
    )
    if options.check:
        stale = folder.stale(out, files)
        print(
            "\n".join(f"stale: {out / name}" for name in stale)
            or f"{out} is up to date"
        )
        return int(bool(stale))
    written = folder.write(out, files, options.force)
    print(f"{out}: {len(written)} of {len(files)} files changed")
    return 0
