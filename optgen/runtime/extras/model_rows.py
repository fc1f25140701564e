"""Measures each parameter for the table of `inspect()`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..core.admission import check_memory
from ..core.optimizer import CoreOptimizer, engine_of, rule_of
from ..core.scalars import Value, widest_dtype
from ..core.strides import real_view
from ..core.terms import Group, StateInfo
from .dry_run import DryRun, DryStep, Totals, dry_piece, first_among, first_among_states
from .model_table import ModelTable, ParameterRow
from .watching import NonFiniteWatcher


def rows_of(
    optimizer: torch.optim.Optimizer, inputs: Mapping[str, Any]
) -> dict[Tensor, ParameterRow]:
    """They have no names yet."""
    step = None
    if isinstance(optimizer, CoreOptimizer):
        step = DryStep(optimizer, inputs, strict=True)
    rows: dict[Tensor, ParameterRow] = {}
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p not in rows:
                rows[p] = _row_of(optimizer, step, p, group)
    return rows


def named_table(
    rows: Mapping[Tensor, ParameterRow],
    groups: list[Group],
    model: torch.nn.Module | None,
) -> ModelTable:
    """In the model's order if there is one, and else in that of the groups."""
    names = (
        {p: name for name, p in model.named_parameters()} if model is not None else {}
    )
    for number, group in enumerate(groups):
        given = dict(enumerate(group.get("param_names") or ()))
        for index, p in enumerate(group["params"]):
            names.setdefault(p, given.get(index, f"group {number} #{index}"))
    return ModelTable(
        (rows.get(p) or _resting_row(None, p, {}, "not in the optimizer"))._replace(
            name=str(name)
        )
        for p, name in names.items()
        if p in rows or p.requires_grad
    )


def _row_of(
    optimizer: Any, step: DryStep | None, p: Tensor, group: Group
) -> ParameterRow:
    if p.grad is None:
        return _resting_row(optimizer, p, group, "no gradient")
    if step is None:
        return _resting_row(optimizer, p, group, "not a generated optimizer's")
    if run := step.run_of(p):
        return _stepped_row(p, run, step.totals[p])
    row = _resting_row(optimizer, p, group, "refused")
    return row._replace(refusal=step.refusals[p])


def _stepped_row(p: Tensor, run: DryRun, totals: Totals) -> ParameterRow:
    watcher, overflow, count = NonFiniteWatcher(), None, p.numel()
    like_param = {info.key for info in run.rule.like_param}
    parts: dict[str, list[float]] = defaultdict(list)
    for key, before, after, overflowed in run.changes(watcher, totals):
        if key:
            parts[key].append(_size(after, count if key in like_param else None))
        else:
            parts[key].append(0.0 if after is before else _size(after - before, count))
        overflow = overflow or overflowed
    sizes = {key: _together(each) for key, each in parts.items()}
    return ParameterRow(
        name="",
        shape=tuple(p.shape),
        weights=_size(run.weights, count),
        gradient=_size(run.grad, count),
        update=sizes.pop(""),
        states=sizes,
        nonfinite=run.found_nonfinite() or watcher.found or overflow,
        status="skipped" if run.skipped else "",
    )


def _resting_row(optimizer: Any, p: Tensor, group: Group, status: str) -> ParameterRow:
    """For a parameter whose step is not foretold, what it holds now."""
    if is_lazy(p):
        return ParameterRow("", (), status="not initialised")
    rule = rule_of(optimizer) if isinstance(optimizer, CoreOptimizer) else None
    entry = optimizer.state.get(p, {}) if optimizer else {}
    try:
        if rule:
            check_memory(rule, (p, p.grad, *entry.values()))
    except RuntimeError:
        return ParameterRow("", tuple(p.shape), status="its memory is freed")

    def size(x: Any) -> float:
        if rule:
            x = rule.placement(x).whole(x)
        elif hasattr(x, "full_tensor"):
            x = x.full_tensor()
        return _size(real_view(x.to_dense().resolve_conj()), x.numel())

    if rule and (dealer := engine_of(optimizer).dealer):
        entry = dealer.whole(p, entry)
    states = {}
    for info in rule.states if rule else map(StateInfo, entry):
        if rule and info in rule.shared:
            if info in rule.small:
                states[info] = _size(group[info.key])
        elif isinstance(x := entry.get(info.key), Tensor) and info.key != "step":
            if rule and (storage := rule.formats.of_tensor(info, x, group)):
                x = storage.values(info.key, entry, rule.placement(x))
            states[info] = size(x)
    weights, gradient = size(p), None if p.grad is None else size(p.grad)
    return ParameterRow(
        name="",
        shape=tuple(p.shape),
        weights=weights,
        gradient=gradient,
        states={str(info.key): x for info, x in states.items()},
        nonfinite=first_among("weights", {"": weights})
        or first_among_states(states)
        or first_among("gradient", {"": gradient}),
        status=status,
    )


def _size(values: Value, count: int | None = None) -> float:
    """The root mean square; or what these values add to that of `count` elements."""
    if not isinstance(values, Tensor):
        return abs(float(values))
    if not values.numel():
        return 0.0
    root = math.sqrt(count or values.numel())
    pieces = values.reshape(-1).split(dry_piece(values.device))
    return _together([_norm_over(piece, root) for piece in pieces])


def _norm_over(piece: Tensor, divisor: float) -> float:
    piece = piece.to(widest_dtype(piece.device))
    norm = float(torch.linalg.vector_norm(piece))
    if 0 < norm < math.inf:
        return norm / divisor
    # The squares may have left the range in which the values themselves lie.
    largest = float(piece.abs().max())
    if not 0 < largest < math.inf:
        return largest
    return float(torch.linalg.vector_norm(piece / largest)) / divisor * largest


def _together(parts: list[float]) -> float:
    return math.nan if any(map(math.isnan, parts)) else math.hypot(*parts)
