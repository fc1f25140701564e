"""`optgen verify --against`: holds any optimizer class to a spec's equations.

The class is a black box. It gets the reference's parameters and gradients at each step,
keeps its states in its own way, and is judged by how it moves the parameters.
"""

import dataclasses
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from optgen.checking.agreement import Failure, Make, hold, outcomes
from optgen.checking.cases import Case, Settings
from optgen.checking.casts import CastsOff, narrowing, without_casts
from optgen.checking.coverage import Event
from optgen.checking.judging import Finding, Judge
from optgen.checking.recording import Recording
from optgen.checking.report import Report, Row, dtype_name
from optgen.checking.search import Request, Search
from optgen.checking.verification import runnable
from optgen.errors import OptgenError, suggestion
from optgen.ir.algorithm import Algorithm
from optgen.language.program import (
    REQUIRED,
    Program,
    assigned,
    expression_of,
    names_in,
    statements,
)

AUDITED_DTYPES = (torch.float64, torch.float32)
_STEPS = 24


def import_class(dotted: str) -> Callable[..., Any]:
    """The class of that name, from the current folder or an installed package."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    first, *rest = dotted.replace(":", ".").split(".")
    if not rest or not all(map(str.isidentifier, (first, *rest))):
        raise OptgenError(
            f"--against takes a dotted name such as torch.optim.AdamW, not {dotted!r}"
        )
    try:
        found: Any = importlib.import_module(first)
        for name in rest:
            if not hasattr(found, name) and hasattr(found, "__path__"):
                if importlib.util.find_spec(f"{found.__name__}.{name}"):
                    importlib.import_module(f"{found.__name__}.{name}")
            if not hasattr(found, name):
                raise OptgenError(
                    f"{found.__name__} has no `{name}`{suggestion(name, dir(found))}"
                )
            found = getattr(found, name)
    except OptgenError:
        raise
    except (Exception, SystemExit) as error:
        raise OptgenError(
            f"cannot import {dotted}: {type(error).__name__}: {error}"
        ) from None
    if not callable(found) or hasattr(found, "patched"):
        raise OptgenError(f"{dotted} is not an optimizer class")
    cls: Callable[..., Any] = found
    return cls


def _outputs(program: Program) -> set[str]:
    """The keys of the states on which the parameter does not depend, such as an average."""
    needed, count = {program.param}, 0
    while len(needed) > count:
        count = len(needed)
        for statement in statements(program):
            if needed.intersection(assigned((statement,))):
                needed |= names_in(expression_of(statement))
    return {s.key for s in program.stored if s.name not in needed and not s.is_mode}


class Auditor:
    """Holds classes that have the constructor of `cls` to one spec."""

    def __init__(self, program: Program, cls: Any, request: Request) -> None:
        self.program, self.cls, self.keywords = program, cls, request.keywords
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.events: set[Event] = set()
        self._narrows = False
        declared = {h.name: h.default for h in program.hyperparameters} | {
            "maximize": False
        }
        self.lacking = self._lacking(list(declared))
        if unset := [
            n for n in self.lacking if n in request.pinned or declared[n] is REQUIRED
        ]:
            raise OptgenError(f"{cls.__name__} takes no `{unset[0]}`")
        pinned = request.pinned | {name: declared[name] for name in self.lacking}
        steps = request.steps or _STEPS
        self.search = Search(
            program,
            dataclasses.replace(request, pinned=pinned, steps=steps, foreign=True),
        )
        self.cases = self._suited(self.search.cases())
        self._exact = functools.cache(functools.partial(without_casts, program))
        self._judged = {"", *self._held_outputs()}

    def _lacking(self, names: list[str]) -> list[str]:
        try:
            parameters = inspect.signature(self.cls).parameters
        except ValueError:
            return ["maximize"]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        lacking = [
            n
            for n in names
            if n not in parameters and (n == "maximize" or not takes_any)
        ]
        if shown := [f"`{name}`" for name in lacking if name != "maximize"]:
            self.notes.append(
                f"the class takes no {', '.join(shown)}, so the spec keeps its default"
            )
        return lacking

    def _make(self, cls: Any, case: Case, **more: Any) -> Make:
        settings = {k: x for k, x in case.settings.items() if k not in self.lacking}

        def make(params: list[Any]) -> Any:
            optimizer = cls(params, **settings | self.keywords | more)
            if "train" not in case.calls[:1] and hasattr(optimizer, "train"):
                optimizer.train()
            return optimizer

        return make

    def _suited(self, cases: list[Case]) -> list[Case]:
        """The cases that the class accepts, without what it has no means for."""
        is_torchs = isinstance(self.cls, type) and issubclass(
            self.cls, torch.optim.Optimizer
        )
        suited, refusals = [], []
        for case in cases:
            case = case.but(two_groups=is_torchs)
            params = [x.float().requires_grad_() for x in case.weights()]
            try:
                optimizer = self._make(self.cls, case)(case.grouped(params))
            except Exception as error:
                refusals.append(f"{case.description} ({type(error).__name__}: {error})")
                if case.settings == cases[0].settings:
                    raise OptgenError(
                        f"{self.cls.__name__} cannot be made with {refusals[0]}"
                    ) from None
                continue
            groups = getattr(optimizer, "param_groups", [{}])
            calls = [
                x for x in case.calls if isinstance(x, int) or hasattr(optimizer, x)
            ]
            suited.append(case.but(calls=calls, scheduled="lr" in groups[0]))
        if refusals:
            self.notes.append(
                f"the class refuses {len(refusals)} of {len(cases)} cases, such as {refusals[0]}"
            )
        return suited

    def _held_outputs(self) -> set[str]:
        """The outputs that the class keeps under the spec's keys."""
        outputs = _outputs(self.program)
        if not outputs:
            return outputs
        case = self.cases[0]
        recording = Recording(self.program, case, torch.float64, lockstep=False)
        try:
            *_, last = outcomes(recording, self._make(self.cls, case))
        except Failure:  # The audit itself will report it.
            return set()
        held = outputs & {name for _, name in last.tensors}
        for key in sorted(outputs - held):
            self.warnings.append(
                f"the class keeps no state {key!r}, so that was not compared"
            )
        return held

    def judge(self, case: Case, dtype: torch.dtype, casts: bool) -> Judge:
        program = self.program if casts else self._exact(dtype)
        recording = Recording(program, case, dtype, lockstep=False)
        if dtype is torch.float64:
            self.events |= recording.events()
        return Judge(recording, lambda key: key[1] in self._judged)

    def run(self, cls: Any, row: Row, dtype: torch.dtype, **more: Any) -> None:
        for case in self.cases:
            if dtype not in row.faults():
                self._case(cls, case, row, dtype, more)

    def _case(
        self, cls: Any, case: Case, row: Row, dtype: torch.dtype, more: Settings
    ) -> None:
        make, counted = self._make(cls, case, **more), row.findings.setdefault(
            dtype, Finding()
        )
        # A generated class's kernels cast by themselves, where no mode can see it.
        eager = {"implementation": "single"} if hasattr(cls, "rule") else {}
        casts, mode = narrowing(self.program, dtype), CastsOff(dtype)
        exact, widened = self.judge(case, dtype, casts=False), []
        if dtype is torch.float64 or row.with_casts or self._narrows:
            make_eager = self._make(cls, case, **more | eager)
            try:
                with torch.compiler.set_stance("force_eager"):
                    widened = list(outcomes(exact.recording, make_eager, mode=mode))
            except Failure:
                mode.is_complete = False
        self._narrows |= bool(mode.asked)
        precision = min([dtype, *mode.asked - casts], key=lambda each: each.itemsize)
        warning = f"the class rounds to {dtype_name(precision)}, and the spec does not"
        if precision.itemsize < 4 and warning not in self.warnings:
            self.warnings.append(warning)
        if mode.is_complete and widened and (mode.asked or casts):
            exact.judge(widened, counted)
            if not any(case is each for each in self.cases[:2]):
                return  # Runs with casts show little, and cost the most.
            counted = row.with_casts.setdefault(dtype, Finding())
        if dtype not in row.faults():
            as_it_is = self.judge(case, dtype, casts=True) if casts else exact
            hold(as_it_is, make, counted, precision=precision)

    def with_gaps(self) -> None:
        """Many classes count steps for a whole group, which is a difference, but no fault."""
        case, row = self.cases[min(1, len(self.cases) - 1)].but(gaps=True), Row(
            "cpu", ""
        )
        self._case(self.cls, case, row, torch.float64, {})
        for finding in row.faults().values():
            self.warnings.append(
                f"the class differs once a gradient has been missing: {finding.fault}"
            )


def audit(
    algorithm: Algorithm,
    cls: Any,
    label: str,
    request: Request,
    names: Sequence[str] = (),
) -> Report:
    """With `names`, there is a row for each of those values of `implementation`."""
    program = algorithm.program
    with runnable(algorithm):
        auditor = Auditor(program, cls, request)
    entrants = {name: {"implementation": name} for name in names} or {label: {}}
    rows = []
    for name, keywords in entrants.items():
        rows.append(Row("cpu", name))
        for dtype in AUDITED_DTYPES:
            auditor.run(cls, rows[-1], dtype, **keywords)
    report = Report(
        program, rows, [], list(map(str, algorithm.warnings)), auditor.notes
    )
    if report.passes():
        report.unreached = auditor.search.goals.missed(auditor.events)
        auditor.with_gaps()
    if any(row.with_casts for row in rows):
        report.notes.append(
            "the table is of runs with casts to narrower dtypes turned off. Runs with them were "
            "held to what their rounding explains"
        )
    report.warnings += (f"{program.name}: warning: {each}" for each in auditor.warnings)
    return report
