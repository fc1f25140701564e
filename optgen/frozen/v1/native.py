"""The native implementation: generated C on the CPU, generated Triton on CUDA."""

from typing import Any

import torch

from .c_kernels import CKernels, c_obstacle
from .jobs import Job
from .rule import Rule, Steps
from .staged import run_staged, staged_capacity
from .triton_kernels import TritonKernels, triton_obstacle, triton_on_cpu


def _uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" or device.type == "cpu" and triton_on_cpu()


class Native:
    name = "native"

    def __init__(self, c: str, triton: str) -> None:
        self.c, self.triton = c, TritonKernels(triton)
        self._built: dict[Any, Any] = {}

    def obstacle(self, device: torch.device) -> str | None:
        if _uses_triton(device):
            return triton_obstacle(device.type)
        if device.type == "cpu":
            return c_obstacle()
        return f"it has no kernels for {device.type}"

    def capacity(self, rule: Rule, device: torch.device) -> float:
        return staged_capacity(rule, device)

    def prepare(self, job: Job) -> None:
        key = (job.batch.dtype, job.scalars.switches)
        if key not in self._built and not _uses_triton(job.batch.device):
            self._built[key] = CKernels(self.c, job)

    def run(self, job: Job) -> Steps:
        if _uses_triton(job.batch.device):
            return run_staged(job, self.triton)
        return run_staged(job, self._built[job.batch.dtype, job.scalars.switches])
