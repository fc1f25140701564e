"""The adapter for one parameter that has a sparse gradient."""

import functools

from torch import Tensor

from ..core.adapters import Runner, with_conforming_strides, with_plain_floats
from ..core.job import Job
from ..core.operands import GRAD, Operand
from ..core.rule import Sparse
from ..core.storage import Storage
from ..core.strides import real_view
from ..core.terms import Steps


def with_touched_rows(run: Runner, job: Job) -> Steps:
    """Steps only the rows that the gradient touches, where that is all there is to do."""
    sparse = job.operand(GRAD)
    grad = sparse.data[0].coalesce()
    blockwise = any(operand.storage.blockwise for operand in job.present)
    only_rows = job.scalars.rows_suffice is True
    if not only_rows or blockwise and job.rule.sparse is Sparse.ALSO:
        dense = Operand(GRAD, sparse.storage, [grad.to_dense()])
        return with_conforming_strides(run, job.adapted_to([dense]))
    step_rows = functools.partial(_step_rows, run, grad)
    if not blockwise:
        return step_rows(job)
    # A block's scale spans rows, so the states are decoded whole.
    stored = job.adapted_to([])
    stored.operands[GRAD] = None
    return with_conforming_strides(
        lambda job: with_plain_floats(step_rows, job, job.present), stored
    )


def _step_rows(run: Runner, grad: Tensor, job: Job) -> Steps:
    rows, values = tuple(grad.indices()), real_view(grad.values().contiguous())
    if not values.numel():
        return
    stand_ins = [Operand(GRAD, Storage(values.dtype), [values])]
    written: list[tuple[Tensor, Tensor]] = []
    for operand in job.present:
        if operand.is_written:
            wholes = [*operand.data, *(operand.extra or ())]
            data, *extra = parts = [whole[rows].contiguous() for whole in wholes]
            stand_ins.append(
                Operand(operand.index, operand.storage, [data], extra or None)
            )
            written += zip(wholes, parts, strict=True)
    yield from run(job.adapted_to(stand_ins, sizes=[values.numel()])) or ()
    for whole, part in written:
        whole[rows] = part
