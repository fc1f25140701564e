"""Picks the kernel language for each device."""

import copy
import functools
from typing import Any

import torch

from ..core.batch import Batch
from ..core.job import Job
from ..core.rule import Rule
from ..core.terms import Steps
from ..native_c.kernels import CKernels, c_obstacle
from ..native_triton.first_use import CheckedKernels
from ..native_triton.kernels import TritonKernels, triton_obstacle, triton_on_cpu


def _uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" or device.type == "cpu" and triton_on_cpu()


class Native:
    name = "native"

    def __init__(self, c: str, c_driver: str, triton: str) -> None:
        """The text of the stages in C, of the C that calls them, and of the Triton."""
        self._c, self._c_driver, self._triton = c, c_driver, triton
        self._triton_kernels = TritonKernels

    @functools.cached_property
    def checked(self) -> "Native":
        """For a user who did not name it: each Triton kernel must pass a check first."""
        checked = copy.copy(self)
        checked._triton_kernels = CheckedKernels
        return checked

    def obstacle(self, device: torch.device) -> str | None:
        if _uses_triton(device):
            return triton_obstacle(device.type)
        if device.type == "cpu":
            return c_obstacle()
        return f"it has no kernels for {device.type}"

    def capacity(self, rule: Rule, device: torch.device) -> float:
        capacity: float = rule.stages.capacity(rule, device)
        return capacity

    def _kernels_for(self, batch: Batch) -> Any:
        if _uses_triton(batch.device):
            return self._triton_kernels(self._triton)
        return CKernels(self._c, self._c_driver)

    def prepare(self, job: Job) -> None:
        job.batch.memo(self._kernels_for).prepare(job)

    def run(self, job: Job) -> Steps | None:
        kernels = job.batch.memo(self._kernels_for)
        steps: Steps | None = job.rule.stages.run_with(kernels.launch, job)
        return steps
