"""Plain code's single and foreach steps in float32, as ratios to torch's, alternated."""

import argparse

import torch

from benchmarks.rivals import report
from optgen.compiler import build_plain_class
from optgen.measuring.contest import machine
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters
from optgen.targets import resolve

TARGET = 1.1
SETTINGS = {"SGD": {"momentum": 0.9}}


def compare(name: str, model: str, rounds: int) -> None:
    ours = build_plain_class(resolve([name])[0].specs[0])
    classes = {"ours": ours, "torch": getattr(torch.optim, name)}
    params, settings = parameters(MODELS[model]), SETTINGS.get(name, {})
    for implementation in ("single", "foreach"):
        steps = {
            title: cls(params, foreach=implementation == "foreach", **settings).step
            for title, cls in classes.items()
        }
        times = alternate(steps, rounds)
        titles = f"plain {name} {implementation}", f"torch {implementation}"
        report(*titles, model, times["ours"], times["torch"], TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["AdamW"], help="of torch.optim")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(machine())
    for name in options.names:
        for model in options.models:
            compare(name, model, options.rounds)


if __name__ == "__main__":
    main()
