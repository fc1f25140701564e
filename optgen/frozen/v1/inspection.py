"""A dry run of one parameter's step, and methods such as `train()` and `eval()`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .engine import State, readable
from .meeting import Meeting
from .noise import counter_start, mix
from .planning import check_parameter
from .precision import Format, compute_dtype, encode
from .rule import Entry, Facts, Group, Rule, Steps
from .scalars import Value, both, widest_dtype
from .shards import local, whole_of
from .stacks import Alone
from .states import (
    COMPENSATION,
    complete,
    dequantized,
    facts_of,
    param_format,
    real_view,
    scale_key,
    state_format,
    working_shape,
)


class Inspection(Mapping[str, Any]):
    """The last value of each name in the equations; hoisted ones are Python numbers.

    Attributes:
        equations: Each equation that ran, with its value, in order.
        first_nonfinite: The first that gave a NaN or an infinity, or None. A hoisted
            value that this step does not use is passed over.
    """

    def __init__(self, notes: Sequence[tuple[Value, ...]]) -> None:
        self._values: dict[str, Any] = {}
        self.equations: list[tuple[str, Any]] = []
        self.first_nonfinite: str | None = None
        for name, equation, value, active, *used in notes:
            if not torch.as_tensor(active).any():
                continue
            self._values[name] = value
            self.equations.append((equation, value))
            numbers = (
                value
                if isinstance(value, Tensor)
                else torch.tensor(value, dtype=torch.float64)
            )
            if (
                self.first_nonfinite is None
                and all(used)
                and torch.as_tensor(both(active, ~numbers.isfinite())).any()
            ):
                self.first_nonfinite = equation

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return (
            f"Inspection(names={list(self)}, first_nonfinite={self.first_nonfinite!r})"
        )


def _working_values(
    rule: Rule, p: Tensor, entry: Entry, group: Group, view: Callable[[Any], Tensor]
) -> tuple[Tensor, list[Value]]:
    """Copies of the parameter and of all its states, as the equations see them."""
    dtype, facts = compute_dtype(p.dtype), facts_of(p)
    weights = real_view(view(p)).to(dtype, copy=True)
    if param_format(p, group).kahan and COMPENSATION in entry:
        weights += view(entry[COMPENSATION])
    layouts = dict(zip(rule.states, rule.layout(group, facts), strict=True))
    values: list[Value] = []
    for info in rule.like_param + rule.small:
        value = group[info.key] if info.shape == "shared" else entry.get(info.key)
        if value is None or not layouts[info]:
            value = 0.0 if info.shape == "scalar" else None
        elif info.shape != "shared":
            if value.dtype is torch.int8:
                value = dequantized(value, entry[scale_key(info.key)])
            value = real_view(view(value)).to(
                widest_dtype(p.device) if info.shape == "scalar" else dtype, copy=True
            )
            if info.shape != "param":
                value = value.view(working_shape(info, p, layouts[info]))
        values.append(value)
    return weights, values


def _traced(
    rule: Rule, p: Tensor, entry: Entry, group: Group, notes: list[Any]
) -> Steps:
    assert p.grad is not None
    group = readable(rule, group | {"capturable": False})
    check_parameter(rule, p, group)
    factor = -1.0 if group.get("maximize") else 1.0
    facts = facts_of(p)._replace(sparse=p.grad.is_sparse, grad_factor=factor)
    changes, new = complete(rule, entry, p, p.grad, group, facts)
    entry = entry | changes
    facts = facts._replace(step=float(entry.get("step", 0)) + 1, new=new)
    weights, states = _working_values(rule, p, entry, group, whole_of)
    grad = real_view(whole_of(p.grad).to_dense().resolve_conj()).to(
        weights.dtype, copy=True
    )
    if rule.sparse == "only" and p.grad.is_sparse:
        rows = tuple(p.grad.coalesce().indices())
        weights, grad = weights[rows], grad[rows]
        states = [
            x[rows] if getattr(x, "shape", None) == p.shape else x for x in states
        ]
    stack = Alone(weights.shape, weights.dtype, p.device)
    result = rule.trace(group, facts, stack, weights, grad, *states)
    notes += (yield from result) if rule.totals else result


@torch.no_grad()
def inspect_step(
    rule: Rule, groups: Sequence[Group], state: State, p: Tensor, process_group: Any
) -> Inspection:
    if not any(p is q for group in groups for q in group["params"]):
        raise ValueError("this tensor is not one of the optimizer's parameters")
    if p.grad is None:
        raise ValueError("this parameter has no gradient; call `backward()` first")
    notes: list[Any] = []
    shared = {info.key: groups[0][info.key] for info in rule.shared}
    tasks = {
        id(q): (
            index,
            _traced(rule, q, state.get(q, {}), group | shared, notes if q is p else []),
        )
        for index, group in enumerate(groups)
        for q in group["params"]
        if q is p or rule.totals and q.grad is not None and q.numel()
    }
    Meeting(rule, len(groups), process_group, p.device).run(tasks.values())
    return Inspection(notes)


@torch.no_grad()
def apply_method(
    rule: Rule,
    groups: Sequence[Group],
    state: State,
    function: Callable[..., Any],
    modes: Mapping[str, bool],
) -> None:
    """Runs a spec's method on each parameter that has taken a step."""
    position = -1
    for group in groups:
        numbers = readable(rule, group)
        for p in dict.fromkeys(group["params"]):
            position += 1
            entry = state.get(p, {})
            facts: Facts = facts_of(p)._replace(
                step=float(entry.get("step", 0)) if not group.get("capturable") else 0.0
            )
            if not entry or complete(rule, entry, p, None, numbers, facts)[1]:
                continue
            weights, states = _working_values(rule, p, entry, numbers, local)
            results = function(
                numbers,
                facts,
                Alone(weights.shape, weights.dtype, p.device),
                weights,
                *states,
            )
            targets = [(p, entry.get(COMPENSATION), param_format(p, group), weights)]
            for info, old in zip(rule.like_param, states, strict=False):
                stored = entry.get(info.key)
                form = (
                    Format(p.dtype)
                    if old is None
                    else state_format(info, stored, group)
                )
                targets.append((stored, entry.get(scale_key(info.key)), form, old))
            key = mix(
                (group.get("rounding_seed") or 0)
                + mix(position + mix(~int(facts.step)))
            )
            for slot, ((stored, extra, form, old), new) in enumerate(
                zip(targets, results, strict=True)
            ):
                if old is not None and new is not old:
                    _write(
                        new,
                        real_view(local(stored)),
                        local(extra),
                        form,
                        counter_start(key, slot),
                    )
        group.update(modes)


def _write(
    value: Tensor, data: Tensor, extra: Tensor | None, form: Format, counter: int
) -> None:
    stored, rest = encode(value.expand(data.shape).reshape(-1), form, counter)
    data.copy_(stored.view(data.shape))
    if extra is not None and rest is not None:
        extra.copy_(rest.view(extra.shape))
