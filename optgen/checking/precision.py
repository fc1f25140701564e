"""Holds runs in narrow formats to float32's, on the gradients of a small network."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from optgen.checking.cases import Settings
from optgen.checking.feeding import made_up_inputs
from optgen.checking.report import dtype_name
from optgen.errors import described
from optgen.optim._runtime.core.options import with_numbers
from optgen.optim._runtime.core.states import ParamStates
from optgen.optim._runtime.core.storage import Storage

WIDTH = 64
"""A square of this side is the smallest tensor that int8 applies to."""
KINDS = (
    "gradients with rare rows",
    "tiny gradients",
    "large gradients of low rank",
    "gradients with a steady mean",
)
STEPS = 40
LARGEST_STEP = 2.0
"""The most that a step may be, over float32's largest."""
DISPLACEMENT = 0.1
"""How far compensated weights may end from float32's, over the way that those went."""


class Format(NamedTuple):
    weights: torch.dtype
    rounding: str = "nearest"
    state_dtype: Any = None


_SAMPLE = (
    Format(torch.bfloat16, "kahan"),
    Format(torch.bfloat16, "kahan", torch.float16),
    Format(torch.bfloat16, "kahan", torch.int8),
    Format(torch.bfloat16),
)
_MOST_SETTINGS = 3


class Gradients(NamedTuple):
    """For each kind, a matrix of first weights, and its gradient at each step."""

    kinds: Sequence[str]
    start: Tensor
    steps: Tensor


class Run(NamedTuple):
    """Each has a matrix for each kind of gradient."""

    start: Tensor
    end: Tensor
    steps: Tensor
    """Each element's largest step."""
    reach: Tensor
    """Each element's largest magnitude."""
    compensated: bool


@functools.cache
def recorded() -> Gradients:
    """A language model's first weights, and its gradients at each step of training."""
    random = torch.Generator().manual_seed(0)
    start = torch.randn(4, WIDTH, WIDTH, generator=random, dtype=torch.float32) / 8
    weights, grads = start.clone().requires_grad_(), []
    odds = 1 / torch.arange(1.0, WIDTH + 1)
    for _ in range(STEPS):
        tokens = torch.multinomial(odds, 16, replacement=True, generator=random)
        with torch.enable_grad():
            table, branch, pooled, head = weights
            x = table[tokens] * 8
            # A branch that is nearly shut, and a layer that sees one row for the batch.
            x = x + 3e-5 * torch.tanh(x @ branch) + torch.tanh(x.mean(0) @ pooled)
            loss = functional.cross_entropy(x @ head, (7 * tokens + 1) % WIDTH)
            # A penalty that the short run does not work off gives a steady mean.
            penalty = (head * torch.sigmoid(x.detach()).mean(0)[:, None]).sum()
            (grad,) = torch.autograd.grad(loss + 2 * penalty, weights)
        weights.data -= 1e-3 * grad
        # A loss that is summed over many tokens has gradients of such a norm.
        grad[2] *= 600 / grad[2].norm()
        grads.append(grad)
    return Gradients(KINDS, start, torch.stack(grads))


