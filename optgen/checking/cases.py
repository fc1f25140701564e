"""A case is one run: settings, parameters, and what is called at which step count."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optgen.errors import described
from optgen.language.program import Passed

Settings = dict[str, Any]
Shape = tuple[int, ...]
SHAPES = ((6, 6), (7,), (3, 4, 5), (5, 9), (), (9, 4), (33, 17), (4, 3, 1, 2))
STEPS = 7
_SCALES = (
    (1, 1), (1e-3, 1), (1, 30), (0.05, 1e-2), (0.3, 3), (1e-4, 1e-8), (1, 1e-4), (30, 0.3),
)  # fmt: skip
"""Sizes of weights and gradients, which the parameters take in turn. Small weights show
a small step, and small gradients show an eps."""
_SCHEDULE = (1.0, 0.9, 0.7, 0.8, 0.95, 0.6, 0.75)


@dataclass(frozen=True)
class Data:
    """Gradients are a steady mean plus noise, and their size changes from step to step."""

    seed: int = 0
    weights: float = 1.0
    gradients: float = 1.0
    noise: float = 0.7
    turns: bool = False
    """Whether the mean changes its sign, halfway through the run."""
    zeros: float = 0.0
    """The share of each gradient's elements that are 0."""
    zero_steps: tuple[int, ...] = ()
    spike_steps: tuple[int, ...] = ()
    nonfinite_steps: tuple[int, ...] = ()
    """At these, the last gradient has a NaN or an infinity, in turn."""
    sparse: bool = False


@dataclass(frozen=True)
class Case:
    settings: Settings
    shapes: Sequence[Shape] = SHAPES
    calls: Sequence[int | str] = range(1, STEPS + 1)
    """A step, by its count, or a method, by its name. The counts may jump."""
    data: Data = Data()
    edits: Sequence[Settings] = ()
    """Other values of hyperparameters for the last few steps, as a scheduler gives them."""
    two_groups: bool = True
    second: Settings = field(default_factory=dict)
    """The second group's own settings."""
    scheduled: bool = True
    gaps: bool = True
    """Whether one parameter's first gradient comes late, and another's goes missing."""

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    @property
    def counts(self) -> list[int]:
        return [call for call in self.calls if isinstance(call, int)]

    def with_counts(self, counts: Iterable[int]) -> "Case":
        """The same methods, before and after other steps."""
        first = self.calls.index(self.counts[0])
        after = self.calls[first + len(self.counts) :]
        return self.but(calls=[*self.calls[:first], *sorted(set(counts)), *after])

    @property
    def description(self) -> str:
        second = (
            f" (in the second group, {described(self.second)})" if self.second else ""
        )
        return (described(self.settings) or "the default settings") + second

    def grouped(self, tensors: list[Tensor]) -> list[Any]:
        if not self.two_groups or len(tensors) < 3:
            return tensors
        return [{"params": tensors[:-2]}, {"params": tensors[-2:], **self.second}]

    def schedule(
        self, groups: list[dict[str, Any]], rates: list[Any], index: int
    ) -> None:
        """Sets the hyperparameters for the step at `index`. `rates` are the groups' first."""
        for group, own, lr in zip(groups, ({}, self.second), rates, strict=False):
            settings = self.settings | own
            group.update({name: settings[name] for edit in self.edits for name in edit})
            if self.scheduled and type(lr) in (int, float):
                group["lr"] = lr * _SCHEDULE[index % len(_SCHEDULE)]
            group.update(self.edit_at(index))

    def edit_at(self, index: int) -> Settings:
        turn = index - (len(self.counts) - len(self.edits))
        return self.edits[turn] if 0 <= turn < len(self.edits) else {}

    def _scales(self) -> list[tuple[float, float]]:
        turns = range(self.data.seed, self.data.seed + len(self.shapes))
        return [_SCALES[turn % len(_SCALES)] for turn in turns]

    def _normal(self, random: torch.Generator) -> list[Tensor]:
        return [
            torch.randn(shape, generator=random, dtype=torch.float64)
            for shape in self.shapes
        ]

    def weights(self) -> list[Tensor]:
        drawn = self._normal(torch.Generator().manual_seed(2 * self.data.seed))
        return [
            x * (scale * self.data.weights)
            for x, (scale, _) in zip(drawn, self._scales(), strict=True)
        ]

    def gradients(self) -> Iterator[list[Tensor | None]]:
        """Those of each step in turn."""
        data, random = self.data, torch.Generator().manual_seed(2 * self.data.seed + 1)
        means, steps = self._normal(random), len(self.counts)
        for step in range(1, steps + 1):
            size = 3 ** (
                2 * float(torch.rand((), generator=random, dtype=torch.float64)) - 1
            )
            size *= (
                0 if step in data.zero_steps else 100 if step in data.spike_steps else 1
            )
            direction = -1 if data.turns and 2 * step > steps else 1
            grads: list[Tensor | None] = []
            for mean, noise, (_, scale) in zip(
                means, self._normal(random), self._scales(), strict=True
            ):
                grad = (direction * mean + data.noise * noise) * (
                    size * scale * data.gradients
                )
                if data.zeros:
                    grad *= (
                        torch.rand(grad.shape, generator=random, dtype=grad.dtype)
                        > data.zeros
                    )
                is_gap = self.gaps and (step, len(grads)) in ((2, 1), (1, 2))
                grads.append(None if is_gap or data.sparse and not grad.ndim else grad)
            if step in data.nonfinite_steps and grads[-1] is not None:
                turn = data.nonfinite_steps.index(step) % 3
                grads[-1].view(-1)[-1:] = (math.nan, math.inf, -math.inf)[turn]
            yield grads

    def inputs(self, declared: Sequence[Passed], index: int) -> dict[str, Any]:
        """Those of the step at `index`. They are positive, as a loss or a curvature
        mostly is, but for an odd seed."""
        random = torch.Generator().manual_seed(1000 * self.data.seed + index)

        def value(noise: Tensor, scale: float) -> Tensor:
            return scale * (0.5 + noise if self.data.seed % 2 else (0.7 * noise).exp())

        scales = [scale * self.data.gradients for _, scale in self._scales()]
        return {
            each.key: (
                float(value(torch.randn((), generator=random, dtype=torch.float64), 1))
                if each.is_scalar
                else list(map(value, self._normal(random), scales))
            )
            for each in declared
        }


def give_gradients(
    params: list[Tensor], grads: list[Tensor | None], sparse: bool
) -> None:
    """Gives each parameter a copy. A sparse one holds every row, those of zeros too."""
    for p, grad in zip(params, grads, strict=True):
        p.grad = None if grad is None else grad.to(p, copy=True)
        if sparse and p.grad is not None:
            rows = torch.arange(len(p), device=p.device).unsqueeze(0)
            p.grad = torch.sparse_coo_tensor(
                rows, p.grad, p.shape, check_invariants=True
            )
