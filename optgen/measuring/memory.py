"""How much memory an optimizer keeps, and how much more its steps need."""

import itertools
import os
from collections.abc import Callable

import torch


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = (value for entry in optimizer.state.values() for value in entry.values())
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    # A tensor subclass, as torchao's quantised states are, keeps its memory in attributes.
    parts = ([x] if type(x) is torch.Tensor else vars(x).values() for x in tensors)
    return sum(x.nbytes for part in parts for x in part if isinstance(x, torch.Tensor))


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
