"""What a race trains: a model, its data and its loss."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Batches = Iterable[Any] | Callable[[], Iterable[Any]]


@dataclass(frozen=True, kw_only=True)
class Task:
    """Take all randomness from torch's global generator, which the race seeds.

    Attributes:
        model: makes a new model
        loss: one number, from the model and a batch
        batches: to train on: a list, a `DataLoader`, or a function that yields them.
            They start again when they run out
        held_out: the same, but finite. Each batch counts alike
        steps: the length of a run, unless `--steps` is given
        threads: for torch; None leaves them as they are
        description: for the head of the report
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    batches: Batches
    held_out: Batches
    steps: int = 300
    threads: int | None = None
    description: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TypeError(
                "`model` must be a function that makes a new model, such as "
                "`lambda: copy.deepcopy(model)`"
            )
        for name in ("batches", "held_out"):
            batches = getattr(self, name)
            if isinstance(batches, Iterator):
                raise TypeError(
                    f"`{name}` is an iterator, which one run would use up; pass the "
                    "function that makes it"
                )
            if not callable(batches) and not isinstance(batches, Iterable):
                raise TypeError(
                    f"`{name}` must be a list, a DataLoader or a function that yields "
                    f"batches, not {batches!r}"
                )
        threads = 1 if self.threads is None else self.threads
        for name, count in (("steps", self.steps), ("threads", threads)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"`{name}` must be a whole number above 0")

    def endless_batches(self) -> Iterator[Any]:
        while True:
            empty = True
            for batch in _one_pass(self.batches):
                empty = False
                yield batch
            if empty:
                raise ValueError("`batches` is empty")

    def held_out_loss(self, model: nn.Module) -> float:
        model.eval()
        with torch.no_grad():
            losses = [float(self.loss(model, x)) for x in _one_pass(self.held_out)]
        model.train()
        if not losses:
            raise ValueError("`held_out` is empty")
        return sum(losses) / len(losses)


def _one_pass(batches: Batches) -> Iterable[Any]:
    return batches() if callable(batches) else batches
