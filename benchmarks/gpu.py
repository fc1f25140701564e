"""Step time on a GPU against torch's foreach and fused, and bandwidth against a copy's."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

import torch

import optgen.optim
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters

OURS = ("foreach", "fused", "native")
OPTIMIZERS = ("AdamW", "SGD", "RMSprop", "Adagrad", "NAdam", "Adadelta", "Lion")
SETTINGS: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}}


def moved_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The least a step can move: it reads gradients, and reads and writes the rest."""
    return sum(
        p.grad.nbytes
        + 2 * p.nbytes
        + 2 * sum(x.nbytes for x in entry.values() if torch.is_tensor(x) and x.ndim)
        for p in optimizer.param_groups[0]["params"]
        for entry in [optimizer.state[p]]
    )


def measure(name: str, model: str, options: argparse.Namespace) -> list[str]:
    """A row of the table for each of our implementations."""
    params = parameters(MODELS[model], getattr(torch, options.dtype), options.device)
    settings = SETTINGS.get(name, {})
    optimizers = {
        ours: getattr(optgen.optim, name)(params, **settings, implementation=ours)
        for ours in options.implementations
    }
    peer = getattr(torch.optim, name, None)
    for flag in ("foreach", "fused"):
        takes = peer and flag in inspect.signature(peer).parameters
        if takes and (name, flag) != ("Adagrad", "fused"):  # That one is for the CPU.
            optimizers[f"torch {flag}"] = peer(params, **settings, **{flag: True})
    source = torch.cat([p.detach().view(-1) for p in params])
    target = torch.empty_like(source)
    steps: dict[str, Callable[[], object]] = {k: o.step for k, o in optimizers.items()}
    times = alternate(steps | {"copy": lambda: target.copy_(source)}, options.rounds)
    copy_rate = 2 * source.nbytes / times["copy"]
    rows = []
    for ours in options.implementations:
        ratios = (
            f"{times[ours] / times[rival]:.2f}" if rival in times else "-"
            for rival in ("torch foreach", "torch fused")
        )
        share = moved_bytes(optimizers[ours]) / times[ours] / copy_rate
        cells = [name, model, ours, f"{1e3 * times[ours]:.3f}", *ratios, f"{share:.0%}"]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--optimizers", nargs="+", default=OPTIMIZERS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--implementations", nargs="+", default=OURS, choices=OURS)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := [n for n in options.optimizers if not hasattr(optgen.optim, n)]:
        parser.error(f"the catalogue has no {', '.join(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and there is none")
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, {options.dtype}\n")
    print("| optimizer | model | ours | ms | / foreach | / fused | of a copy's rate |")
    print("| --- " * 7 + "|")
    for name in options.optimizers:
        for model in options.models:
            print(*measure(name, model, options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
