"""Catches the captures whose replays would go wrong in silence."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from .counting import step_count_kind
from .rule import Rule
from .terms import Group, StateShape


def check_capture(rule: Rule, groups: Sequence[Group]) -> None:
    """A replay runs no Python, so every number that a step changes must be on the device,
    and so must its decision to skip."""
    shared = [info.key for info in rule.shared if info in rule.small]
    numbers = shared or any(info.shape is StateShape.SCALAR for info in rule.small)
    for group in groups:
        uses_host = numbers or rule.skips or step_count_kind(rule, group)
        if uses_host and not group.get("capturable"):
            raise RuntimeError(
                f"capturing a step of {rule.name} in a graph needs capturable=True"
            )
    if not all(isinstance(groups[0][key], Tensor) for key in shared):
        warn_not_warmed_up(rule)


def warn_not_warmed_up(rule: Rule) -> None:
    """torch allows such a capture, and its first replay is right."""
    warnings.warn(
        f"each replay of this graph will start {rule.name}'s states again; take a step "
        "of these parameters before capturing one",
        stacklevel=2,
    )
