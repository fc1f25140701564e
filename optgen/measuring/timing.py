"""Times rivals in turns, so that a machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

_SHORTEST_TURN = 0.02


def parameters(
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> list[Tensor]:
    """Random parameters with gradients."""
    params: list[Tensor] = []
    for shape in shapes:
        p = torch.empty(tuple(shape), dtype=dtype, device=device).uniform_(-0.1, 0.1)
        p = torch.nn.Parameter(p)
        p.grad = torch.empty_like(p).uniform_(-0.01, 0.01)
        params.append(p)
    return params


def seconds(step: Callable[[], object], calls: int = 1) -> float:
    """The mean time of `calls` calls, with the device's queue empty before and after."""
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else bool
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def alternate(
    steps: Mapping[str, Callable[[], object]], rounds: int = 15
) -> dict[str, float]:
    """The median seconds of a call of each, after three calls to warm up."""
    calls = {}
    for name, step in steps.items():
        seconds(step, 2)
        calls[name] = max(1, int(_SHORTEST_TURN / seconds(step)))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(seconds(step, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}
