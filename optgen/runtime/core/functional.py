"""The functional form: a step over lists of tensors, as `torch.optim.adam.adam` is."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .batch import GroupRequest
from .choosing import Preference, read_preference
from .engine import Engine
from .keywords import CHOOSING_KEYWORDS, TORCH_KEYWORDS
from .modes import StepModes
from .options import check_numbers, initial_shared
from .rule import Rule
from .terms import Entry, Group
from .torch_private import outside_dynamo

_SCALING = ("grad_scale", "found_inf")
_IGNORED_HINTS = ("has_complex", "has_sparse_grad")
_OPTIONS = {*TORCH_KEYWORDS, *CHOOSING_KEYWORDS, *_SCALING, *_IGNORED_HINTS}


@functools.lru_cache(maxsize=256)
def _engine_for(rule: Rule, preference: Preference, thread: int) -> Engine:
    """One for each thread, as a plan notes its gradients' addresses for the step."""
    return Engine(rule, preference)


def joined_parts(whole: Any, *parts: Any) -> Any:
    """A tuple hyperparameter, with the parts that were given by their own names."""
    if all(part is None for part in parts):
        return whole
    whole = whole if isinstance(whole, tuple | list) else (None,) * len(parts)
    return tuple(
        old if part is None else part for old, part in zip(whole, parts, strict=True)
    )


@outside_dynamo
def functional_step(
    rule: Rule,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    states: Mapping[str, list[Any]],
    group: Group,
    options: Mapping[str, Any],
) -> None:
    """A state's list may be empty or hold None: the new states are then put into it.

    Shared numbers are read from, and written to, the dict `options["shared"]`.
    A spec's inputs are options too.
    """
    _check_call(rule, params, grads, states, options)
    check_numbers(rule, group)
    engine = _engine_for(rule, read_preference(rule, options), threading.get_ident())
    group = group | {key: options.get(key) for key in ("maximize", "capturable")}
    shared = options.get("shared", {})
    if rule.shared:
        starts = initial_shared(rule, group)
        group |= {key: shared.get(key, start) for key, start in starts.items()}
    group["params"] = params
    state: dict[Tensor, Entry] = {
        p: {key: column[index] for key, column in states.items() if column}
        for index, p in enumerate(params)
    }
    with StepModes(bool(options.get("differentiable"))):
        request = GroupRequest(group, list(params), list(grads), range(len(params)))
        requests = [request]
        if rule.inputs:
            inputs = {key: options.get(key) for key in rule.inputs.keys}
            requests = rule.inputs.added_to(requests, [group], inputs)
        engine.step([group], requests, state, *map(options.get, _SCALING))
        for key, column in states.items():
            _update_column(column, key, [state[p].get(key) for p in params])
    shared.update({info.key: group[info.key] for info in rule.shared})


def _check_call(
    rule: Rule,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    states: Mapping[str, list[Any]],
    options: Mapping[str, Any],
) -> None:
    own = {
        *(["shared"] if rule.shared else ()),
        *(rule.inputs.keys if rule.inputs else ()),
    }
    if unknown := set(options) - _OPTIONS - own:
        raise TypeError(f"unexpected keyword arguments: {sorted(unknown)}")
    for key, column in {"grads": grads, **states}.items():
        if len(column) != len(params) and (column or key == "grads"):
            raise ValueError(
                f"there are {len(params)} parameters, but {len(column)} of {key!r}"
            )
    for index, grad in enumerate(grads):
        if not isinstance(grad, Tensor):
            raise TypeError(f"grads[{index}] must be a tensor, not {grad!r}")
    if rule.shared and "shared" not in options:
        raise TypeError(
            f"{rule.name} keeps numbers between steps; pass a dict for them as `shared=`"
        )


def _update_column(column: list[Any], key: str, values: list[Any]) -> None:
    """Puts the states that the step has allocated or replaced into the caller's list."""
    if not column and any(value is not None for value in values):
        column.extend(values)
    for index, (old, new) in enumerate(zip(column, values, strict=False)):
        if isinstance(old, Tensor) and old is not new and key == "step":
            old.fill_(new)
        elif old is not new:
            column[index] = new
