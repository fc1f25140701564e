"""Brings awkward tensors into the form that every implementation takes: dense, in one
order of memory, and whole where the equations need that."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .jobs import Job, Operand
from .layouts import is_dense, same_order
from .precision import Format
from .rule import Rule, Steps
from .shards import Exchange, Sharding

Runner = Callable[[Job], Steps]


def needs_row_major(rule: Rule, formats: list[Format]) -> bool:
    """Axes, and the blocks of a quantised state, follow the order of the indices."""
    return rule.shaped or any(form.dtype is torch.int8 for form in formats)


def conforms(tensor: Tensor, p: Tensor, row_major: bool) -> bool:
    if tensor.is_neg():
        return False
    return (
        tensor.is_contiguous()
        if row_major or not is_dense(p)
        else same_order(tensor, p)
    )


def run_job(job: Job, run: Runner) -> Steps:
    """`run(job)`, by way of the adapters that its batch needs."""
    if job.facts.sparse:
        return _touched_rows(job, run)
    if job.sharding and job.batch.rule.reach == "matrix":
        return _conformed(job, lambda conformed: _gathered(conformed, run))
    return _conformed(job, run) if job.batch.copied else run(job)


def _conformed(job: Job, run: Runner) -> Steps:
    row_major = needs_row_major(job.batch.rule, [o.format for _, o in job.present])
    written: list[tuple[Tensor, Tensor]] = []

    def conformed(tensors: list[Tensor], slot: int) -> list[Tensor]:
        result = list(tensors)
        for index, (tensor, p) in enumerate(zip(tensors, job.params, strict=True)):
            if not conforms(tensor, p, row_major):
                order = (
                    torch.contiguous_format
                    if row_major or not is_dense(p)
                    else torch.preserve_format
                )
                result[index] = torch.empty_like(
                    p, dtype=tensor.dtype, memory_format=order
                ).copy_(tensor)
                if slot != 1:
                    written.append((tensor, result[index]))
        return result

    operands = list(job.operands)
    for slot, operand in job.present:
        extra = (
            conformed(operand.extra, slot)
            if operand.extra and operand.format.kahan
            else operand.extra
        )
        operands[slot] = Operand(conformed(operand.data, slot), extra, operand.format)
    with job.replaced(operands):
        yield from run(job)
    for tensor, stand_in in written:
        tensor.copy_(stand_in)


def _touched_rows(job: Job, run: Runner) -> Steps:
    """Steps one parameter that has a sparse gradient."""
    slope = dict(job.present)[1]
    grad, operands = slope.data[0].coalesce(), list(job.operands)
    whole = job.scalars.rows_suffice is not True
    quantized = any(operand.format.dtype is torch.int8 for _, operand in job.present)
    if whole or quantized and job.batch.rule.sparse == "also":
        operands[1] = Operand([grad.to_dense()], None, slope.format)
        with job.replaced(operands):
            yield from _conformed(job, run)
    elif quantized:  # A block's scale spans rows, so the states are decoded whole.
        operands[1] = None
        with job.replaced(operands):
            yield from _conformed(
                job, lambda conformed: _decoded_rows(conformed, grad, run)
            )
    else:
        yield from _rows(job, grad, run)


def _decoded_rows(job: Job, grad: Tensor, run: Runner) -> Steps:
    with job.as_floats():
        yield from _rows(job, grad, run)


def _rows(job: Job, grad: Tensor, run: Runner) -> Steps:
    rows, values = tuple(grad.indices()), grad.values().contiguous()
    if not values.numel():
        return
    operands = list(job.operands)
    written: list[tuple[Tensor, Tensor]] = []
    for slot, operand in job.present:
        if slot != 1:
            wholes = [operand.data[0], *(operand.extra or ())]
            parts = [whole[rows].contiguous() for whole in wholes]
            operands[slot] = Operand(parts[:1], parts[1:] or None, operand.format)
            written += zip(wholes, parts, strict=True)
    values = torch.view_as_real(values) if values.is_complex() else values
    operands[1] = Operand([values], None, Format(values.dtype))
    with job.replaced(operands, [values.numel()]):
        yield from run(job)
    for whole, part in written:
        whole[rows] = part


def _gathered(job: Job, run: Runner) -> Steps:
    """Steps sharded matrices: each goes whole to one rank, and its result comes back."""
    batch, sharding = job.batch, job.sharding
    assert sharding is not None
    with job.as_floats():
        wholes = {
            slot: sharding.embed(torch.stack(o.data), 0.0) for slot, o in job.present
        }
        yield Exchange(sharding.groups, list(wholes.values()))
        count = len(job.sizes)
        # A reduction over parameters needs every parameter on every rank.
        everywhere = bool(batch.rule.totals or batch.rule.shared)
        mine = [
            i
            for i in range(count)
            if everywhere or (batch.cache["turn"] + i) % sharding.ranks == sharding.rank
        ]
        if mine:
            own = _share_of(job, mine, wholes)
            yield from run(own)
            job.shared = own.shared
        del wholes[1]
        if not everywhere:
            small = [job.columns[place[0]] for place in batch.small if place]
            for index in set(range(count)) - set(mine):
                torch._foreach_zero_(
                    [x[index] for x in wholes.values()] + [x[index] for x in small]
                )
            yield Exchange(
                sharding.groups, [*wholes.values(), *(t for c in small for t in c)]
            )
        _keep_parts(job, sharding, wholes)


def _share_of(job: Job, mine: list[int], wholes: dict[int, Tensor]) -> Job:
    plain = Format(job.batch.dtype)
    operands = [
        (
            Operand([wholes[slot][i] for i in mine], None, plain)
            if slot in wholes
            else None
        )
        for slot in range(len(job.operands))
    ]
    count = len(job.sizes)
    scalars = type(job.scalars)(
        *(
            x[mine] if isinstance(x, Tensor) and x.shape[:1] == (count,) else x
            for x in job.scalars
        )
    )
    return dataclasses.replace(
        job,
        columns=[[column[i] for i in mine] for column in job.columns],
        operands=operands,
        scalars=scalars,
        sizes=[job.batch.whole_sizes[i] for i in mine],
        sharding=None,
    )


def _keep_parts(job: Job, sharding: Sharding, wholes: dict[int, Tensor]) -> None:
    for slot, operand in job.present:
        if slot in wholes:
            torch._foreach_copy_(operand.data, list(sharding.part(wholes[slot])))
