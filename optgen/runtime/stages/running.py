"""Runs a step's stages with given kernels, or eagerly."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.job import Job
from ..core.operands import on_cpu
from ..core.rule import Rule
from ..core.scalars import Value
from ..core.terms import Steps
from .launch import Kernels, Launch, Stage
from .sheet_kernels import SheetKernels
from .torch_kernels import TorchKernels


class Stages:
    """Those of elementwise equations, of which there is at most one.

    `glue` takes the hoisted scalars and a function that launches a stage. This is also
    the implementation that stands in for single, where that was not generated.
    """

    name = "single"

    def __init__(self, each: Sequence[Stage], glue: Callable[..., Any]) -> None:
        self.each, self.glue = each, glue

    def obstacle(self, device: torch.device) -> str | None:
        return None

    def capacity(self, rule: Rule, device: torch.device) -> float:
        return math.inf

    def prepare(self, job: Job) -> None:
        """There is nothing to build."""

    def run(self, job: Job, packed: bool = False) -> Steps | None:
        """With `packed`, small tensors share a call."""
        batch = job.batch
        flat = (
            not on_cpu(batch.device) and not job.rule.shaped and batch.traits.ordinary
        )
        kernels = SheetKernels if flat and not torch.is_grad_enabled() else TorchKernels
        return self.run_with(lambda launch: kernels(launch, packed).run(), job)

    def run_with(self, kernels: Kernels, job: Job) -> Steps | None:
        def launch(index: int, scalars: Sequence[Value]) -> None:
            kernels(Launch(job, self.each[index], scalars))

        self.glue(job.scalars, launch)
        return None
