"""Measure step time, first-step time and peak memory of each implementation."""

import argparse
import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import Any

from optgen.cli.arguments import add_only, add_targets
from optgen.compiler import analyse, build_class
from optgen.errors import OptgenError
from optgen.language.declarations import Definition
from optgen.measuring.models import MODELS
from optgen.targets import resolve


def _models(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in MODELS]:
        raise argparse.ArgumentTypeError(
            f"{unknown[0]!r} is not one of {', '.join(MODELS)}"
        )
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_only(parser)
    parser.add_argument(
        "--models",
        type=_models,
        default=["mlp", "lora", "resnet50"],
        metavar="NAMES",
        help=f"some of {','.join(MODELS)}; all but gpt2 by default",
    )
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=("float64", "float32", "bfloat16", "float16"),
    )
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON to FILE, or print it in place of the table",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const="bench.png",
        type=Path,
        metavar="FILE",
        help="draw a picture (bench.png)",
    )


def _rivals(
    spec: Definition, cls: Any, settings: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    """The implementations that can run here, after torch's class if the spec follows one."""
    import torch

    rivals = {}
    module, _, name = spec.conventions.follows.rpartition(".")
    if module == "torch.optim" and hasattr(torch.optim, name) and not spec.patches:
        rivals["torch's default"] = getattr(torch.optim, name)
    for each in cls.rule.implementations:
        obstacle = each.name in options.only and each.obstacle(
            torch.device(options.device)
        )
        if obstacle:
            print(f"{spec.name}: {each.name} is left out: {obstacle}", file=sys.stderr)
        elif each.name in options.only:
            rivals[each.name] = functools.partial(
                cls, **settings, implementation=each.name
            )
    return rivals


def _measure(specs: list[Definition], options: argparse.Namespace) -> list[Any]:
    import torch
    from tqdm import tqdm

    from optgen.checking.configurations import accepted_shapes, required_settings
    from optgen.checking.verification import runnable
    from optgen.measuring.contest import contest
    from optgen.measuring.timing import parameters

    if options.device == "cuda" and not torch.cuda.is_available():
        raise OptgenError("--device cuda needs a CUDA GPU, and there is none")
    entries: list[tuple[Any, ...]] = []
    for spec in specs:
        algorithm, cls = analyse(spec), build_class(spec)
        settings = required_settings(algorithm, cls)
        entries.append(
            (spec, algorithm, cls, settings, _rivals(spec, cls, settings, options))
        )
    measurements = []
    with tqdm(
        total=len(options.models) * sum(len(entry[-1]) for entry in entries),
        leave=False,
    ) as bar:
        for spec, algorithm, cls, settings, rivals in entries:
            for model in options.models:
                bar.set_description(f"{spec.name} on {model}")
                allowed = accepted_shapes(cls, settings, sorted(set(MODELS[model])))
                shapes = [shape for shape in MODELS[model] if shape in allowed]
                params = parameters(
                    shapes, getattr(torch, options.dtype), options.device
                )
                for p in params if cls.rule.sparse == "only" else ():
                    p.grad = p.grad.to_sparse(1) if p.grad is not None else None
                with runnable(algorithm):
                    measurements += (
                        contest(spec.name, model, rivals, params, progress=bar.update)
                        if params and rivals
                        else []
                    )
    if not measurements:
        raise OptgenError(
            "nothing could be measured: no implementation runs here, or no shape is allowed"
        )
    return measurements


def run(options: argparse.Namespace) -> int:
    specs = [spec for file in resolve(options.targets) for spec in file.specs]
    from optgen.measuring.contest import figure_class, machine, plot, table

    for path in (
        Path(name) for name in (options.plot, options.json) if name not in (None, "-")
    ):
        if not path.parent.is_dir() or path.is_dir():
            raise OptgenError(
                f"cannot write {path}: it must be a file in a folder that exists"
            )
    if (
        options.plot
        and options.plot.suffix[1:]
        not in figure_class()().canvas.get_supported_filetypes()
    ):
        raise OptgenError(
            f"cannot draw {options.plot}: end its name in .png, .svg or .pdf"
        )
    measurements = _measure(specs, options)
    title = f"{machine(options.device)}, {options.dtype}"
    report = json.dumps(
        {"machine": title, "results": list(map(dataclasses.asdict, measurements))},
        indent=2,
    )
    print(report if options.json == "-" else f"{title}\n{table(measurements)}")
    if options.json not in (None, "-"):
        Path(options.json).write_text(f"{report}\n")
    if options.plot:
        plot(measurements, options.plot, title)
    return 0
