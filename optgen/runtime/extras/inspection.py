"""A dry run of one parameter's step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.admission import check_parameter
from ..core.collectives import Collectives
from ..core.engine import requests_of
from ..core.optimizer import CoreOptimizer, engine_of, rule_of
from ..core.options import with_numbers
from ..core.rule import Rule, Sparse
from ..core.scalars import Value, both
from ..core.shared import shared_numbers
from ..core.states import ParamStates
from ..core.strides import real_view
from ..core.terms import Entry, Group, Steps, facts_of
from .working_copies import working_copies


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


class InspectedOptimizer(CoreOptimizer):
    @torch.no_grad()
    def inspect(self, p: Tensor, **inputs: Any) -> Inspection:
        """What the next step would compute for `p`, by name, given the `inputs` of
        `step`. It changes nothing."""
        rule, groups = rule_of(self), self.param_groups
        if not any(p is q for group in groups for q in group["params"]):
            raise ValueError("this tensor is not one of the optimizer's parameters")
        if p.grad is None:
            raise ValueError("this parameter has no gradient; call `backward()` first")
        notes: list[Any] = []
        requests = requests_of(groups)
        if unknown := inputs.keys() - (rule.inputs.keys if rule.inputs else ()):
            raise TypeError(f"{rule.name} has no input {min(unknown)!r}")
        if inputs:
            requests = rule.inputs.added_to(requests, groups, inputs)
        # A sum over parameters needs the dry runs of the others too.
        involved = {
            q: (number, position)
            for number, request in enumerate(requests)
            for q, position in zip(request.params, request.positions, strict=True)
            if q is p or rule.totals and q.numel()
        }
        collectives = Collectives()
        for q, (number, position) in involved.items():
            entry, group = self.state.get(q, {}), requests[number].group
            if dealer := engine_of(self).dealer:
                entry = dealer.whole(q, entry)
            group = group | shared_numbers(rule, groups[0], group, q.device)
            steps = _traced(rule, q, position, entry, group, notes if q is p else [])
            collectives.start(number, steps)
        collectives.finish(rule, groups, engine_of(self).process_group)
        return Inspection(notes)


def _traced(
    rule: Rule, p: Tensor, position: int, entry: Entry, group: Group, notes: list[Any]
) -> Steps:
    assert p.grad is not None
    group = with_numbers(rule, group | {"capturable": False}, p.device)
    check_parameter(rule, p, group)
    factor = -1.0 if group.get("maximize") else 1.0
    facts = facts_of(p)._replace(
        sparse=p.grad.is_sparse, grad_factor=factor, place=(position, 0)
    )
    states = ParamStates(rule, p, group, facts)
    changes, new = states.missing(entry, p.grad)
    entry = entry | changes
    facts = states.facts._replace(step=float(entry.get("step", 0)) + 1, new=new)
    weights, values = working_copies(states, entry, states.placement.whole)
    grad = states.placement.whole(p.grad).to_dense().resolve_conj()
    grad = real_view(grad).to(weights.dtype, copy=True)
    if rule.sparse is Sparse.ONLY and p.grad.is_sparse:
        rows = tuple(p.grad.coalesce().indices())
        weights, grad = weights[rows], grad[rows]
        values = [
            x[rows] if getattr(x, "shape", None) == p.shape else x for x in values
        ]
    if rule.inputs and rule.check_step:
        rule.check_step(group, facts)
    for key in rule.inputs.tensors if rule.inputs else ():
        values.append(rule.inputs.whole(key, group, position, p))
    result = rule.trace(group, facts, weights, grad, *values)
    notes += (yield from result) if rule.totals else result
