"""Which implementation runs on which device."""

import warnings
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, get_args

import torch

from .job import Implementation
from .keywords import ImplementationName
from .rule import Rule
from .terms import Group

_IMPLEMENTATIONS = get_args(ImplementationName)
_reported_obstacles: set[str] = set()


class Preference(NamedTuple):
    """What the user asked for."""

    name: str | None = None
    torch_fused: bool = False
    """`fused=True`: the best kernel that there is, with no error for want of one."""


def read_preference(rule: Rule, arguments: Mapping[str, Any]) -> Preference:
    name, foreach, fused, differentiable = map(
        arguments.get, ("implementation", "foreach", "fused", "differentiable")
    )
    if name not in (None, *_IMPLEMENTATIONS):
        raise ValueError(
            f"implementation must be one of {_IMPLEMENTATIONS} or None, not {name!r}"
        )
    if fused and foreach:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if fused and differentiable:
        raise RuntimeError("`fused` does not support `differentiable`")
    if name and (
        (fused and name not in ("fused", "native"))
        or (foreach is not None and bool(foreach) != (name == "foreach"))
    ):
        raise ValueError(
            f"implementation={name!r} contradicts foreach={foreach}, fused={fused}"
        )
    if not name and not fused and foreach is not None:
        name = "foreach" if foreach else "single"
    if differentiable and name not in (None, "single"):
        raise RuntimeError(
            f"`{name}` does not support `differentiable`; only `single` does"
        )
    generated = _generated(rule)
    if name and name not in generated:
        raise ValueError(
            f"{rule.name} was generated without {name!r}; it has {', '.join(generated)}"
        )
    return Preference("single" if differentiable else name, bool(fused) and not name)


def _generated(rule: Rule) -> dict[str, Implementation]:
    return {each.name: each for each in rule.implementations}


def eager_implementation(rule: Rule, name: str) -> Implementation:
    """The one of that name if it was generated; else single; else the stages, eagerly."""
    generated = _generated(rule)
    chosen: Implementation = generated.get(name, generated.get("single", rule.stages))
    return chosen


def _prefers_native(rule: Rule, group: Group, device: torch.device) -> bool:
    """Until Triton's kernels have passed the tests on a real GPU, they are the default
    only for the memory settings, on which foreach spends many launches."""
    if device.type == "cuda" and torch.cuda.is_available():
        return rule.formats.is_stochastic(group)
    return device.type == "cpu"


def choose(
    rule: Rule,
    preference: Preference,
    unbuilt: Container[str],
    group: Group,
    device: torch.device,
) -> Implementation:
    """`unbuilt` names the implementations whose kernels have failed to build."""
    generated, name = _generated(rule), preference.name
    if name == "single":
        return eager_implementation(rule, name)
    if name in generated and not (name == "native" and device.type == "meta"):
        if obstacle := generated[name].obstacle(device):
            raise RuntimeError(f"implementation={name!r} cannot run here: {obstacle}")
        return generated[name]
    wanted = {
        "native": _prefers_native(rule, group, device),
        "fused": preference.torch_fused,
    }
    obstacles = []
    for kernels in (generated[n] for n in wanted if wanted[n] and n in generated):
        if kernels.name in unbuilt:
            continue
        if (obstacle := kernels.obstacle(device)) is None:
            return getattr(kernels, "checked", kernels)
        obstacles.append(obstacle)
    fallback = eager_implementation(rule, "foreach")
    if obstacles and (wanted["fused"] or obstacles[0] not in _reported_obstacles):
        _reported_obstacles.add(obstacles[0])
        warnings.warn(
            f"using the slower {fallback.name} implementation: {'; '.join(obstacles)}",
            stacklevel=2,
        )
    return fallback
