"""A model's trainable parameters, and the patterns that pick them by name."""

import fnmatch
import re
import warnings
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern]
Names = dict[Tensor, list[str]]
"""In the model's order. A tied weight has several names."""


def trainable(model: nn.Module) -> Names:
    if not isinstance(model, nn.Module):
        raise TypeError(f"this takes the model itself, not a {type(model).__name__}")
    names: Names = {}
    for name, p in model.named_parameters(remove_duplicate=False):
        if p.requires_grad and is_lazy(p):
            raise ValueError(f"{name} has no shape yet; run the model once first")
        if p.requires_grad:
            names.setdefault(p, []).append(name)
    if not names:
        raise ValueError("the model has no parameter that requires a gradient")
    return names


def picked(model: nn.Module, patterns: Patterns, argument: str) -> set[Tensor]:
    """The parameters that have a name which one of the patterns matches."""
    named = list(model.named_parameters(remove_duplicate=False))
    found: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns:
        expression = _expression(pattern, argument)
        matches = {p for name, p in named if expression.search(name)}
        if not matches:
            warnings.warn(
                f"{pattern!r} in `{argument}` matches no parameter's name", stacklevel=2
            )
        found |= matches
    return found


def _expression(pattern: object, argument: str) -> re.Pattern[str]:
    if isinstance(pattern, re.Pattern):
        return pattern
    if not isinstance(pattern, str):
        raise TypeError(f"`{argument}` takes names, not a {type(pattern).__name__}")
    if any(wildcard in pattern for wildcard in "*?["):
        # Wrappers such as DDP and PEFT put their own names in front.
        return re.compile(r"(^|\.)" + fnmatch.translate(pattern))
    # "layers.1" does not mean "layers.10".
    before = r"(?<!\d)" if pattern[:1].isdigit() else ""
    after = r"(?!\d)" if pattern[-1:].isdigit() else ""
    return re.compile(before + re.escape(pattern) + after)
