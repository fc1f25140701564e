"""The seam for tensors that an implementation cannot take as they are.

An adapter is a function of `run` and a job. It calls `run` on a job with stand-ins that
are dense and in one order of memory, and then copies the results back.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from .job import Job
from .operands import PARAM, Operand
from .rule import Rule
from .storage import Storage
from .strides import flat, is_dense, same_order
from .terms import Steps

Runner = Callable[[Job], Steps | None]


def needs_row_major(rule: Rule, storages: Iterable[Storage | None]) -> bool:
    """Axes, random numbers and the blocks of a storage follow the order of the indices."""
    return (
        rule.shaped
        or rule.draws
        or any(storage and storage.blockwise for storage in storages)
    )


def conforms(tensor: Tensor, p: Tensor, row_major: bool) -> bool:
    """Whether kernels can walk `tensor` beside `p`, as flat memory."""
    if tensor.is_neg():
        return False
    if row_major or not is_dense(p):
        return tensor.is_contiguous()
    return same_order(tensor, p)


def with_conforming_strides(run: Runner, job: Job) -> Steps:
    row_major = needs_row_major(job.rule, job.batch.traits.storages)
    params = job.operand(PARAM).data
    written: list[tuple[Tensor, Tensor]] = []

    def conforming(tensor: Tensor, p: Tensor, is_written: bool) -> Tensor:
        if conforms(tensor, p, row_major):
            return tensor
        like_p = is_dense(p) and not row_major
        order = torch.preserve_format if like_p else torch.contiguous_format
        stand_in = torch.empty_like(p, dtype=tensor.dtype, memory_format=order)
        if is_written:
            written.append((tensor, stand_in))
        return stand_in.copy_(tensor)

    def column(tensors: list[Tensor], is_written: bool) -> list[Tensor]:
        pairs = zip(tensors, params, strict=True)
        return [conforming(tensor, p, is_written) for tensor, p in pairs]

    stand_ins = []
    for old in job.present:
        data, extra = column(old.data, old.is_written), old.extra
        if extra and not old.storage.blockwise:
            extra = column(extra, old.is_written)
        stand_ins.append(replace(old, data=data, extra=extra))
    yield from run(job.adapted_to(stand_ins)) or ()
    for tensor, stand_in in written:
        tensor.copy_(stand_in)


def with_plain_floats(run: Runner, job: Job, operands: Iterable[Operand]) -> Steps:
    """Gives `run` the `operands` in the dtype of the arithmetic, and rounds them once."""
    plain, members = Storage(job.batch.dtype), range(len(job.sizes))
    originals = [operand for operand in operands if operand.storage != plain]
    stand_ins = [
        Operand(old.index, plain, [old.load_whole(i, plain.dtype) for i in members])
        for old in originals
    ]
    yield from run(job.adapted_to(stand_ins)) or ()
    for old, stand_in in zip(originals, stand_ins, strict=True):
        for member in members if old.is_written else ():
            job.store(old, member, 0, flat(stand_in.data[member]))
