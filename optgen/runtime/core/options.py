"""A group's hyperparameters: checking them, their defaults, and reading them at a step."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .hashing import default_seed
from .keywords import CHOOSING_KEYWORDS, KEYWORDS
from .plain_data import plain
from .rule import Rule, violated
from .terms import Facts, Group
from .torch_private import is_fake
from .uploads import moved

_CONSTANT_TYPES = frozenset([float, int, bool, str])


def check_number(name: str, value: Any, default: Any, nullable: bool) -> None:
    """Refuses a hyperparameter that is not of its default's kind."""
    if isinstance(default, str | bool) or value is None and nullable:
        return
    any_kind, value = default in (None, ...), plain(value)
    if isinstance(default, tuple) or any_kind and isinstance(value, tuple | list):
        parts = (default,) * len(value) if any_kind else default
        sized = hasattr(value, "__len__") and not isinstance(value, str)
        if not sized or len(value) != len(parts):
            raise ValueError(f"{name} must be {len(parts)} values, not {value!r}")
        for index, (part, usual) in enumerate(zip(value, parts, strict=True)):
            check_number(f"{name}[{index}]", part, usual, nullable)
    elif isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
    elif not (isinstance(value, numbers.Real) or any_kind and isinstance(value, str)):
        raise TypeError(f"{name} must be a number, not {value!r}")


def check_numbers(rule: Rule, group: Group) -> None:
    for name, default in rule.defaults.items():
        value: Any = group.get(name) if name in rule.optional else group[name]
        if name in rule.tables and isinstance(plain(value), tuple | list):
            default = (rule.rows.get(name),) * len(value)
        check_number(name, value, default, name in rule.nullable)
    seed = plain(group["seed"]) if rule.draws else None
    if seed is not None and not isinstance(seed, int):
        raise ValueError(f"seed must be a whole number, not {seed!r}")


def _choose_seed(rule: Rule, group: Group) -> None:
    if rule.draws and group["seed"] is None:
        group["seed"] = default_seed()


def check_group(rule: Rule, group: Group) -> None:
    check_numbers(rule, group)
    _choose_seed(rule, group)
    rule.formats.check(rule.name, rule.states, group)


class _UnknownPasses(TorchFunctionMode):
    """Lets `if not lr >= 0` pass a tensor that holds no value, such as a meta one."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__bool__:
            return not violated(args[0])
        return func(*args, **(kwargs or {}))


def group_defaults(rule: Rule, arguments: Group) -> Group:
    """The groups' keys: those of the class that the spec follows, and a common keyword
    beyond them only where it was set. One more would break distributed checkpoints."""
    check_numbers(rule, arguments)
    if rule.check_arguments:
        with _UnknownPasses():
            rule.check_arguments(arguments, Facts())
    defaults = {
        key: arguments[key]
        for key in (*rule.defaults, *rule.group_keys)
        if key not in rule.optional or arguments[key] is not None
    }
    defaults |= rule.group_constants
    for key, keyword in KEYWORDS.items():
        value = arguments.get(key, keyword.default)
        is_set = bool(value) if keyword.default is False else value != keyword.default
        if is_set and key not in CHOOSING_KEYWORDS:
            defaults[key] = value
    _choose_seed(rule, defaults)
    rule.formats.check(rule.name, rule.states, defaults)
    return defaults | initial_shared(rule, defaults)


def aliased(rule: Rule, defaults: Group, given: Group) -> Group:
    """What a new group's own keys imply for those that it leaves out."""
    marks, meanings = rule.group_aliases or ({}, {})
    implied: Group = {}
    if all(given.get(key, defaults.get(key)) == x for key, x in marks.items()):
        for key, meaning in meanings.items():
            if key in given:
                implied |= (
                    {meaning: given[key]} if isinstance(meaning, str) else meaning
                )
    return {key: x for key, x in implied.items() if key not in given}


def initial_shared(rule: Rule, group: Group) -> Group:
    starts = {
        info.key: (
            info.init(None, None, with_numbers(rule, group), Facts())
            if callable(info.init)
            else info.init
        )
        for info in rule.shared
    }
    # Steps write into them, and one may be a hyperparameter's own tensor.
    return {k: x.clone() if isinstance(x, Tensor) else x for k, x in starts.items()}


def with_numbers(rule: Rule, group: Group, device: torch.device | None = None) -> Group:
    """`group` with its CPU tensors read as floats, unless they must stay tensors, and
    its other tensors on `device`. A group of Python constants is returned itself."""
    result = group
    for name in rule.defaults:
        value: Any = group.get(name)
        kind = type(value)
        if kind in _CONSTANT_TYPES or value is None and name in rule.nullable:
            continue
        if kind is not tuple or not _CONSTANT_TYPES.issuperset(map(type, value)):
            result = result | {name: _as_number(rule, group, device, name, value)}
    return result


def _as_number(
    rule: Rule, group: Group, device: torch.device | None, name: str, value: Any
) -> Any:
    if isinstance(value, Tensor):
        if value.is_cpu and not group.get("capturable"):
            tracked = value.requires_grad and torch.is_grad_enabled()
            return value if tracked or is_fake(value) else value.item()
        return value if device is None else moved(value, device)
    # A NumPy float32 would take the arithmetic down to its width.
    value = value if type(value) in (tuple, list) else plain(value)
    if isinstance(value, tuple | list):
        return tuple(_as_number(rule, group, device, name, part) for part in value)
    may_be_none = name in rule.nullable or isinstance(rule.defaults[name], bool)
    if value is None and not may_be_none:
        raise TypeError(f"{name} must be a number, not None")
    return value


def holds_tensor(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(holds_tensor, value))
    return isinstance(value, Tensor)
