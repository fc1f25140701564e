"""Refuses the captures whose replays would go wrong with no error."""

from collections.abc import Sequence

from torch import Tensor

from .counting import step_count_kind
from .rule import Rule
from .terms import Group, StateShape


def check_capture(rule: Rule, groups: Sequence[Group]) -> None:
    """A replay runs no Python, so every number that a step changes must be on the device."""
    shared = [info.key for info in rule.shared if info in rule.small]
    numbers = shared or any(info.shape is StateShape.SCALAR for info in rule.small)
    for group in groups:
        if (numbers or step_count_kind(rule, group)) and not group.get("capturable"):
            raise RuntimeError(
                f"capturing a step of {rule.name} in a graph needs capturable=True"
            )
    if not all(isinstance(groups[0][key], Tensor) for key in shared):
        raise not_warmed_up(rule)


def not_warmed_up(rule: Rule) -> RuntimeError:
    return RuntimeError(
        f"{rule.name} must take a step of these parameters before capturing one, or each "
        "replay would start its states again"
    )
