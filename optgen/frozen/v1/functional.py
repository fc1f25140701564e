"""The functional form: a step over lists of tensors, as `torch.optim.adam.adam` is."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .choosing import Choice, read_choice
from .engine import Engine
from .options import check_numbers
from .planning import Request
from .rule import Entry, Group, Rule
from .stepping import step_modes
from .torch_private import outside_dynamo

_HINTS = ("has_complex", "has_sparse_grad")
_OPTIONS = (
    "maximize",
    "capturable",
    "differentiable",
    "foreach",
    "fused",
    "implementation",
    "grad_scale",
    "found_inf",
)
_engines: dict[tuple[Rule, Choice], Engine] = {}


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
    """
    if unknown := set(options).difference(
        _HINTS, _OPTIONS, ["shared"] * bool(rule.shared)
    ):
        raise TypeError(f"unexpected keyword arguments: {sorted(unknown)}")
    for key, column in {"grads": grads, **states}.items():
        if len(column) != len(params) and (column or key == "grads"):
            raise ValueError(
                f"there are {len(params)} parameters, but {len(column)} of {key!r}"
            )
    for index, grad in enumerate(grads):
        if not isinstance(grad, Tensor):
            raise TypeError(f"grads[{index}] must be a tensor, not {grad!r}")
    check_numbers(rule, group)
    if rule.shared and "shared" not in options:
        raise TypeError(
            f"{rule.name} keeps numbers between steps; pass a dict for them as `shared=`"
        )
    differentiable = bool(options.get("differentiable"))
    choice = read_choice(
        rule,
        options.get("implementation"),
        options.get("foreach"),
        options.get("fused"),
        differentiable,
    )
    group = group | {
        "params": params,
        "maximize": options.get("maximize"),
        "capturable": options.get("capturable"),
    }
    shared = options.get("shared", {})
    for info in rule.shared:
        start = info.init
        group[info.key] = (
            shared[info.key]
            if info.key in shared
            else start(None, None, group, None) if callable(start) else start
        )
    state: dict[Tensor, Entry] = {
        p: {key: column[index] for key, column in states.items() if column}
        for index, p in enumerate(params)
    }
    engine = _engines.setdefault((rule, choice), Engine(rule, choice))
    with step_modes(differentiable):
        request = Request(group, list(params), list(grads), range(len(params)))
        engine.step(
            [group],
            [request],
            state,
            options.get("grad_scale"),
            options.get("found_inf"),
        )
        for key, column in states.items():
            values: list[Any] = [state[p].get(key) for p in params]
            if not column and any(value is not None for value in values):
                column.extend(values)
            for index, (old, new) in enumerate(zip(column, values, strict=False)):
                if isinstance(old, Tensor) and old is not new and key == "step":
                    old.fill_(new)
                elif old is not new:
                    column[index] = new
    shared.update({info.key: group[info.key] for info in rule.shared})
