"""The fused implementation: each stage is one graph for `torch.compile`."""

import functools
import importlib.util

import torch

from .jobs import Job
from .layouts import has_memory
from .rule import Rule, Steps
from .staged import run_staged, staged_capacity
from .torch_kernels import TorchKernels
from .torch_private import inductor_cpp_obstacle


@functools.cache
def _compile_obstacle(device_type: str) -> str | None:
    if device_type == "cpu":
        return inductor_cpp_obstacle()
    if device_type in ("cuda", "xpu") and importlib.util.find_spec("triton") is None:
        return "torch.compile needs Triton on this device, and it is not installed"
    return None


class Fused:
    name = "fused"

    def obstacle(self, device: torch.device) -> str | None:
        return _compile_obstacle(device.type)

    def capacity(self, rule: Rule, device: torch.device) -> float:
        return staged_capacity(rule, device)

    def prepare(self, job: Job) -> None:
        """Graphs compile at their first call, for which `obstacle` has vouched."""

    def run(self, job: Job) -> Steps:
        return run_staged(
            job, TorchKernels(compiled=has_memory(job.params[0]), pack=True)
        )
