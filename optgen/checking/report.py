"""What `verify` has found of one spec, and that as text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from optgen.checking.judging import LARGE, Finding
from optgen.errors import SpecWarning
from optgen.language.printing import statement_text
from optgen.language.program import Program, statements

LABEL_WIDTH = len("fused (uncompiled)")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Row:
    """One implementation on one device."""

    device: str
    label: str
    obstacle: str | None = None
    findings: dict[torch.dtype, Finding] = field(default_factory=dict)
    with_casts: dict[torch.dtype, Finding] = field(default_factory=dict)
    """Where `findings` are from runs with casts off, those of the same runs as they are."""

    def faults(self) -> dict[torch.dtype, Finding]:
        found = [*self.with_casts.items(), *self.findings.items()]
        return {dtype: finding for dtype, finding in found if finding.fault}

    @property
    def agrees(self) -> bool:
        return not self.faults()

    def doubt(self, program: Program) -> str | None:
        """Why the comparisons that count do not show the code to be right, if so."""
        findings = list(self.findings.values())
        small = (
            f"each step is too small beside its weight to show an error of {LARGE:.0%}"
        )
        why = next((each.why_left_out for each in findings if each.why_left_out), small)
        reached, confirmed = (
            {
                statements(program)[event.site[0]].position
                for finding in findings
                for event in getattr(finding, events)
                if event.op == "statement"
            }
            for events in ("reached", "confirmed")
        )
        for statement in statements(program):
            if statement.position in reached - confirmed:
                return f"no comparison that counts has `{statement_text(statement)}` in it: {why}"
        for dtype, finding in self.findings.items():
            if not finding.saw_a_step:
                return f"no comparison counts in {dtype_name(dtype)}: {finding.why_left_out or why}"
        return None


@dataclass
class Report:
    program: Program
    rows: list[Row]
    unreached: list[SpecWarning]
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def passes(self, strict: bool = False) -> bool:
        ran = [row for row in self.rows if not row.obstacle]
        if not ran or not all(row.agrees for row in ran):
            return False
        doubts = (row.doubt(self.program) for row in ran)
        return not (strict and (self.warnings or self.unreached or any(doubts)))

    def lines(
        self, dtypes: tuple[torch.dtype, ...], name_width: int, label_width: int
    ) -> Iterator[str]:
        name = self.program.name
        for row in self.rows:
            lead = f"{name:{name_width}}  {row.device:6}  {row.label:{label_width}}"
            if row.obstacle:
                yield f"{lead}  not run: {row.obstacle}"
                continue
            faults, doubt = row.faults(), row.doubt(self.program)
            shown = row.findings | faults
            cells = "".join(f"{_cell(shown.get(dtype)):>10}" for dtype in dtypes)
            yield f"{lead}{cells}  {'DISAGREES' if faults else 'inconclusive' if doubt else 'ok'}"
            for dtype, finding in faults.items():
                yield f"    {dtype_name(dtype)}: {finding.fault}"
            if doubt and not faults:
                yield f"    {doubt}"
        yield from (
            f"{name}: note: {note}" for note in [*self.notes, *self._left_out()]
        )
        for missed in self.unreached:
            yield f"{missed.position}: not checked: {missed.message}"
        yield from self.warnings

    def _left_out(self) -> Iterator[str]:
        findings = [each for row in self.rows for each in row.findings.values()]
        if left_out := sum(each.left_out for each in findings):
            yield (
                f"{left_out:,} of {sum(each.compared for each in findings):,} comparisons do "
                "not count, as rounding alone decides too much of their step"
            )


def _cell(finding: Finding | None) -> str:
    if finding is None:
        return "-"
    return f"{finding.error:.1e}" if finding.fault or finding.saw_a_step else "?"


def header(dtypes: tuple[torch.dtype, ...], name_width: int, label_width: int) -> str:
    titles = "".join(f"{dtype_name(dtype):>10}" for dtype in dtypes)
    return (
        "Largest error of one step, as a share of that step:\n"
        f"{'spec':{name_width}}  device  {'implementation':{label_width}}{titles}"
    )
