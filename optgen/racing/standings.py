"""What the runs say: each entrant's loss and spread, and how it compares with a baseline."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from optgen.racing.race import Result
from optgen.racing.sweep import WIDENINGS
from optgen.racing.training import Run


@dataclass
class Curve:
    """Over the seeds, at each time that the held-out loss was taken."""

    steps: list[int]
    losses: list[float]
    spreads: list[float]
    seconds: list[float]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Curve":
        losses = list(zip(*(run.losses for run in runs), strict=True))
        seconds = zip(*(run.seconds for run in runs), strict=True)
        return cls(
            runs[0].steps,
            list(map(statistics.mean, losses)),
            list(map(statistics.stdev, losses)),
            list(map(statistics.median, seconds)),
        )

    def reaching(self, target: float) -> tuple[int, float] | tuple[None, None]:
        """The steps and seconds at which it first falls to `target`, by interpolation."""
        at = next((i for i, loss in enumerate(self.losses) if loss <= target), None)
        if at is None:
            return None, None
        if at == 0:
            return 0, 0.0
        back = (target - self.losses[at]) / (self.losses[at - 1] - self.losses[at])
        steps, seconds = (
            x[at] - back * (x[at] - x[at - 1]) for x in (self.steps, self.seconds)
        )
        return round(steps), seconds


@dataclass
class Standing:
    """A row of the table. Without a `curve` it has no loss, and `verdict` says why."""

    result: Result
    curve: Curve | None
    verdict: str
    steps_to_baseline: int | None = None
    seconds_to_baseline: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def rate(self) -> float | None:
        return self.result.finals[0].rate if self.result.finals else None

    @property
    def loss(self) -> float:
        return self.curve.losses[-1] if self.curve else float("inf")

    @property
    def spread(self) -> float:
        return self.curve.spreads[-1] if self.curve else 0.0

    @property
    def state_bytes(self) -> int | None:
        return max(
            (x.state_bytes for x in self.result.finals if x.finished), default=None
        )

    def against(self, other: "Standing") -> str:
        if abs(self.loss - other.loss) <= self.spread + other.spread:
            return "tie"
        return "better" if self.loss < other.loss else "worse"


def standings(results: Sequence[Result]) -> list[Standing]:
    """The lowest loss first."""
    rows = list(map(_standing, results))
    finishers = [row for row in rows if row.curve]
    # Spec files hold what is on trial, so the first that was given by name goes first.
    baseline = min(finishers, key=lambda row: row.result.from_file, default=None)
    for row in finishers:
        assert baseline and row.curve
        row.verdict = "baseline" if row is baseline else row.against(baseline)
        reached = row.curve.reaching(baseline.loss)
        row.steps_to_baseline, row.seconds_to_baseline = reached
    return sorted(rows, key=lambda row: (row.loss, row.verdict == "failed"))


def _standing(result: Result) -> Standing:
    if result.error:
        return Standing(result, None, "failed", notes=[result.error])
    # A mean over the seeds that survived would flatter it.
    finished = result.finals and all(run.finished for run in result.finals)
    row = Standing(result, Curve.of(result.finals) if finished else None, "diverged")
    rates = [run.rate for run in result.sweep]
    if not result.finals:
        span = f"at every rate from {rates[0]:g} to {rates[-1]:g}" if rates[0] else ""
        row.notes.append(f"it diverged {span}".strip())
    elif not finished:
        count = sum(run.diverged for run in result.finals)
        row.notes.append(f"it diverged on {count} of {len(result.finals)} seeds")
    if rates == [None]:
        row.notes.append("it ran with no `lr`, so it had no sweep")
    elif row.rate in (rates[0], rates[-1]):
        row.notes.append(
            f"its best rate is still at the edge after {WIDENINGS} widenings; "
            "its setting `lr` moves the sweep"
        )
    if row.curve and row.loss >= row.curve.losses[0]:
        row.notes.append("it ends no lower than it began")
    if raised := [run for run in result.sweep if run.error]:
        at = ", ".join(f"{run.rate:g}" for run in raised)
        row.notes.append(f"at lr {at} it raised {raised[0].error}")
    return row
