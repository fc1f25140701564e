"""Measure step time, first-step time and peak memory of each implementation."""

import argparse
import dataclasses
import functools
import io
import json
import sys
from pathlib import Path
from typing import Any

from optgen.cli.arguments import add_json, add_only, add_targets, some_of, target_specs
from optgen.cli.outputs import check_outputs, write_whole
from optgen.compiler import analyse, build_class
from optgen.errors import OptgenError
from optgen.language.declarations import Definition
from optgen.measuring.models import MODELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_only(parser)
    parser.add_argument(
        "--models",
        type=some_of(MODELS),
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
    add_json(parser)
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
        if each.name not in options.only:
            continue
        if obstacle := each.obstacle(torch.device(options.device)):
            print(f"{spec.name}: {each.name} is left out: {obstacle}", file=sys.stderr)
        else:
            rivals[each.name] = functools.partial(
                cls, **settings, implementation=each.name
            )
    return rivals


def _measure(specs: list[Definition], options: argparse.Namespace) -> list[Any]:
    import torch
    from tqdm import tqdm

    from optgen.checking.admission import Admission, accepted_shapes
    from optgen.checking.settings import Space
    from optgen.checking.verification import runnable
    from optgen.measuring.contest import contest
    from optgen.measuring.timing import parameters

    if options.device == "cuda" and not torch.cuda.is_available():
        raise OptgenError("--device cuda needs a CUDA GPU, and there is none")
    entries: list[tuple[Any, ...]] = []
    for spec in specs:
        algorithm, cls = analyse(spec), build_class(spec)
        space = Space(algorithm.program, Admission(algorithm.program).allows, {})
        settings = space.changed(space.defaults)
        rivals = _rivals(spec, cls, settings, options)
        entries.append((spec, algorithm, cls, settings, rivals))
    total = len(options.models) * sum(len(rivals) for *_, rivals in entries)
    dtype, measurements = getattr(torch, options.dtype), []
    with tqdm(total=total, leave=False) as bar:
        for spec, algorithm, cls, settings, rivals in entries:
            for model in options.models:
                bar.set_description(f"{spec.name} on {model}")
                allowed = accepted_shapes(cls, settings, sorted(set(MODELS[model])))
                shapes = [shape for shape in MODELS[model] if shape in allowed]
                if not shapes or not rivals:
                    continue
                params = parameters(shapes, dtype, options.device)
                for p in params if cls.rule.sparse == "only" else ():
                    p.grad = p.grad.to_sparse(1) if p.grad is not None else None
                with runnable(algorithm):
                    measurements += contest(
                        spec.name, model, rivals, params, progress=bar.update
                    )
    if not measurements:
        raise OptgenError(
            "nothing could be measured: no implementation runs here, or no shape is allowed"
        )
    return measurements


def run(options: argparse.Namespace) -> int:
    specs = target_specs(options)
    from optgen.measuring.contest import machine, plot, table

    json_file = None if options.json in (None, "-") else Path(options.json)
    check_outputs(json_file, options.plot)
    measurements = _measure(specs, options)
    title = f"{machine(options.device)}, {options.dtype}"
    results = list(map(dataclasses.asdict, measurements))
    report = json.dumps({"machine": title, "results": results}, indent=2)
    print(report if options.json == "-" else f"{title}\n{table(measurements)}")
    if json_file:
        write_whole(json_file, f"{report}\n".encode())
    if options.plot:
        picture = io.BytesIO()
        plot(measurements, picture, title, options.plot.suffix[1:])
        write_whole(options.plot, picture.getvalue())
    return 0
