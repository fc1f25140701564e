"""One run: an entrant trains a task's model at one rate, from one seed."""

import functools
import math
import random
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from optgen.measuring import timing
from optgen.measuring.memory import state_bytes
from optgen.racing.driving import Driver
from optgen.racing.task import Task

WARM_UP = 0.1
"""As a share of the steps."""
_SEEDS_APART = 1_000_003


@dataclass
class Run:
    """The lists have an item for each time that the held-out loss was taken."""

    rate: float | None
    seed: int
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """Of the steps so far: forward, backward and the optimizer."""
    state_bytes: int = 0
    diverged: bool = False
    error: str = ""

    @property
    def finished(self) -> bool:
        return not (self.diverged or self.error)

    @property
    def loss(self) -> float:
        return self.losses[-1] if self.finished else math.inf


def rate_factor(schedule: str, step: int, steps: int) -> float:
    """Steps count from 1. The factor is never 0, which some classes refuse."""
    warm = max(1, round(WARM_UP * steps))
    if step <= warm:
        return step / warm
    return 1.0 if schedule == "constant" else (steps + 1 - step) / (steps + 1 - warm)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def train(
    task: Task,
    make_driver: Callable[[nn.Module], Driver],
    run: Run,
    stops: Collection[int],
    progress: Callable[[], object] = bool,
) -> Run:
    """Fills `run` in. The held-out loss is taken at first, and after the steps `stops`."""
    model = None
    try:
        _seed_all(run.seed)
        model = task.model()
        _train(task, model, make_driver(model), run, stops, progress)
    except (Exception, SystemExit) as error:
        # A decomposition, or a loss that checks its input, raises on what has blown up.
        run.diverged = isinstance(error, torch.linalg.LinAlgError | OverflowError) or (
            model is not None and not _is_finite(model)
        )
        run.error = "" if run.diverged else described(error)
    return run


def _train(
    task: Task,
    model: nn.Module,
    driver: Driver,
    run: Run,
    stops: Collection[int],
    progress: Callable[[], object],
) -> None:
    batches, probes = task.endless_batches(), torch.Generator().manual_seed(run.seed)
    seconds = 0.0
    # To seed every device takes longer than a small model's step.
    on_cpu = all(p.is_cpu for p in model.parameters())
    reseed = torch.default_generator.manual_seed if on_cpu else torch.manual_seed

    def evaluate(step: int) -> None:
        reseed(0)
        driver.switch("eval")
        loss = task.held_out_loss(model)
        driver.switch("train")
        run.diverged |= not math.isfinite(loss)
        if not run.diverged:
            run.steps.append(step)
            run.losses.append(loss)
            run.seconds.append(seconds)

    def take_step(batch: object) -> None:
        loss = driver.step(lambda: task.loss(model, batch), probes)
        run.diverged = not math.isfinite(loss)

    evaluate(0)
    for step in range(1, task.steps + 1):
        # An optimizer that draws random numbers must not shift the batches or dropout.
        reseed(run.seed * _SEEDS_APART + step)
        driver.scale_rates(rate_factor(driver.schedule, step, task.steps))
        seconds += timing.seconds(functools.partial(take_step, next(batches)))
        progress()
        if step in stops:
            evaluate(step)
        if run.diverged:
            return
    run.state_bytes = state_bytes(driver.optimizer)
    first, last = run.losses[0], run.losses[-1]
    run.diverged = last - first > max(abs(first), 1)


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _is_finite(model: nn.Module) -> bool:
    tensors = (x for p in model.parameters() for x in (p, p.grad) if x is not None)
    return all(x.to_dense().isfinite().all() for x in tensors)
