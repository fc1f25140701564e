"""AdamW in every implementation that people use, side by side."""

import argparse
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.rivals import timm_module
from optgen.compiler import IMPLEMENTATIONS
from optgen.measuring.contest import Maker, contest, machine, plot, table
from optgen.measuring.models import MODELS
from optgen.measuring.timing import parameters
from optgen.optim import AdamW


def compiled_step(params: list[torch.Tensor]) -> Any:
    optimizer = torch.optim.AdamW(params)
    return SimpleNamespace(step=torch.compile(optimizer.step), state=optimizer.state)


def heavyball_adamw(params: list[torch.Tensor]) -> Any:
    import heavyball

    optimizer = heavyball.AdamW(params, weight_decay=0.01)
    grads = [p.grad for p in params]

    def step() -> None:
        optimizer.step()
        for p, grad in zip(params, grads, strict=True):  # It takes the gradients away.
            p.grad = grad

    return SimpleNamespace(step=step, state=optimizer.state)


def rivals(compiling: bool) -> dict[str, Maker]:
    import pytorch_optimizer

    found: dict[str, Maker] = {
        "torch fused": functools.partial(torch.optim.AdamW, fused=True),
        "torch foreach": functools.partial(torch.optim.AdamW, foreach=True),
        "torch single": functools.partial(torch.optim.AdamW, foreach=False),
        "timm": timm_module("adamw").AdamWLegacy,
        # It has no plain AdamW of its own; this is its nearest.
        "pytorch_optimizer StableAdamW": pytorch_optimizer.StableAdamW,
    }
    if compiling:
        found |= {"torch.compile(step)": compiled_step, "HeavyBall": heavyball_adamw}
    return found | {
        f"optgen {name}": functools.partial(AdamW, implementation=name)
        for name in IMPLEMENTATIONS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument(
        "--compiling",
        default="mlp,resnet50",
        help="the models for the two peers that compile each model, for up to minutes",
    )
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    measurements = []
    for model in options.models.split(","):
        everyone = rivals(model in options.compiling.split(","))
        measurements += contest(
            "AdamW", model, everyone, parameters(MODELS[model]), rounds=5, memory=False
        )
    print(machine(), table(measurements), sep="\n")
    if options.plot:
        plot(measurements, options.plot, machine())


if __name__ == "__main__":
    main()
