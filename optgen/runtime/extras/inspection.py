"""`inspect`: a dry run of the next step, for one parameter or for all."""

from collections.abc import Iterator, Mapping
from typing import Any, overload

import torch
from torch import Tensor

from ..core.modes import StepModes
from ..core.optimizer import CoreOptimizer
from .dry_run import DryRun, DryStep, Totals
from .model_rows import named_table, rows_of
from .model_table import ModelTable
from .watching import NonFinite, NonFiniteWatcher


class Inspection(Mapping[str, Any]):
    """The last value of each name in the equations; hoisted ones are Python numbers.

    Attributes:
        equations: Each equation that ran, with its value, in order; in a loop, once for
            each round.
        first_nonfinite: The first that gave a NaN or an infinity, or else what would
            overflow when it is stored, or None. A hoisted value that this step does not
            use is passed over.
        nonfinite: The same in parts, with the loops' rounds. It also looks at the values
            that the step starts from.
        skipped: Whether the equations ended at a `skip()`.
    """

    def __init__(self, run: DryRun, totals: Totals) -> None:
        watcher = NonFiniteWatcher(keep=True)
        overflows = [x.overflow for x in run.changes(watcher, totals, whole=True)]
        found = watcher.found or next(filter(None, overflows), None)
        self._values = {name: value for name, _, value in watcher.kept}
        self.equations = [(equation, value) for _, equation, value in watcher.kept]
        self.first_nonfinite: str | None = None
        if found:
            self.first_nonfinite = found.name if watcher.found else str(found)
        self.nonfinite: NonFinite | None = run.found_nonfinite() or found
        self.skipped = run.skipped

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return (
            f"Inspection(names={list(self)}, first_nonfinite={self.first_nonfinite!r})"
        )


def model_or_none(asked: object) -> torch.nn.Module | None:
    if asked is None or isinstance(asked, torch.nn.Module):
        return asked
    raise TypeError(
        f"inspect takes one parameter, the model or nothing, not a {type(asked).__name__}"
    )


class InspectedOptimizer(CoreOptimizer):
    @overload
    def inspect(self, p: Tensor, **inputs: Any) -> Inspection: ...

    @overload
    def inspect(
        self, p: torch.nn.Module | None = None, **inputs: Any
    ) -> ModelTable: ...

    def inspect(self, p: Any = None, **inputs: Any) -> Inspection | ModelTable:
        """What the next step would do, given the `inputs` of `step`. It changes nothing.

        With no argument, or with the model for its names, a table of all parameters:
        their sizes, and where a NaN or an infinity first arises. With one parameter,
        each value of its equations, by name.
        """
        with StepModes(differentiable=False):
            if not isinstance(p, Tensor):
                model = model_or_none(p)
                return named_table(rows_of(self, inputs), self.param_groups, model)
            if not any(p is q for group in self.param_groups for q in group["params"]):
                raise ValueError("this tensor is not one of the optimizer's parameters")
            if p.grad is None:
                raise ValueError(
                    "this parameter has no gradient; call `backward()` first"
                )
            step = DryStep(self, inputs, strict=False)
            run = step.run_of(p)
            assert run is not None
            return Inspection(run, step.totals[p])
