"""One run of `optgen verify` or `Spec.verify`: from the user's options to the verdict."""

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optgen.checking.agreement import DTYPES
from optgen.checking.audit import AUDITED_DTYPES, audit
from optgen.checking.cases import Settings, Shape
from optgen.checking.foreign import import_class
from optgen.checking.reference import declared_settings
from optgen.checking.report import LABEL_WIDTH, Report, header
from optgen.checking.search import Request
from optgen.checking.shapes import written_shape
from optgen.checking.verification import verify
from optgen.compiler import IMPLEMENTATIONS, analyse
from optgen.errors import OptgenError, described, no_hyperparameter
from optgen.ir.algorithm import Algorithm
from optgen.language.declarations import Definition
from optgen.language.program import Program
from optgen.optim._runtime.core.options import check_number


@dataclass(frozen=True)
class Options:
    """As the user gave them, unchecked. `Spec.verify` describes them."""

    only: Any
    shapes: Any
    settings: Any
    steps: Any
    against: Any
    strict: bool
    plain: bool
    samples: Any
    seed: Any
    compile_all: bool


@dataclass(frozen=True, repr=False)
class Verification:
    """Its `str` is what `optgen verify` prints. It is true if the spec has `passed`."""

    text: str
    passed: bool
    reports: tuple[Report, ...]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"{self.text}\n{'Passed' if self.passed else 'FAILED'}."


def _implementations(only: Any) -> tuple[str, ...]:
    if only is None:
        return ()
    listed = isinstance(only, Iterable) and not isinstance(only, str)
    names = tuple(only if listed else map(str.strip, str(only).split(",")))
    for name in names or [only]:
        if name not in IMPLEMENTATIONS:
            raise OptgenError(
                f"only: {name!r} is not one of {', '.join(IMPLEMENTATIONS)}"
            )
    return names


def _shapes(given: Any) -> Iterator[Shape]:
    listed = isinstance(given, Iterable) and not isinstance(given, str)
    for each in given if listed else [given]:
        sizes = tuple(each) if isinstance(each, tuple | list) else each
        shape = written_shape(str(sizes)) if isinstance(sizes, tuple | str) else None
        if shape is None:
            raise OptgenError(
                f"shapes: {each!r} is not a shape; give a list such as [(64, 32), (7,)]"
            )
        yield shape


def _alternatives(settings: Any) -> list[Settings]:
    listed = settings if isinstance(settings, tuple | list) else [settings or {}]
    if not all(isinstance(each, Mapping) for each in listed):
        raise OptgenError(f"settings: {settings!r} is not a dict, or a list of them")
    return [
        {str(key): tuple(x) if isinstance(x, list) else x for key, x in each.items()}
        for each in listed or [{}]
    ]


def _check_counts(options: Options) -> None:
    steps = options.steps
    if steps is not None and (type(steps) is not int or steps < 1):
        raise OptgenError(f"steps: {steps!r} is not a whole number above 0")
    for name, value in (("samples", options.samples), ("seed", options.seed)):
        if type(value) is not int:
            raise OptgenError(f"{name}: {value!r} is not a whole number")


def _subject(against: Any) -> tuple[Any, str]:
    """The class to audit, and its label."""
    if isinstance(against, str):
        return import_class(against), against
    if isinstance(against, Definition):
        raise OptgenError(
            f"against: {against.name} is a spec; give `{against.name}.build()`"
        )
    if not callable(against):
        raise OptgenError(
            f"against: give a class or its dotted name, not a {type(against).__name__}"
        )
    return against, getattr(against, "__name__", type(against).__name__)


def _for_class(algorithms: list[Algorithm], dotted: str) -> list[Algorithm]:
    named = [each for each in algorithms if dotted.endswith(f".{each.program.name}")]
    if len(algorithms) > 1 and len(named) != 1:
        names = ", ".join(each.program.name for each in algorithms)
        raise OptgenError(
            f"--against needs one spec, or one of the class's name, but there are {names}"
        )
    return named or algorithms


def _request(
    program: Program, settings: Settings, options: Options, shapes: list[Shape]
) -> Request:
    """Settings that the equations do not see go to the constructor only."""
    defaults = declared_settings(program)
    for key, value in settings.items():
        if key not in (*defaults, "capturable") and options.against is None:
            raise no_hyperparameter(program.name, key, defaults)
        default = defaults.get(key)
        like = default if isinstance(default, int | float | tuple) else ""
        try:
            check_number(key, value, like, True)
        except (TypeError, ValueError) as error:
            raise OptgenError(f"cannot set {key}: {error}") from None
    pinned = {key: value for key, value in settings.items() if key in defaults}
    keywords = {key: value for key, value in settings.items() if key not in pinned}
    return Request(
        shapes, pinned, keywords, options.steps, options.samples, options.seed
    )


def _findings(specs: Sequence[Definition], options: Options) -> Iterator[str | Report]:
    algorithms = [analyse(spec) for spec in specs]
    only, shapes = _implementations(options.only), list(_shapes(options.shapes))
    _check_counts(options)
    if options.plain and set(only) == {"native"}:
        raise OptgenError("plain code has no native implementation")
    if options.plain and options.against is not None:
        raise OptgenError("give `plain` or `against`, not both")
    cls, label = (None, "") if options.against is None else _subject(options.against)
    if cls:
        algorithms = _for_class(algorithms, label)
    runs = [
        (algorithm, _request(algorithm.program, settings, options, shapes))
        for algorithm, settings in itertools.product(
            algorithms, _alternatives(options.settings)
        )
    ]
    layout = (
        AUDITED_DTYPES if cls else DTYPES,
        max(len("spec"), *(len(each.program.name) for each in algorithms)),
        max(LABEL_WIDTH, len(label)),
    )
    yield header(*layout)
    for algorithm, request in runs:
        if len(runs) > len(algorithms):
            yield f"With {described(request.pinned | request.keywords)}:"
        if cls:
            report = audit(algorithm, cls, label, request, only)
        else:
            names = only or IMPLEMENTATIONS
            report = verify(
                algorithm, request, names, options.compile_all, options.plain
            )
        yield report
        yield "\n".join(report.lines(*layout))


def verification(
    specs: Sequence[Definition],
    options: Options,
    show: Callable[[str], None] = lambda text: None,
) -> Verification:
    """`show` gets each part of the text as soon as it is known."""
    texts, reports = [], []
    # A check keeps many small objects, which each collection would visit again.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        for found in _findings(specs, options):
            if isinstance(found, Report):
                reports.append(found)
            else:
                texts.append(found)
                show(found)
    finally:
        gc.set_threshold(*thresholds)
    passed = all(report.passes(options.strict) for report in reports)
    return Verification("\n".join(texts), passed, tuple(reports))
