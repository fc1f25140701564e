"""Hold every implementation to the reference interpreter, on each device present."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from optgen.cli.arguments import add_only, add_targets
from optgen.compiler import analyse, build_class
from optgen.targets import resolve

if TYPE_CHECKING:
    from optgen.checking.verification import Row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_only(parser)
    parser.add_argument(
        "--samples",
        type=int,
        default=3,
        metavar="N",
        help="combinations of switches to try (3)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="picks those combinations (0)"
    )
    parser.add_argument(
        "--compile-all",
        action="store_true",
        help="run Inductor on every case, not only on the defaults in float32",
    )


def _table(name: str, width: int, rows: "list[Row]") -> Iterator[str]:
    for row in rows:
        errors = "".join(f"{finding.error:>10.1e}" for finding in row.findings.values())
        verdict = (
            f"not run: {row.obstacle}"
            if row.obstacle
            else "ok" if row.agrees else "DISAGREES"
        )
        yield f"{name:{width}}  {row.device:6}  {row.implementation:14}{errors}  {verdict}"
        for dtype, finding in row.findings.items():
            if not finding.agrees:
                yield f"    {dtype}: {finding.place}"


def run(options: argparse.Namespace) -> int:
    # These load torch, which the other commands start faster without.
    from optgen.checking.agreement import DTYPES
    from optgen.checking.configurations import configurations
    from optgen.checking.hazards import hazards
    from optgen.checking.verification import runnable, verify

    specs = [
        (spec, analyse(spec))
        for file in resolve(options.targets)
        for spec in file.specs
    ]
    width = max(len("spec"), *(len(spec.name) for spec, _ in specs))
    titles = "".join(f"{str(dtype).removeprefix('torch.'):>10}" for dtype in DTYPES)
    print("Largest error of one step, relative to the tensor's largest value:")
    print(f"{'spec':{width}}  device  implementation{titles}")
    agreed = True
    for spec, algorithm in specs:
        cls = build_class(spec)
        with runnable(algorithm):
            settings = configurations(algorithm, cls, options.samples, options.seed)
            rows = verify(spec, cls, settings, options.only, options.compile_all)
            warnings = [
                f"{spec.name}: warning: {hazard}" for hazard in hazards(cls, settings)
            ]
        print("\n".join([*_table(spec.name, width, rows), *warnings]), flush=True)
        agreed &= all(row.agrees for row in rows) and not all(
            row.obstacle for row in rows
        )
    return 0 if agreed else 1
