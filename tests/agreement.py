"""Holds a class to the reference on one case."""

import functools
from collections.abc import Mapping, Sequence

import torch

from optgen.checking.admission import accepted_shapes
from optgen.checking.agreement import hold
from optgen.checking.cases import SHAPES, STEPS, Case, Data, Settings, Shape
from optgen.checking.judging import Finding, Judge
from optgen.checking.recording import Recording
from optgen.language.declarations import Definition
from optgen.language.program import Program
from optgen.language.reader import read_spec


def disagreement(
    spec: Definition | Program,
    cls: type,
    settings: Settings,
    variants: Mapping[str, Settings],
    dtype: torch.dtype = torch.float64,
    device: str = "cpu",
    shapes: Sequence[Shape] = SHAPES,
    steps: int = STEPS,
) -> dict[str, Finding]:
    """One case, for each variant, which adds constructor keywords to `settings`."""
    program = read_spec(spec)
    opening = [method.name for method in program.methods if method.name == "train"]
    case = Case(
        settings,
        accepted_shapes(cls, settings, shapes),
        [*opening, *range(1, steps + 1)],
        Data(sparse=program.conventions.sparse == "only"),
    )
    judge = Judge(Recording(program, case, dtype))
    findings = {name: Finding() for name in variants}
    for name, keywords in variants.items():
        hold(
            judge,
            functools.partial(cls, **settings, **keywords),
            findings[name],
            device,
        )
    return findings
