"""List the catalogue."""

import argparse

import optgen.specs
from optgen.language.declarations import Patch
from optgen.targets import catalogue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _summary(function: object) -> str:
    return (function.__doc__ or "").strip().partition("\n")[0]


def run(options: argparse.Namespace) -> int:
    specs = sorted(
        (spec for file in catalogue() for spec in file.specs),
        key=lambda spec: spec.name.lower(),
    )
    exported = (getattr(optgen.specs, name) for name in dir(optgen.specs))
    patches = [value for value in exported if isinstance(value, Patch)]
    width = max(
        map(len, [spec.name for spec in specs] + [patch.name for patch in patches])
    )
    for spec in specs:
        added = "".join(f" With {patch.name}." for patch in spec.patches)
        print(f"{spec.name:{width}}  {_summary(spec.source.function)}{added}")
    print("\nPatches:")
    for patch in patches:
        print(f"{patch.name:{width}}  {_summary(patch.source.function)}")
    return 0
