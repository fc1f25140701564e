"""How much memory an optimizer keeps, and how much more its steps need."""

import itertools
import os
from collections.abc import Callable, Mapping

import torch


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    return _held_bytes(optimizer.state)


def _held_bytes(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_held_bytes, value))
    if not isinstance(value, torch.Tensor):
        return 0
    # A tensor subclass, as torchao's quantised states are, keeps its memory in attributes.
    parts = [value] if type(value) is torch.Tensor else vars(value).values()
    return sum(x.nbytes for x in parts if isinstance(x, torch.Tensor))


def peak_bytes(work: Callable[[], object], device: str = "cpu") -> int:
    """The most that torch's allocator holds during `work`, beyond what it held before."""
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return int(torch.accelerator.max_memory_allocated() - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))
