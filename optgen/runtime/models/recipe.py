"""An optimizer class with its arguments, and what it can be asked to do."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..core.rule import Rule
from ..core.terms import Group

Method = str | Callable[..., Any]
"""A name, a class, a `functools.partial` of a class, or a spec."""


@dataclass
class Recipe:
    make: Callable[..., torch.optim.Optimizer]
    arguments: dict[str, Any]

    @classmethod
    def of(cls, method: Any, by_name: Callable[[str], Any]) -> Self:
        if isinstance(method, functools.partial) and not method.args:
            return cls(method.func, dict(method.keywords))
        if isinstance(method, str):
            method = by_name(method)
        elif not isinstance(method, type) and hasattr(method, "build"):
            method = method.build()
        if not callable(method):
            raise TypeError(f"expected an optimizer's name or class, not {method!r}")
        return cls(method, {})

    @property
    def name(self) -> str:
        return getattr(self.make, "__name__", "the optimizer")

    @property
    def rule(self) -> Any:
        """None for a class that was not generated. Each package has its own `Rule`."""
        rule = getattr(self.make, "rule", None)
        return rule if type(rule).__name__ == Rule.__name__ else None

    @functools.cached_property
    def _keys_taken(self) -> set[str]:
        defaults = self.rule.defaults if self.rule else ()
        return {*inspect.signature(self.make).parameters, *defaults}

    def takes(self, key: str) -> bool:
        return key in self._keys_taken

    def leaves_open(self, key: str) -> bool:
        return self.takes(key) and self.arguments.get(key) is None

    def own_states(self, by_key: Mapping[str, Any]) -> dict[str, Any]:
        keys = [info.key for info in self.rule.states] if self.rule else []
        return {key: value for key, value in by_key.items() if key in keys}

    def refusal(self, like: Tensor, keys: Group) -> Exception | None:
        """Why the constructor refuses such a parameter, if it does."""
        probe = torch.empty(like.shape, dtype=like.dtype, device="meta")
        # These could refuse the probe for its device.
        arguments = {
            key: value
            for key, value in self.arguments.items()
            if key not in ("fused", "implementation", "capturable")
        }
        try:
            with warnings.catch_warnings(action="ignore"):
                self.make([{"params": [probe], **keys}], **arguments)
        except (ValueError, RuntimeError) as error:
            return error
        return None

    def __call__(self, groups: list[Group]) -> torch.optim.Optimizer:
        return self.make(groups, **self.arguments)
