"""Which implementation runs on which device."""

import warnings
from typing import NamedTuple

import torch

from .inplace import InPlace
from .jobs import Implementation
from .rule import Rule

IMPLEMENTATIONS = ("single", "foreach", "fused", "native")
_told: set[str] = set()


class Choice(NamedTuple):
    """What the user asked for."""

    name: str | None = None
    torch_fused: bool = False
    """`fused=True`: the best kernel that there is, with no error for want of one."""


def read_choice(
    rule: Rule,
    implementation: str | None,
    foreach: bool | None,
    fused: bool | None,
    differentiable: bool,
) -> Choice:
    if implementation not in (None, *IMPLEMENTATIONS):
        raise ValueError(
            f"implementation must be one of {IMPLEMENTATIONS} or None, not {implementation!r}"
        )
    if fused and foreach:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if fused and differentiable:
        raise RuntimeError("`fused` does not support `differentiable`")
    spelt = None if fused or foreach is None else "foreach" if foreach else "single"
    agreed = (
        ("fused", "native") if fused else ("foreach",) if foreach else IMPLEMENTATIONS
    )
    if implementation and (
        implementation not in agreed or foreach is False and implementation == "foreach"
    ):
        raise ValueError(
            f"implementation={implementation!r} contradicts foreach={foreach}, fused={fused}"
        )
    name = implementation or spelt
    if differentiable and name not in (None, "single"):
        raise RuntimeError(
            f"`{name}` does not support `differentiable`; only `single` does"
        )
    generated = [each.name for each in rule.implementations]
    if name and name not in generated:
        raise ValueError(
            f"{rule.name} was generated without {name!r}; it has {', '.join(generated)}"
        )
    return Choice("single" if differentiable else name, bool(fused) and not name)


def eager(rule: Rule, name: str) -> Implementation:
    """The eager code of that name, or else of the other; the stages if there is none."""
    found = {each.name: each for each in rule.implementations}
    chosen: Implementation = (
        found.get(name) or found.get("single") or InPlace("single", None)
    )
    return chosen


def choose(rule: Rule, choice: Choice, device: torch.device) -> Implementation:
    found: dict[str, Implementation] = {
        each.name: each for each in rule.implementations
    }
    if choice.name in found and not (choice.name == "native" and device.type == "meta"):
        chosen = found[choice.name]
        if obstacle := chosen.obstacle(device):
            raise RuntimeError(
                f"implementation={choice.name!r} cannot run here: {obstacle}"
            )
        return chosen
    if choice.name == "single":
        return eager(rule, "single")
    # Triton's kernels stay opt-in until they have passed the tests on a real GPU.
    wanted = ["native"] * (device.type == "cpu") + ["fused"] * choice.torch_fused
    obstacles = []
    for name in filter(found.__contains__, wanted):
        obstacle = found[name].obstacle(device)
        if obstacle is None:
            return found[name]
        obstacles.append(obstacle)
    fallback = eager(rule, "foreach")
    if obstacles and (choice.torch_fused or obstacles[0] not in _told):
        _told.add(obstacles[0])
        warnings.warn(
            f"using the slower {fallback.name} implementation: {'; '.join(obstacles)}",
            stacklevel=2,
        )
    return fallback
