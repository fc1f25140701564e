"""Looks for a NaN or an infinity that a spec makes of ordinary input."""

from collections.abc import Iterator
from typing import Any

import torch

from optgen.checking.configurations import Settings, accepted_shapes

_CASES = {
    "ordinary input": (1, 1, 1),
    "a zero gradient": (1, 0, 1),
    "zero weights": (0, 1, 1),
    "lr = 0": (1, 1, 0),
    "zero weights and a zero gradient": (0, 0, 1),
    "lr = 0 and a zero gradient": (1, 0, 0),
}
"""Factors for the weights, the gradient and the learning rate."""


def hazards(cls: type, configurations: list[Settings]) -> Iterator[str]:
    """One line for each equation at which a stored value stops being finite."""
    seen = set()
    for settings in configurations:
        for case, factors in _CASES.items():
            for shape in accepted_shapes(cls, settings)[:2]:
                equation = _first_nonfinite(cls, settings, shape, *factors)
                if equation and equation not in seen:
                    seen.add(equation)
                    changed = ", ".join(
                        f"{key}={value!r}" for key, value in settings.items()
                    )
                    yield f"{case} gives NaN or infinity in `{equation}`" + f" (with {changed})" * bool(
                        changed
                    )


def _first_nonfinite(
    cls: type,
    settings: Settings,
    shape: tuple[int, ...],
    weights: int,
    slope: int,
    rate: int,
) -> str | None:
    random = torch.Generator().manual_seed(0)
    p = weights * torch.randn(shape, generator=random)
    optimizer: Any = cls([p], **settings, implementation="single")
    if "lr" in optimizer.defaults and not rate:
        optimizer.param_groups[0]["lr"] = 0.0
    getattr(optimizer, "train", bool)()
    for _ in range(3):
        p.grad = slope * torch.randn(shape, generator=random)
        if optimizer.rule.sparse == "only":
            p.grad = (p.grad + 1).to_sparse() * slope
        equation: str | None = optimizer.inspect(p).first_nonfinite
        optimizer.step()
        if not all(
            torch.as_tensor(x).isfinite().all()
            for x in (p, *optimizer.state[p].values())
        ):
            return equation or "a state's first value"
    return None
