"""Steps implementations beside the reference interpreter, and measures how they differ.

Before each step they all get the reference's values, rounded as they store them, so an
error is that of one step. What a spec itself leaves to rounding, such as the sign of
an eigenvector, is found by running the reference again with noise of that size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optgen.checking.configurations import SHAPES, Settings, accepted_shapes
from optgen.checking.reference import Reference
from optgen.language.declarations import Definition

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
STEPS = 7
_NOISE_MARGIN = 8

Snapshot = dict[tuple[int, str], Tensor]


def tolerance(dtype: torch.dtype) -> float:
    """Relative to a tensor's largest value. 16-bit ones may round the other way too."""
    return 1e-11 if dtype is torch.float64 else 1e-5


@dataclass(frozen=True, order=True)
class Finding:
    """The worst difference. `excess` is above 1 where it is more than rounding explains."""

    excess: float = 0.0
    error: float = 0.0
    place: str = ""

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if dtype is torch.float64 else torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _params(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _tensors(optimizer: torch.optim.Optimizer) -> Snapshot:
    found = {}
    for index, p in enumerate(_params(optimizer)):
        found[index, "the parameter"] = p
        entry = optimizer.state.get(p, {})
        found |= {
            (index, f"state {key!r}"): x for key, x in entry.items() if key != "step"
        }
    shared = (
        optimizer.shared
        if isinstance(optimizer, Reference)
        else optimizer.param_groups[-1]
    )
    for key, value in shared.items():
        if isinstance(value, float | int | Tensor):
            found[0, f"the shared {key!r}"] = torch.as_tensor(
                value, dtype=torch.float64
            ).clone()
    return found


def _outcome(reference: Reference, jitter: float) -> Snapshot:
    """The reference's tensors after a step. With `jitter`, the step is taken back."""
    params = _params(reference)
    before = [
        (
            p.clone(),
            {k: x.clone() if k != "step" else x for k, x in reference.state[p].items()},
        )
        for p in params
    ]
    shared, reference.jitter = dict(reference.shared), jitter
    reference.step()
    after = {key: x.clone() for key, x in _tensors(reference).items()}
    if jitter:
        reference.shared = shared
        for p, (values, entry) in zip(params, before, strict=True):
            p.copy_(values)
            reference.state[p] = entry
    return after


def _compare(
    actual: Tensor,
    expected: Tensor,
    noisy: list[Tensor],
    scale: float,
    dtype: torch.dtype,
) -> tuple[float, float]:
    stored = actual.dtype
    if actual.numel() != expected.numel():
        return math.inf, math.inf
    got, rounded = (
        actual.detach().cpu().double().reshape(expected.shape),
        expected.to(stored).double(),
    )
    steady = torch.stack(
        [x.to(stored).isfinite() == rounded.isfinite() for x in [expected, *noisy]]
    ).all(0)
    same = (got == rounded) | got.isnan() & rounded.isnan()
    difference = torch.where(
        same | ~steady, 0.0, (got - expected).abs().nan_to_num(math.inf)
    )
    spread = max(
        (float((x - expected).nan_to_num(0, 0, 0).abs().max()) for x in noisy),
        default=0.0,
    )
    precision = torch.finfo(stored)
    last_place = (
        precision.eps * expected.nan_to_num(0, 0, 0).abs()
        + precision.smallest_normal * precision.eps
    )
    allowed = tolerance(dtype) * scale + _NOISE_MARGIN * spread + last_place
    return float((difference / allowed).max()), float(difference.max()) / (scale or 1.0)


def disagreement(
    spec: Definition,
    cls: type,
    settings: Settings,
    variants: Mapping[str, Settings],
    dtype: torch.dtype = torch.float64,
    device: str = "cpu",
    shapes: Sequence[tuple[int, ...]] = SHAPES,
    steps: int = STEPS,
) -> dict[str, Finding]:
    """For each variant, which adds constructor keywords to `settings`, its worst finding.

    There are two groups, a learning-rate schedule, and a gradient that goes missing.
    """
    random = torch.Generator().manual_seed(0)
    shapes = accepted_shapes(cls, settings, shapes)

    def draw() -> list[Tensor]:
        return [
            torch.randn(shape, generator=random, dtype=torch.float64).to(dtype)
            for shape in shapes
        ]

    def grouped(tensors: list[Tensor]) -> list[dict[str, Any]]:
        return [{"params": part} for part in (tensors[:-2], tensors[-2:]) if part]

    with _default_dtype(dtype):
        start = draw()
        reference = Reference(
            spec, grouped([x.to(torch.float64, copy=True) for x in start]), **settings
        )
        reference.nominal_dtype = dtype
        ours = {
            name: cls(
                grouped([x.to(device, copy=True) for x in start]), **settings, **more
            )
            for name, more in variants.items()
        }
        findings = dict.fromkeys(variants, Finding())
        if any(method.name == "train" for method in reference.program.methods):
            reference.call("train")
            for optimizer in ours.values():
                optimizer.train()
        for step in range(1, steps + 1):
            _give_gradients(draw(), step, reference, list(ours.values()))
            for name, finding in _step(reference, ours, dtype, step).items():
                findings[name] = max(findings[name], finding)
    return findings


def _give_gradients(
    grads: list[Tensor], step: int, reference: Reference, ours: list[Any]
) -> None:
    sparse = reference.program.conventions.sparse == "only"
    for optimizer in (reference, *ours):
        for index, (p, grad) in enumerate(zip(_params(optimizer), grads, strict=True)):
            missing = (step, index) == (2, 1) or sparse and not p.ndim
            dense = grad.to(p, copy=True)
            p.grad = (
                None
                if missing
                else (
                    dense.to_sparse()
                    if sparse and optimizer is not reference
                    else dense
                )
            )
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float):
                group["lr"] *= 0.9


def _step(
    reference: Reference, ours: dict[str, Any], dtype: torch.dtype, step: int
) -> dict[str, Finding]:
    eps = torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32).eps
    before = {key: x.clone() for key, x in _tensors(reference).items()}
    noisy = []
    # One draw comes with both signs, as a `Max` may hide noise in one direction.
    for draw, sign in ((0, 1), (0, -1), (1, 1)):
        reference.noise.manual_seed(2 * step + draw)
        noisy.append(_outcome(reference, sign * 2 * eps))
    expected = _outcome(reference, 0.0)
    findings, kept = dict.fromkeys(ours, Finding()), _tensors(reference)
    for name, optimizer in ours.items():
        optimizer.step()
        actual = _tensors(optimizer)
        for key, value in expected.items():
            place = f"{key[1]} of shape {tuple(expected[key[0], 'the parameter'].shape)} at step {step}"
            if key not in actual:
                findings[name] = Finding(math.inf, math.inf, f"{place} is missing")
                continue
            scale = max(
                float(x.nan_to_num(0, 0, 0).abs().max())
                for x in (value, before.get(key, value))
            )
            errors = _compare(
                actual[key], value, [run[key] for run in noisy], scale, dtype
            )
            findings[name] = max(findings[name], Finding(*errors, place))
            rounded = value.to(actual[key].dtype)
            kept[key].copy_(rounded)
            if rounded.numel() == actual[key].numel():
                actual[key].copy_(rounded.reshape(actual[key].shape))
        for group in optimizer.param_groups:
            group.update(
                {
                    key: x if isinstance(x, bool) else float(x)
                    for key, x in reference.shared.items()
                }
            )
    return findings
