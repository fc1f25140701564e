"""`optgen verify`: a spec's own implementations, in each dtype and on each device."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from optgen import compiler
from optgen.checking.agreement import DTYPES, hold
from optgen.checking.cases import Settings
from optgen.checking.casts import narrowing, without_casts
from optgen.checking.hazards import hazards
from optgen.checking.judging import Finding, Judge
from optgen.checking.precision import shortfalls
from optgen.checking.recording import Recording, arithmetic_dtype
from optgen.checking.report import Report, Row, dtype_name
from optgen.checking.search import Request, Search
from optgen.errors import SpecError
from optgen.ir.algorithm import Algorithm
from optgen.language.program import Program

Build = Callable[[Program], Any]
"""Gives the optimizer class for a program."""


def devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return ["cpu"] + ([accelerator.type] if accelerator else [])


@contextmanager
def runnable(algorithm: Algorithm) -> Iterator[None]:
    """Some mistakes, such as matrices that do not fit, show only when a spec runs."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        program = algorithm.program
        raise SpecError(
            f"{program.name} fails when it runs: {error}", program.position
        ) from error


class Entrant(NamedTuple):
    """A row of the table, and how to run it."""

    row: Row
    keywords: Settings
    dtypes: Sequence[torch.dtype]
    compiled: bool = False


def _compiler_is_on() -> bool:
    """torch has settings under which `torch.compile` runs its function as it is."""
    with torch.compiler.set_stance("default"):
        return bool(
            torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")()
        )


def _entrants(
    device: str, obstacles: dict[str, str | None], keywords: Settings, compile_all: bool
) -> Iterator[Entrant]:
    dtypes = DTYPES[1:] if device == "mps" else DTYPES
    for name, obstacle in obstacles.items():
        options = keywords | {"implementation": name}
        if name != "fused" or obstacle:
            row = Row(device, name, obstacle)
            yield Entrant(row, options, () if obstacle else dtypes)
            continue
        compiled: Sequence[torch.dtype] = dtypes if compile_all else (torch.float32,)
        if _compiler_is_on():
            yield Entrant(Row(device, name), options, compiled, compiled=True)
        else:
            compiled = ()
            yield Entrant(Row(device, name, "torch.compile is turned off"), options, ())
        if others := [dtype for dtype in dtypes if dtype not in compiled]:
            yield Entrant(Row(device, "fused (uncompiled)"), options, others)


class Checker:
    """Holds classes to one spec, on the cases that a search has chosen."""

    def __init__(self, program: Program, request: Request) -> None:
        self.program, self.search = program, Search(program, request)
        self.cases = self.search.cases()
        self._exact = functools.cache(functools.partial(without_casts, program))

    def judge(self, index: int, dtype: torch.dtype, casts: bool) -> Judge:
        program = self.program if casts else self._exact(arithmetic_dtype(dtype))
        return Judge(Recording(program, self.cases[index], dtype))

    def run(
        self,
        entrants: Sequence[Entrant],
        build: Build,
        dtype: torch.dtype,
        code: Program,
    ) -> None:
        """Adds to the findings of `entrants`. `code` is what they are compiled from."""
        entrants = [each for each in entrants if dtype in each.dtypes]
        runs = [(False, build(without_casts(code, arithmetic_dtype(dtype))))]
        if narrowing(self.program, arithmetic_dtype(dtype)):
            runs.append((True, build(code)))
        # 16-bit tensors go through float32's code, so they need fewer cases.
        for index in range(len(self.cases if dtype.itemsize > 2 else self.cases[:2])):
            # Runs with casts show little, and cost the most.
            for casts, cls in runs if index < 2 or dtype is torch.float32 else runs[:1]:
                if all(dtype in each.row.faults() for each in entrants):
                    return
                judge = self.judge(index, dtype, casts)
                for entrant in entrants:
                    self._hold(entrant, cls, judge, casts)

    def _hold(self, entrant: Entrant, cls: Any, judge: Judge, casts: bool) -> None:
        row, case = entrant.row, judge.recording.case
        findings = row.with_casts if casts else row.findings
        finding = findings.setdefault(judge.recording.dtype, Finding())
        make = functools.partial(cls, **case.settings, **entrant.keywords)
        stance = "default" if entrant.compiled else "force_eager"
        with torch.compiler.set_stance(stance):
            hold(judge, make, finding, row.device)


def verify(
    algorithm: Algorithm,
    request: Request,
    names: Collection[str] = compiler.IMPLEMENTATIONS,
    compile_all: bool = False,
    plain: bool = False,
) -> Report:
    """With `plain`, the code is that of `generate --plain`."""
    program, classes = algorithm.program, dict[str, Any]()
    cls: Any = compiler.build_class(program)
    if plain:
        names = [name for name in names if name in compiler.PLAIN_IMPLEMENTATIONS]
    else:
        classes[repr(program.body)] = cls

    def build(code: Program) -> Any:
        if (key := repr(code.body)) not in classes:
            builder = compiler.build_plain_class if plain else compiler.build_class
            classes[key] = builder(code)
        return classes[key]

    with runnable(algorithm):
        checker = Checker(program, request)
    entrants: list[Entrant] = []
    for device in devices():
        obstacles = {
            each.name: each.obstacle(torch.device(device))
            for each in cls.rule.implementations
            if each.name in names
        }
        entrants += _entrants(device, obstacles, request.keywords, compile_all)
    for dtype in DTYPES:
        checker.run(entrants, build, dtype, program)
    search = checker.search
    report = Report(program, [each.row for each in entrants], search.unreached())
    report.warnings += map(str, algorithm.warnings)
    if report.passes():
        with runnable(algorithm):
            found = hazards(
                cls,
                search.usual_settings(),
                checker.cases[0].shapes,
                search.admission.opening,
            )
            narrow = shortfalls(cls, search.usual_settings(), search.admission.opening)
            report.warnings += (
                f"{program.name}: warning: {each}" for each in (*found, *narrow)
            )
    if casts := narrowing(program, torch.float64):
        dtypes = " and ".join(sorted(map(dtype_name, casts)))
        report.notes.append(
            f"the table is of runs without the casts to {dtypes}, whose rounding would "
            "hide errors. Runs with them were held to what that rounding explains"
        )
    return report
