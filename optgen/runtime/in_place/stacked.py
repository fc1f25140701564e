"""In-place code for specs with reductions, small states or matrices."""

import math
from typing import Any

import torch

from ..core.job import Job
from ..core.operands import PARAM, Piece, on_cpu, piece_size
from ..core.rule import Reach, Rule
from ..core.terms import Steps
from ..tensor_ops.small_states import load_small, store_small
from ..tensor_ops.stacks import STACK_CAPACITY, Alone, place_of, stack_for
from .implementation import ON_DEVICE, InPlace, converted_operands, saturated_scalars


class StackedInPlace(InPlace):
    """`function` also takes a stack, after the scalars, and the small states, at the
    end. It returns their new values."""

    def capacity(self, rule: Rule, device: torch.device) -> float:
        if rule.elementwise and not rule.totals:
            return math.inf
        if not self.takes_lists:
            return 0
        if not on_cpu(device):
            return piece_size(device) if rule.shaped else math.inf
        return STACK_CAPACITY if rule.reach is Reach.MATRIX else piece_size(device)

    def run(self, job: Job) -> Steps | None:
        if job.step.on_device:
            return self.run_stages(job, ON_DEVICE)
        if job.placement.sharded and not job.rule.elementwise:
            return self.run_stages(job, "a reduction spans shards")
        if job.batch.is_dealt and job.rule.stages.is_dealt(job):
            return self.run_stages(job, "ranks divide the matrices")
        many_shapes = self.takes_lists and not job.rule.shaped
        if job.rule.draws and many_shapes and not on_cpu(job.batch.device):
            return self.run_stages(job, "many tensors draw random numbers at once")
        job.batch.detour = None
        if not job.rule.totals or on_cpu(job.batch.device):
            return self._in_turn(job)
        if job.scalars.holds_temporaries or converted_operands(job):
            return self.run_stages(job, "copies would pile up before a total")
        return self._side_by_side(job) if self.takes_lists else self._in_turn(job)

    def _in_turn(self, job: Job) -> Steps:
        rule, scalars = job.rule, saturated_scalars(job)
        may_cut = rule.elementwise and not rule.totals
        for piece, operands in self.loaded_pieces(job, may_cut):
            yield from self._piece(job, scalars, piece, operands)

    def _side_by_side(self, job: Job) -> Steps:
        """Every piece must have given its share before any can be told the total."""
        scalars, total = saturated_scalars(job), None
        loaded = self.loaded_pieces(job, may_cut=False)
        runs = [self._piece(job, scalars, *each) for each in loaded]
        while shares := [share for run in runs if (share := _resumed(run, total))]:
            values = torch.cat([share.values for share in shares])
            total = yield shares[0]._replace(values=values)

    def _piece(
        self, job: Job, scalars: Any, piece: Piece, operands: list[Any]
    ) -> Steps:
        batch, (members, _, stop) = job.batch, piece
        stack: Any
        if self.takes_lists:
            stack = stack_for(batch, members.stop - members.start)
            stack.like = operands[PARAM] if batch.traits.ordinary else ()
        else:
            stack = Alone(batch.facts.shape, batch.dtype, batch.device)
        if job.rule.draws:
            stack.place = place_of(job, members, piece.start)
        old = load_small(job, stack, members)
        new = self.function(scalars, stack, *operands, *old)
        if job.rule.totals:
            new = yield from new
        is_last_piece = stop in (0, job.sizes[members.start])
        if old and is_last_piece:
            store_small(job, stack, members, old, new)


def _resumed(run: Steps, total: Any) -> Any:
    """What it waits for next; None if it has ended."""
    try:
        return run.send(total)
    except StopIteration:
        return None
