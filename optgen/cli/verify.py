"""Hold every implementation, or any optimizer class, to a spec's equations."""

import argparse
import ast
import gc
import itertools
import re
from typing import Any

from optgen.cli.arguments import add_only, add_targets, count, target_specs
from optgen.compiler import IMPLEMENTATIONS, analyse
from optgen.errors import OptgenError, suggestion
from optgen.ir.algorithm import Algorithm
from optgen.language.program import Program

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x×X*,]\s*", text.strip(" ()[],"))
    if sizes != [""] and not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 64x32")
    return tuple(int(size) for size in sizes if size)


def _setting(text: str) -> tuple[str, Any]:
    key, sign, written = (part.strip() for part in text.partition("="))
    if not sign or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form key=value")
    try:
        value = ast.literal_eval(written)
    except (ValueError, SyntaxError):
        value = _WORDS.get(written.lower(), written)
    return key, tuple(value) if isinstance(value, list) else value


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
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="keep a hyperparameter at this value; may be repeated",
    )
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


def _pinned(
    program: Program, settings: dict[str, Any], foreign: bool
) -> dict[str, Any]:
    """Those of `settings` that the equations see. The others go to the constructor only."""
    from optgen.checking.reference import declared_settings
    from optgen.optim._runtime.core.options import check_number

    defaults = declared_settings(program)
    for key, value in settings.items():
        if key not in (*defaults, "capturable") and not foreign:
            near = suggestion(key, defaults) or f"; it has {', '.join(defaults)}"
            raise OptgenError(f"{program.name} has no hyperparameter `{key}`{near}")
        default = defaults.get(key)
        like = default if isinstance(default, int | float | tuple) else ""
        try:
            check_number(key, value, like, True)
        except (TypeError, ValueError) as error:
            raise OptgenError(f"--set {key}: {error}") from None
    return {key: value for key, value in settings.items() if key in defaults}


def _for_class(algorithms: list[Algorithm], dotted: str) -> list[Algorithm]:
    named = [each for each in algorithms if dotted.endswith(f".{each.program.name}")]
    if len(algorithms) > 1 and len(named) != 1:
        names = ", ".join(each.program.name for each in algorithms)
        raise OptgenError(
            f"--against needs one spec, or one of the class's name, but there are {names}"
        )
    return named or algorithms


def run(options: argparse.Namespace) -> int:
    # A check keeps many small objects, which each collection would visit again.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        return _check(options)
    finally:
        gc.set_threshold(*thresholds)


def _check(options: argparse.Namespace) -> int:
    # These load torch, which the other commands start faster without.
    from optgen.checking.agreement import DTYPES
    from optgen.checking.audit import AUDITED_DTYPES, audit
    from optgen.checking.cases import described
    from optgen.checking.foreign import import_class
    from optgen.checking.report import LABEL_WIDTH, header
    from optgen.checking.search import Request
    from optgen.checking.verification import verify

    algorithms = [analyse(spec) for spec in target_specs(options)]
    if options.plain and set(options.only) == {"native"}:
        raise OptgenError("plain code has no native implementation")
    dotted = options.against
    if dotted:
        algorithms, cls = _for_class(algorithms, dotted), import_class(dotted)
    runs = []
    for algorithm, settings in itertools.product(
        algorithms, _alternatives(options.set)
    ):
        pinned = _pinned(algorithm.program, settings, bool(dotted))
        keywords = {key: value for key, value in settings.items() if key not in pinned}
        request = Request(
            options.shape,
            pinned,
            keywords,
            options.steps,
            options.samples,
            options.seed,
        )
        runs.append((algorithm, request))
    layout = (
        AUDITED_DTYPES if dotted else DTYPES,
        max(len("spec"), *(len(each.program.name) for each in algorithms)),
        max(LABEL_WIDTH, len(dotted or "")),
    )
    print(header(*layout), flush=True)
    passed = True
    for algorithm, request in runs:
        if len(runs) > len(algorithms):
            print(f"With {described(request.pinned | request.keywords)}:")
        if dotted:
            names = () if options.only is IMPLEMENTATIONS else options.only
            report = audit(algorithm, cls, dotted, request, names)
        else:
            report = verify(
                algorithm, request, options.only, options.compile_all, options.plain
            )
        print("\n".join(report.lines(*layout)), flush=True)
        passed &= report.passes(options.strict)
    return 0 if passed else 1
