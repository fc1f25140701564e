"""What each way to save memory costs: in a language model's loss, and in step time."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.language_model import train
from optgen.measuring.contest import machine
from optgen.measuring.memory import peak_bytes, state_bytes
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters, seconds
from optgen.optim import AdamW

Settings = dict[str, tuple[torch.dtype, Callable[..., Any]]]


def settings() -> Settings:
    import optimi
    import torchao.optim

    wide, narrow = torch.float32, torch.bfloat16
    return {
        "float32": (wide, AdamW),
        "bfloat16": (narrow, AdamW),
        "kahan": (narrow, functools.partial(AdamW, rounding="kahan")),
        "stochastic": (narrow, functools.partial(AdamW, rounding="stochastic")),
        "master": (narrow, functools.partial(AdamW, rounding="master")),
        "int8": (wide, functools.partial(AdamW, state_dtype=torch.int8)),
        "optimi kahan": (
            narrow,
            functools.partial(optimi.AdamW, lr=1e-3, kahan_sum=True),
        ),
        "torchao stochastic": (
            narrow,
            functools.partial(torchao.optim._AdamW, bf16_stochastic_round=True),
        ),
        "torchao int8": (wide, torchao.optim.AdamW8bit),
    }


def losses(chosen: Settings, steps: int) -> None:
    base = None
    for name, (dtype, make) in chosen.items():
        runs = [train(make, dtype, seed, steps) for seed in range(3)]
        base = base or statistics.mean(runs)
        each = " ".join(f"{loss:.4f}" for loss in runs)
        print(
            f"{name:20} loss {statistics.mean(runs):.4f} ({each})  {statistics.mean(runs) / base - 1:+.2%}",
            flush=True,
        )


def costs(chosen: Settings, model: str) -> None:
    """The peak is over the first two steps, with weights and gradients."""
    steps, sizes = {}, {}
    for name, (dtype, make) in chosen.items():
        params = parameters(MODELS[model], dtype)
        make(params).step()  # Whatever must be compiled stays out of the peak.
        optimizer, weights = make(params), sum(p.nbytes for p in params)
        peak = 2 * weights + peak_bytes(functools.partial(seconds, optimizer.step, 2))
        sizes[name] = (weights + state_bytes(optimizer)) / sum(
            p.numel() for p in params
        ), peak
        steps[name] = optimizer.step
    times = alternate(steps)
    for name, (per_parameter, peak) in sizes.items():
        ratio = times[name] / next(iter(times.values()))
        print(
            f"{name:20} {per_parameter:5.2f} bytes a parameter  peak {peak / 1e6:4.0f} MB  {times[name] * 1e3:7.1f} ms = {ratio:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="the settings to run, the baseline first; all by default",
    )
    parser.add_argument("--part", choices=("losses", "costs"))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument(
        "--model",
        default="resnet50",
        choices=MODELS,
        help="for the costs; torchao compiles each shape",
    )
    options = parser.parse_args()
    known = settings()
    chosen = {name: known[name] for name in options.names or known}
    print(machine())
    if options.part != "costs":
        losses(chosen, options.steps)
    if options.part != "losses":
        costs(chosen, options.model)


if __name__ == "__main__":
    main()
