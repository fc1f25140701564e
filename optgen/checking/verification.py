"""`optgen verify`: every implementation, dtype and device, over a list of settings."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optgen.checking.agreement import DTYPES, Finding, disagreement
from optgen.checking.configurations import Settings, accepted_shapes
from optgen.errors import SpecError
from optgen.ir.algorithm import Algorithm
from optgen.language.declarations import Definition


@dataclasses.dataclass
class Row:
    device: str
    implementation: str
    obstacle: str | None
    findings: dict[torch.dtype, Finding] = dataclasses.field(default_factory=dict)

    @property
    def agrees(self) -> bool:
        return all(finding.agrees for finding in self.findings.values())


def devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return ["cpu"] + ([accelerator.type] if accelerator else [])


@contextmanager
def runnable(algorithm: Algorithm) -> Iterator[None]:
    """Some mistakes, such as matrices that do not fit, show only when a spec runs."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        program = algorithm.program
        raise SpecError(
            f"{program.name} fails when it runs: {error}", program.position
        ) from error


def verify(
    spec: Definition,
    cls: Any,
    configurations: list[Settings],
    names: Collection[str],
    compile_all: bool = False,
) -> list[Row]:
    if not accepted_shapes(cls, configurations[0]):
        cls(
            [torch.zeros(6, 6)], **configurations[0]
        )  # Raises the assert's own message.
    rows: list[Row] = []
    for device in devices():
        here = [
            Row(device, each.name, each.obstacle(torch.device(device)))
            for each in cls.rule.implementations
            if each.name in names
        ]
        rows += here
        variants = {
            row.implementation: {"implementation": row.implementation}
            for row in here
            if not row.obstacle
        }
        for dtype in DTYPES[device == "mps" :]:
            for settings in configurations:
                compiled = (
                    compile_all
                    or dtype is torch.float32
                    and settings is configurations[0]
                )
                with torch.compiler.set_stance(
                    "default" if compiled else "force_eager"
                ):
                    found = disagreement(spec, cls, settings, variants, dtype, device)
                for row in here:
                    if finding := found.get(row.implementation):
                        finding = dataclasses.replace(
                            finding, place=f"{finding.place}, with {settings}"
                        )
                        row.findings[dtype] = max(
                            row.findings.get(dtype, finding), finding
                        )
    return rows
