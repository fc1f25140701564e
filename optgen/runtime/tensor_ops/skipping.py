"""A spec's `skip()`. Its code yields there, as for a total, before it stores anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.adapters import Runner
from ..core.collectives import Waiter
from ..core.job import Job
from ..core.scalars import both, where
from ..core.strides import has_memory
from ..core.terms import Steps


class Skip(NamedTuple):
    """Its row among a rule's totals."""

    over: str = "parameter"

    def answer(self, waiters: Sequence[Waiter], *_: Any) -> list[Tensor]:
        """No job waits here, as each knows by itself whether it is skipped."""
        return [waiter.request.values for waiter in waiters]


def with_skips(run: Runner, job: Job) -> Steps:
    """The adapter that ends a skipped job. Under `capturable` the job goes on, with a
    flag on the device that turns its stores off; but new states need the answer now."""
    flag = None
    if job.step.group.get("capturable") and not job.facts.new:
        flag = torch.zeros((), dtype=torch.bool, device=job.batch.device)
        job.skip = flag = flag if job.skip is None else flag | job.skip
    steps, answer = run(job), None
    while steps:
        try:
            request = steps.send(answer)
        except StopIteration:
            return
        if request.site is None:
            answer = yield request
        elif type(job.rule.totals[request.site]) is not Skip:
            # A job that is skipped adds nothing to a later total.
            active = both(request.active, flag is None or ~flag)
            answer = yield request._replace(active=active)
        else:
            answer = request.values
            skipped = torch.as_tensor(where(request.active, answer, 0.0) != 0).any()
            if flag is not None:
                flag |= skipped
            elif has_memory(skipped) and skipped:
                job.skipped = True
                return steps.close()