class Trial:
    """One class with one set of hyperparameters, in any number of formats."""

    def __init__(
        self,
        cls: Any,
        settings: Settings,
        opening: Sequence[str] = ("train",),
        steps: int = STEPS,
        gradients: Gradients | None = None,
    ) -> None:
        self.cls, self.settings, self.opening = cls, settings, opening
        self.steps, self.gradients = steps, gradients or recorded()
        self._runs: dict[object, Run] = {}

    def _optimizer(self, form: Format, params: list[Tensor]) -> Any:
        chosen = {"rounding": form.rounding, "state_dtype": form.state_dtype}
        chosen |= {"rounding_seed": 0, "implementation": "foreach"}
        with warnings.catch_warnings():  # Formats that reach no tensor are tried too.
            warnings.filterwarnings("ignore", ".* has no effect, as ")
            return self.cls(params, **self.settings | chosen)

    def storages(self, form: Format) -> dict[str, Storage]:
        """Those of the states that a step keeps, and under "" the weights'."""
        p = torch.zeros(WIDTH, WIDTH, dtype=form.weights)
        rule, group = self.cls.rule, self._optimizer(form, [p]).param_groups[0]
        states = ParamStates(rule, p, with_numbers(rule, group))
        found = {"": states.storage}
        for info in states.existing:
            dtype = rule.formats.for_state(info, p, group).dtype
            found[info.key] = rule.formats.of_tensor(info, p.to(dtype), group)
        return found

    def run(self, form: Format, seen: torch.dtype) -> Run:
        """A run on weights and gradients that were rounded to `seen`."""
        storages = self.storages(form)
        # Many formats come to the same storages, and so to the same bits.
        if (key := (seen, *storages.values())) not in self._runs:
            self._runs[key] = self._run(form, seen, storages[""])
        return self._runs[key]

    def _run(self, form: Format, seen: torch.dtype, storage: Storage) -> Run:
        start, grads = (x.to(seen).to(form.weights) for x in self.gradients[1:])
        params = [x.clone() for x in start]
        optimizer, key = self._optimizer(form, params), storage.extra_key("")
        for name in self.opening:
            getattr(optimizer, name, bool)()
        now = start = start.float()
        steps, reach = torch.zeros_like(start), start.abs()
        for step in grads[: self.steps]:
            for p, grad in zip(params, step, strict=True):
                p.grad = grad.to_sparse(1) if self.cls.rule.sparse == "only" else grad
            optimizer.step(**made_up_inputs(optimizer))
            extras = [optimizer.state[p][key].flatten() for p in params if key]
            flat = torch.cat(extras) if extras else None
            values = storage.decode(torch.stack(params).flatten(), flat, start.dtype)
            before, now = now, values.view_as(start)
            steps, reach = steps.maximum((now - before).abs()), reach.maximum(now.abs())
        return Run(start, now, steps, reach, key is not None)

    def faults(self, form: Format) -> Iterator[str]:
        """How `form` falls short of float32, for each kind of gradient."""
        wide = self.run(Format(torch.float32), form.weights)
        run, limits = self.run(form, form.weights), torch.finfo(form.weights)
        # The spacing of the weights themselves is no fault of a state's.
        spacing = limits.eps * (run.reach + limits.smallest_normal)
        if run.compensated:
            spacing = limits.eps * (spacing / 2 + limits.smallest_normal)
        for index, kind in enumerate(self.gradients.kinds):
            if not wide.reach[index].max() < limits.max:
                continue
            step = (run.steps - spacing)[index].max() / wide.steps[index].max()
            noise = self.steps**0.5 * spacing[index].norm() / 2
            way = (wide.end - wide.start)[index].norm()
            miss = ((run.end - wide.end)[index].norm() - noise) / way
            if not run.steps[index].isfinite().all():
                yield f"{kind} give NaN or infinity"
            elif step > LARGEST_STEP:
                yield f"{kind} give a step {step:.3g} times float32's largest"
            elif run.compensated and miss > DISPLACEMENT:
                yield f"{kind} leave the weights {miss:.0%} off float32's way"


def shortfalls(
    cls: type, configurations: list[Settings], opening: Sequence[str] = ("train",)
) -> Iterator[str]:
    """A line for each format that the states cannot bear. To be quick, it tries only
    the first few settings that bring a new state."""
    tried: list[set[str]] = []
    failed = set()
    for settings in configurations:
        trial = Trial(cls, settings, opening, STEPS // 2)
        try:
            keys = set(trial.storages(_SAMPLE[0]))
            if keys <= set().union(*tried) or len(tried) == _MOST_SETTINGS:
                continue
            tried.append(keys)
            for form in _SAMPLE:
                _, *states = trial.storages(form).items()
                narrow = {k: s.dtype for k, s in states if s.dtype.itemsize < 4}
                dtype = next(iter(narrow.values()), None)
                fault = dtype and dtype not in failed and next(trial.faults(form), None)
                if dtype and fault:
                    failed.add(dtype)
                    changed = f" (with {described(settings)})" if settings else ""
                    yield (
                        f"with {', '.join(map(repr, narrow))} in {dtype_name(dtype)}, "
                        f"{fault}{changed}; declare the state at fault with "
                        '`dtype="float32", exact=True`'
                    )
        except ValueError:  # These settings do not go with such matrices.
            continue
