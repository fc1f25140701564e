"""Step time on a GPU against torch's foreach and fused, and bandwidth against a copy's."""

import argparse
import inspect
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import optgen.optim
from benchmarks.gpu_report import heading
from optgen.measuring.contest import ready
from optgen.measuring.memory import peak_bytes
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters, seconds

OURS = ("foreach", "fused", "native")
HYPERPARAMETERS: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}}
SETTINGS: dict[str, tuple[torch.dtype | None, dict[str, Any]]] = {
    "plain": (None, {}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "kahan": (torch.bfloat16, {"rounding": "kahan"}),
    "master": (torch.bfloat16, {"rounding": "master"}),
    "int8-states": (None, {"state_dtype": torch.int8}),
    "bfloat16-states": (None, {"state_dtype": torch.bfloat16}),
    "bfloat16": (torch.bfloat16, {}),
    "capturable": (None, {"capturable": True}),
}
"""Our parameters' dtype, where it is not that of torch's, and our keywords."""
REHEARSED_SHAPES = [(64, 64), (64,)]
COLUMNS = (
    "optimizer | setting | model | ours | ms | / foreach | / fused | of a copy's rate "
    "| peak MiB | first step, s"
)


class Case(NamedTuple):
    name: str
    setting: str
    model: str


_ELEMENTWISE = ("SGD", "RMSprop", "Adagrad", "NAdam", "Adadelta", "Lion")
_REDUCING = ("Lamb", "Muon", "Adafactor", "Prodigy")
CASES = [
    *(Case("AdamW", setting, "gpt2") for setting in SETTINGS),
    *(Case(name, "plain", "gpt2") for name in (*_REDUCING, *_ELEMENTWISE)),
    *(Case(name, "plain", "lora") for name in _REDUCING),
    *(
        Case(name, "plain", model)
        for name in ("AdamW", *_ELEMENTWISE)
        for model in ("lora", "resnet50", "mlp")
    ),
]
"""The most telling first."""
FUSED_BY_DEFAULT = ("AdamW", "Lamb", "Muon")
"""Inductor takes seconds for each stage."""


def moved_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The least a step can move: it reads gradients, and reads and writes the rest."""
    return sum(
        p.grad.nbytes
        + 2 * p.nbytes
        + 2 * sum(x.nbytes for x in entry.values() if torch.is_tensor(x) and x.ndim)
        for p in optimizer.param_groups[0]["params"]
        for entry in [optimizer.state[p]]
    )


def rivals(case: Case, params: list[Tensor]) -> dict[str, Callable[[], object]]:
    """The steps of torch's class, in each form that it has for this device."""
    peer = getattr(torch.optim, case.name, None)
    if peer is None:
        return {}
    takes = inspect.signature(peer).parameters
    keywords = dict(HYPERPARAMETERS.get(case.name, {}))
    if case.setting == "capturable" and "capturable" in takes and params[0].is_cuda:
        keywords["capturable"] = True
    forms = {"torch foreach": {"foreach": True} if "foreach" in takes else {}}
    if "fused" in takes and case.name != "Adagrad":  # That one is for the CPU.
        forms["torch fused"] = {"fused": True}
    return {key: peer(params, **keywords, **form).step for key, form in forms.items()}


def measure(case: Case, options: argparse.Namespace) -> list[str]:
    """A row of the table for each of our implementations."""
    shapes = REHEARSED_SHAPES if options.rehearse else MODELS[case.model]
    if case.name == "Muon":  # It is for hidden matrices, and gpt2's embedding is none.
        shapes = [shape for shape in shapes if len(shape) == 2 and max(shape) < 10_000]
    dtype, keywords = SETTINGS[case.setting]
    theirs = parameters(shapes, getattr(torch, options.dtype), options.device)
    params = parameters(shapes, dtype, options.device) if dtype else theirs
    keywords = keywords | HYPERPARAMETERS.get(case.name, {})
    usual = [x for x in OURS if x != "fused" or case.name in FUSED_BY_DEFAULT]
    cls = getattr(optgen.optim, case.name)
    optimizers = {
        ours: ready(cls(params, **keywords, implementation=ours))
        for ours in options.implementations or usual
    }
    steps = {ours: optimizer.step for ours, optimizer in optimizers.items()}
    firsts = {ours: seconds(step) for ours, step in steps.items()}
    source = torch.cat([p.detach().view(-1) for p in theirs])
    target = torch.empty_like(source)
    steps |= rivals(case, theirs) | {"copy": lambda: target.copy_(source)}
    times = alternate(steps, options.rounds)
    copy_rate = 2 * source.nbytes / times["copy"]
    rows = []
    for ours, optimizer in optimizers.items():
        ratios = (
            f"{times[ours] / times[rival]:.2f}" if rival in times else "-"
            for rival in ("torch foreach", "torch fused")
        )
        share = moved_bytes(optimizer) / times[ours] / copy_rate
        peak = peak_bytes(optimizer.step, options.device) / 2**20
        cells = [*case, ours, f"{1e3 * times[ours]:.3f}", *ratios, f"{share:.0%}"]
        rows.append(f"| {' | '.join(cells)} | {peak:.0f} | {firsts[ours]:.1f} |")
    return rows


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    """Those of `CASES`; or every combination, once the options name a part of one."""
    if not (options.optimizers or options.settings or options.models):
        return CASES
    return [
        Case(name, setting, model)
        for name in options.optimizers or ("AdamW", *_ELEMENTWISE)
        for setting in options.settings or ["plain"]
        for model in options.models or MODELS
    ]


def read_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--optimizers", nargs="+")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--implementations", nargs="+", choices=OURS)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="no case starts later"
    )
    parser.add_argument("--report", type=Path, default=Path("build/bench-gpu.md"))
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny tensors, in Triton's interpreter"
    )
    options = parser.parse_args(arguments)
    if options.rehearse:
        options.device, options.rounds = "cpu", 1
        os.environ["OPTGEN_CPU_KERNELS"] = "triton"
    if unknown := [n for n in options.optimizers or () if not hasattr(optgen.optim, n)]:
        parser.error(f"the catalogue has no {', '.join(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and there is none")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options, start = read_options(arguments), time.monotonic()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("")

    def write(*lines: str) -> None:
        """At once, so that a run that is cut short leaves its report."""
        with options.report.open("a", encoding="utf-8") as report:
            for stream in (sys.stdout, report):
                print(*lines, sep="\n", file=stream, flush=True)

    cases, failures, done = chosen_cases(options), [], 0
    write(heading("bench-gpu", options.device))
    write(f"{len(cases)} cases. torch's optimizers step {options.dtype} in each.\n")
    write(f"| {COLUMNS} |", "| --- " * len(COLUMNS.split("|")) + "|")
    for case in cases:
        if time.monotonic() - start >= 60 * options.minutes:
            break
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "a fused kernel runs uncompiled")
                write(*measure(case, options))
            done += 1
        except Exception as error:
            write(f"| {' | '.join(case)} | **failed**: {type(error).__name__} |")
            failures.append(
                f"\n## {', '.join(case)}\n\n```\n{traceback.format_exc()}```"
            )
    taken = time.monotonic() - start
    write(f"\n{done} of {len(cases)} cases measured, in {taken:.0f} s.", *failures)
    return int(done < len(cases))


if __name__ == "__main__":
    sys.exit(main())
