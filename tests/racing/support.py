"""A task that takes milliseconds, and entrants with faults."""

import torch
from torch import nn

from optgen.racing import Task
from optgen.racing.entrants import Entrant, entrants
from optgen.racing.race import Race
from optgen.racing.standings import standings

TASK = f"{__file__}:line"


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def squared_error(model, x):
    return (model(x)[:, 0] - x[:, 0] + x[:, 1]).square().mean()


def line(**changes):
    def batches():
        yield torch.randn(16, 4)

    held_out = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    parts = dict(
        model=network, loss=squared_error, batches=batches, held_out=[held_out]
    )
    return Task(**parts | {"steps": 6, "threads": 1} | changes)


def race(*targets, task=None):
    """The standings by name. A target is a text or a class."""
    field = [
        entrants([x])[0] if isinstance(x, str) else Entrant(x.__name__, x, {})
        for x in targets
    ]
    results = list(Race(task or line(), seeds=2).results(field))
    return {row.name: row for row in standings(results)}


class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= self.change(p, group)

    def change(self, p, group):
        return group["lr"] * p.grad


class Exploding(Descent):
    def change(self, p, group):
        return p * float("inf")


class Raising(Descent):
    def step(self):
        raise RuntimeError("out of order")


class Interrupted(Descent):
    def step(self):
        raise KeyboardInterrupt
