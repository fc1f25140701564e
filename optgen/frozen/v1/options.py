"""Checks the constructor's arguments, and makes the group defaults of them."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .engine import readable
from .precision import FLOATS
from .rule import Facts, Group, Rule

ROUNDINGS = ("nearest", "stochastic", "kahan")
_SEED_FOR_REPLICAS = 0


def check_number(name: str, value: Any, default: Any, nullable: bool) -> None:
    """Refuses a hyperparameter that is not of its default's kind."""
    if isinstance(default, str | bool) or value is None and nullable:
        return
    if isinstance(value, Tensor) and not isinstance(default, tuple):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
    elif (
        isinstance(default, tuple)
        or isinstance(value, tuple | list)
        and default in (None, ...)
    ):
        parts = default if isinstance(default, tuple) else (default,) * len(value)
        if (
            not hasattr(value, "__len__")
            or isinstance(value, str)
            or len(value) != len(parts)
        ):
            raise ValueError(f"{name} must be {len(parts)} values, not {value!r}")
        for index, (part, usual) in enumerate(zip(value, parts, strict=True)):
            check_number(f"{name}[{index}]", part, usual, nullable)
    elif not isinstance(value, numbers.Real) and not (
        isinstance(value, str) and default in (None, ...)
    ):
        raise TypeError(f"{name} must be a number, not {value!r}")


def check_numbers(rule: Rule, group: Group) -> None:
    for name, default in rule.defaults.items():
        check_number(name, group[name], default, name in rule.nullable)


def check_precision(rule: Rule, group: Group) -> None:
    """Checks a group's `rounding` and `state_dtype`, and gives it the seed they need."""
    rounding, dtypes = group.get("rounding", "nearest"), group.get("state_dtype")
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {ROUNDINGS}, not {rounding!r}")
    keys = [info.key for info in rule.states if info.shape != "shared"]
    for key, dtype in dtypes.items() if isinstance(dtypes, dict) else [(None, dtypes)]:
        if isinstance(dtypes, dict) and key not in keys:
            raise ValueError(
                f"state_dtype names {key!r}, but {rule.name}'s states are {keys}"
            )
        if dtype not in (None, torch.int8, *FLOATS):
            raise ValueError(
                f"state_dtype must be one of {(*FLOATS, torch.int8)}, or a dict of them; not {dtype!r}"
            )
    seed = group.get("rounding_seed")
    if seed is not None and not isinstance(seed, int):
        raise ValueError(f"rounding_seed must be a whole number, not {seed!r}")
    if seed is None and (rounding != "nearest" or dtypes is not None):
        distributed = (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        group["rounding_seed"] = (
            _SEED_FOR_REPLICAS if distributed else torch.initial_seed()
        )


def group_defaults(rule: Rule, hyperparameters: Group, options: Group) -> Group:
    check_numbers(rule, hyperparameters)
    rule.check("arguments", hyperparameters | options, Facts())
    defaults = (
        hyperparameters
        | {key: options[key] for key in rule.group_keys}
        | dict(rule.group_constants)
    )
    for key in ("maximize", "capturable", "differentiable"):
        if options[key]:
            defaults[key] = options[key]
    for key, unset in (
        ("state_dtype", None),
        ("rounding", "nearest"),
        ("rounding_seed", None),
    ):
        if options[key] != unset:
            defaults[key] = options[key]
    check_precision(rule, defaults)
    for info in rule.shared:
        start = info.init
        defaults[info.key] = (
            start(None, None, readable(rule, defaults), Facts())
            if callable(start)
            else start
        )
    return defaults
