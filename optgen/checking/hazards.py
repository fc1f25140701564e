"""Looks for a NaN or an infinity that a spec makes of ordinary input."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from optgen.checking.admission import accepted_shapes
from optgen.checking.cases import SHAPES, Settings, Shape
from optgen.checking.feeding import made_up_inputs
from optgen.errors import described
from optgen.optim._runtime.core.terms import Unsteppable

_CASES = {
    "ordinary input": (1, 1, 1),
    "a zero gradient": (1, 0, 1),
    "zero weights": (0, 1, 1),
    "lr = 0": (1, 1, 0),
    "zero weights and a zero gradient": (0, 0, 1),
    "lr = 0 and a zero gradient": (1, 0, 0),
}
"""Factors for the weights, the gradient and the learning rate."""


def hazards(
    cls: type,
    configurations: list[Settings],
    shapes: Sequence[Shape] = SHAPES,
    opening: Sequence[str] = ("train",),
) -> Iterator[str]:
    """One line for each equation at which a stored value stops being finite.

    `opening` are the methods to call first, where the class has them.
    """
    seen = set()
    for settings in configurations:
        for shape in accepted_shapes(cls, settings, shapes)[:2]:
            for case, factors in _CASES.items():
                try:
                    equation = _first_nonfinite(cls, settings, shape, opening, *factors)
                except Unsteppable:  # This shape does not go with these settings.
                    break
                if equation and equation not in seen:
                    seen.add(equation)
                    changed = f" (with {described(settings)})" if settings else ""
                    yield f"{case} gives NaN or infinity in `{equation}`{changed}"


def _first_nonfinite(
    cls: type,
    settings: Settings,
    shape: Shape,
    opening: Sequence[str],
    weights: int,
    slope: int,
    rate: int,
) -> str | None:
    def stepping() -> Iterator[tuple[Any, torch.Tensor]]:
        """Stops before each step."""
        random = torch.Generator().manual_seed(0)
        p = weights * torch.randn(shape, generator=random)
        optimizer: Any = cls([p], **settings, implementation="single")
        if not rate and type(optimizer.defaults.get("lr")) in (int, float):
            optimizer.param_groups[0]["lr"] = 0.0
        for name in opening:
            getattr(optimizer, name, bool)()
        while True:
            p.grad = slope * torch.randn(shape, generator=random)
            if optimizer.rule.sparse == "only":
                p.grad = (p.grad + 1).to_sparse() * slope
            yield optimizer, p
            optimizer.step(**made_up_inputs(optimizer))

    for _, (optimizer, p) in zip(range(4), stepping(), strict=False):
        stored = (p, *optimizer.state.get(p, {}).values())
    if all(torch.as_tensor(x).isfinite().all() for x in stored):
        return None
    found = (
        o.inspect(p).first_nonfinite
        for _, (o, p) in zip(range(3), stepping(), strict=False)
    )
    return next(filter(None, found), "a state's first value")
