"""`optgen verify --against`: holds any optimizer class to a spec's equations.

The class is a black box. It gets the reference's parameters and gradients at each step,
keeps its states in its own way, and is judged by how it moves the parameters.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from optgen.checking.agreement import Failure, hold, outcomes
from optgen.checking.cases import Case
from optgen.checking.casts import CastsOff, narrowing, without_casts
from optgen.checking.coverage import Event
from optgen.checking.foreign import Foreign
from optgen.checking.judging import Finding, Judge, Outcome
from optgen.checking.recording import Recording
from optgen.checking.report import Report, Row, dtype_name
from optgen.checking.search import Request, Search
from optgen.checking.verification import runnable
from optgen.ir.algorithm import Algorithm
from optgen.language.program import (
    Program,
    assigned,
    expression_of,
    names_in,
    statements,
)

AUDITED_DTYPES = (torch.float64, torch.float32)
_STEPS = 24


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
    """Holds one class to one spec, on the cases that a search has chosen."""

    def __init__(self, program: Program, cls: Any, request: Request) -> None:
        self.program, self.foreign = program, Foreign(cls, program, request)
        self.warnings: list[str] = []
        self.events: set[Event] = set()
        self.search = Search(
            program,
            dataclasses.replace(
                request,
                pinned=request.pinned | self.foreign.lacking,
                steps=request.steps or _STEPS,
                foreign=True,
            ),
        )
        self.cases = self.foreign.suited(self.search.cases())
        self._exact = functools.cache(functools.partial(without_casts, program))
        self._judged = {"", *self._held_outputs()}
        self._asked: set[torch.dtype] = set()
        """The narrower dtypes that the class has asked torch for."""

    def _held_outputs(self) -> set[str]:
        """The outputs that the class keeps under the spec's keys."""
        outputs = _outputs(self.program)
        if not outputs:
            return outputs
        case = self.cases[0]
        recording = Recording(self.program, case, torch.float64, lockstep=False)
        try:
            *_, last = outcomes(recording, self.foreign.maker(case))
        except Failure:  # The audit itself will report it.
            return set()
        held = outputs & {name for _, name in last.tensors}
        for key in sorted(outputs - held):
            self.warnings.append(
                f"the class keeps no state {key!r}, so that was not compared"
            )
        return held

    def _judge(self, program: Program, case: Case, dtype: torch.dtype) -> Judge:
        recording = Recording(program, case, dtype, lockstep=False)
        if dtype is torch.float64:
            self.events |= recording.events(only_finite=False)
        return Judge(recording, lambda key: key[1] in self._judged)

    def _widened(self, recording: Recording, **more: Any) -> list[Outcome]:
        """The class's run with its casts off; empty if it has none, or they stay on."""
        dtype, mode = recording.dtype, CastsOff(recording.dtype)
        if dtype is not torch.float64 and not self._narrower(dtype):
            return []
        if hasattr(self.foreign.cls, "rule"):
            # Its kernels cast where no mode can see it.
            more["implementation"] = "single"
        make = self.foreign.maker(recording.case, **more)
        try:
            with torch.compiler.set_stance("force_eager"):
                found = list(outcomes(recording, make, mode=mode))
        except Failure:
            found = []
        self._asked |= mode.asked
        return found if mode.is_complete and self._narrower(dtype) else []

    def _narrower(self, dtype: torch.dtype) -> set[torch.dtype]:
        """The dtypes below `dtype` that the spec or the class casts to."""
        asked = {each for each in self._asked if each.itemsize < dtype.itemsize}
        return asked | narrowing(self.program, dtype)

    def precision(self, dtype: torch.dtype) -> torch.dtype:
        """The class's narrowest dtype, but for those that the spec casts to as well."""
        own = self._asked - narrowing(self.program, dtype)
        return min([dtype, *own], key=lambda each: each.itemsize)

    def run(self, row: Row, dtype: torch.dtype, cases: list[Case], **more: Any) -> None:
        for index, case in enumerate(cases):
            finding = row.findings.setdefault(dtype, Finding())
            judge = self._judge(self._exact(dtype), case, dtype)
            if widened := self._widened(judge.recording, **more):
                judge.judge(widened, finding)
                finding = row.with_casts.setdefault(dtype, Finding())
            # Beside a run without its casts, one with them shows little, and costs the most.
            if dtype not in row.faults() and (index < 2 or not widened):
                if narrowing(self.program, dtype):
                    judge = self._judge(self.program, case, dtype)
                make = self.foreign.maker(case, **more)
                hold(judge, make, finding, precision=self.precision(dtype))
            if dtype in row.faults():
                return

    def habits(self, rows: list[Row]) -> list[str]:
        """Differences that many classes have, and that are no faults of their equations."""
        found = []
        if (precision := self.precision(torch.float64)).itemsize < 4:
            found.append(
                f"the class rounds to {dtype_name(precision)}, and the spec does not"
            )
        if any(each.changed_gradient for row in rows for each in row.findings.values()):
            found.append("the class overwrites `p.grad`")
        if all(row.agrees for row in rows):
            row = Row("cpu", "")
            self.run(row, torch.float64, [self.cases[:2][-1].but(gaps=True)])
            found += (
                f"the class differs once a gradient has been missing: {finding.fault}"
                for finding in row.faults().values()
            )
        return found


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
    rows = [Row("cpu", name) for name in entrants]
    for row in rows:
        for dtype in AUDITED_DTYPES:
            auditor.run(row, dtype, auditor.cases, **entrants[row.label])
    warnings = list(map(str, algorithm.warnings))
    report = Report(program, rows, [], warnings, auditor.foreign.notes)
    if report.passes():
        report.unreached = auditor.search.goals.missed(auditor.events)
    if any(row.with_casts for row in rows):
        report.notes.append(
            "the table is of runs with casts to narrower dtypes turned off. Runs with "
            "them were held to what their rounding explains"
        )
    for warning in auditor.warnings + auditor.habits(rows):
        report.warnings.append(f"{program.name}: warning: {warning}")
    return report
