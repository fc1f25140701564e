"""Takes each entrant through a sweep of `lr`, and then through new seeds at its best."""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from optgen import optim
from optgen.measuring.contest import machine
from optgen.racing.driving import Driver
from optgen.racing.entrants import Entrant, is_rate
from optgen.racing.sweep import LEAST_RATES, best_rate
from optgen.racing.task import Task
from optgen.racing.training import Run, described, train

_USUAL_RATE = 1e-3
"""The middle of the sweep of a class that has no default."""
_EVALUATIONS = 16
_SWEEP_SEED = 0
_FALLBACK = Entrant("AdamW", optim.AdamW, {})


@dataclass
class Result:
    name: str
    from_file: bool
    schedule: str = ""
    fallback_rate: float | None = None
    sweep: list[Run] = field(default_factory=list)
    finals: list[Run] = field(default_factory=list)
    """At the best rate, on seeds that had no part in choosing it."""
    error: str = ""


class Race:
    def __init__(self, task: Task, seeds: int = 3) -> None:
        self.task, self.seeds = task, seeds
        self.fallback_rate: float | None = None
        """AdamW's best rate, once that is known."""
        self._fallback_sweep: dict[float | None, Run] = {}
        self._bar = tqdm(disable=True)
        self._steps_after = 0
        """What the later entrants are expected to take, for the bar."""

    def model_size(self) -> int:
        return sum(p.numel() for p in self.task.model().parameters() if p.requires_grad)

    def title(self) -> str:
        return (
            f"{self.task.description}: {self.model_size():,} parameters, "
            f"{self.task.steps} steps, {self.seeds} seeds"
        )

    def machine(self) -> str:
        on_gpu = any(p.is_cuda for p in self.task.model().parameters())
        with _threads(self.task.threads):
            return machine("cuda" if on_gpu else "cpu")

    def refusal(self, entrant: Entrant) -> str:
        """Why it cannot even start, if it cannot."""
        try:
            self._prepared(entrant)
        except (Exception, SystemExit) as error:
            return described(error)
        return ""

    def results(self, entrants: Sequence[Entrant]) -> Iterator[Result]:
        share = (LEAST_RATES + self.seeds) * self.task.steps
        style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        bar = tqdm(
            total=share * len(entrants), leave=False, bar_format=style, mininterval=0.5
        )
        with bar as self._bar, _threads(self.task.threads):
            for index, entrant in enumerate(entrants):
                self._steps_after = share * (len(entrants) - index - 1)
                yield self._result(entrant)

    def _prepared(self, entrant: Entrant) -> tuple[float | None, Driver]:
        """The middle of its sweep, or None if it takes no rate; and a trial optimizer."""
        model, arguments = self.task.model(), inspect.signature(entrant.cls).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in arguments.values())
        declared = arguments.get(entrant.rate_key)
        default = declared.default if declared else None
        centre = float(default) if default and is_rate(default) else _USUAL_RATE
        if "lr" in entrant.settings or not (declared or takes_any):
            given = entrant.settings.get("lr")
            return given, Driver(entrant, model, given)
        try:
            return centre, Driver(entrant, model, centre)
        except (TypeError, ValueError):
            if default is not None:
                raise
            # It may set its own step size, and refuse ours.
            return None, Driver(entrant, model, None)

    def _result(self, entrant: Entrant) -> Result:
        result = Result(entrant.name, entrant.file is not None)
        if refusal := self.refusal(entrant):
            result.error = refusal
            return result
        centre, trial = self._prepared(entrant)
        result.schedule = trial.schedule
        if trial.needs_fallback_rate():
            if self.fallback_rate is None:
                self._sweep(_FALLBACK, self._prepared(_FALLBACK)[0], None)
            result.fallback_rate = self.fallback_rate
        result.sweep, best = self._sweep(entrant, centre, result.fallback_rate)
        if best is None:
            result.error = result.sweep[0].error
            return result
        for seed in range(1, self.seeds + 1):
            run = Run(best.rate, _SWEEP_SEED + seed)
            self._train(entrant, run, result.fallback_rate, self.seeds - seed)
            result.finals.append(run)
            result.error = result.error or run.error
        return result

    def _sweep(
        self, entrant: Entrant, centre: float | None, fallback_rate: float | None
    ) -> tuple[list[Run], Run | None]:
        """The runs from the lowest rate up, and the best of them if any finished."""
        runs = self._fallback_sweep if entrant == _FALLBACK else {}

        def loss_at(rate: float | None) -> float:
            if rate not in runs:
                to_come = max(0, LEAST_RATES - len(runs) - 1) + self.seeds
                run = Run(rate, _SWEEP_SEED)
                runs[rate] = self._train(entrant, run, fallback_rate, to_come)
            return runs[rate].loss

        if centre is None:
            # With nothing to choose, this run still builds the kernels off the clock.
            best = runs[None] if loss_at(None) < math.inf else None
        else:
            best = runs.get(best_rate(centre, loss_at))
        if best and entrant == _FALLBACK:
            self.fallback_rate = best.rate
        return sorted(runs.values(), key=lambda run: run.rate or 0), best

    def _train(
        self, entrant: Entrant, run: Run, fallback_rate: float | None, to_come: int
    ) -> Run:
        steps, bar = self.task.steps, self._bar
        bar.total = bar.n + (1 + to_come) * steps + self._steps_after
        rate = "" if run.rate is None else f", lr {run.rate:g}"
        bar.set_description_str(f"{entrant.name}{rate}, seed {run.seed}")
        count = 1 if run.seed == _SWEEP_SEED else _EVALUATIONS
        stops = {math.ceil(steps * (index + 1) / count) for index in range(count)}
        make = functools.partial(
            Driver, entrant, rate=run.rate, fallback_rate=fallback_rate
        )
        return train(self.task, make, run, stops, bar.update)


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
