"""The adapter that takes each sharded parameter whole to one rank, with all its states.

It serves where the stages cannot be dealt: in the functional form, whose caller keeps the
states, and for draws on shards that are no run of rows.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.adapters import Runner, with_plain_floats
from ..core.job import Job
from ..core.operands import Operand
from ..core.placement import UNSHARDED
from ..core.scalars import Value, mapped_scalars
from ..core.terms import Steps
from .exchange import Exchange


def with_whole_matrices(run: Runner, job: Job) -> Steps:
    return with_plain_floats(functools.partial(_gathered, run), job, job.present)


def _gathered(run: Runner, job: Job) -> Steps:
    batch, members = job.batch, range(len(job.sizes))
    sharding: Any = job.placement
    wholes = {x.index: sharding.embed(torch.stack(x.data), 0.0) for x in job.present}
    rank, ranks = sharding.rank_and_count
    sums = list(wholes.values())
    yield Exchange(sharding.groups, sums, gathered=batch.whole_sizes, ranks=ranks)
    # A reduction over parameters needs every parameter on every rank.
    everywhere = bool(job.rule.totals or job.rule.shared)
    mine = [i for i in members if everywhere or (batch.turn + i) % ranks == rank]
    if mine:
        yield from run(_own_matrices(job, mine, wholes)) or ()
    wholes = {i: x for i, x in wholes.items() if job.operand(i).is_written}
    if not everywhere:
        small = [job.column(key) for key in batch.small_shapes]
        for member in set(members) - set(mine):
            torch._foreach_zero_([x[member] for x in (*wholes.values(), *small)])
        results = [*wholes.values(), *(state for column in small for state in column)]
        yield Exchange(sharding.groups, results)
    for index, whole in wholes.items():
        torch._foreach_copy_(job.operand(index).data, list(sharding.part(whole)))


def _own_matrices(job: Job, mine: list[int], wholes: dict[int, Tensor]) -> Job:
    count = len(job.sizes)

    def own_scalars(value: Value) -> Value:
        per_parameter = isinstance(value, Tensor) and value.shape[:1] == (count,)
        return torch.stack([value[i] for i in mine]) if per_parameter else value

    return job.adapted_to(
        [
            Operand(index, job.operand(index).storage, [whole[i] for i in mine])
            for index, whole in wholes.items()
        ],
        tensors=[x for place, x in enumerate(job.tensors) if place % count in mine],
        scalars=mapped_scalars(job.scalars, own_scalars),
        sizes=[job.batch.whole_sizes[i] for i in mine],
        placement=UNSHARDED,
        place=(job.place[0][mine], 0) if job.rule.draws else None,
    )
