"""In-place code for specs with reductions, small states or matrices."""

import math
from typing import Any

import torch

from ..core.job import Job
from ..core.operands import PARAM, piece_size
from ..core.rule import Reach, Rule
from ..core.terms import Steps
from ..tensor_ops.small_states import load_small, store_small
from ..tensor_ops.stacks import STACK_CAPACITY, Alone, stack_for
from .implementation import InPlace, saturated_scalars


class StackedInPlace(InPlace):
    """`function` also takes a stack, after the scalars, and the small states, at the
    end. It returns their new values."""

    def capacity(self, rule: Rule, device: torch.device) -> float:
        if rule.elementwise and not rule.totals:
            return math.inf
        if not self.takes_lists:
            return 0
        matrices = device.type == "cpu" and rule.reach is Reach.MATRIX
        return STACK_CAPACITY if matrices else piece_size(device)

    def run(self, job: Job) -> Steps | None:
        if job.step.on_device or job.placement.sharded and not job.rule.elementwise:
            return self.run_stages(job)
        return self._steps(job)

    def _steps(self, job: Job) -> Steps:
        rule, batch, scalars = job.rule, job.batch, saturated_scalars(job)
        stack: Any = Alone(batch.facts.shape, batch.dtype, batch.device)
        may_cut = rule.elementwise and not rule.totals
        for (members, _, stop), operands in self.loaded_pieces(job, may_cut):
            if self.takes_lists:
                stack = stack_for(batch, members.stop - members.start)
                stack.like = operands[PARAM] if batch.traits.ordinary else ()
            old = load_small(job, stack, members)
            new = self.function(scalars, stack, *operands, *old)
            if rule.totals:
                new = yield from new
            is_last_piece = stop in (0, job.sizes[members.start])
            if old and is_last_piece:
                store_small(job, stack, members, old, new)
