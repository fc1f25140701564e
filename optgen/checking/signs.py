"""A singular pair (u, v) is as right as (-u, -v), so the reference takes the solver's signs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from optgen.checking.reference import Probe
from optgen.checking.reference_terms import Site

Factors = tuple[Tensor, Tensor, Tensor]
"""U, S and V of one matrix."""


@contextmanager
def singular_vectors() -> Iterator[list[Factors]]:
    """Collects what torch's `svd` returns meanwhile."""
    seen: list[Factors] = []

    def watched(svd: Callable[..., Any], gives_transpose: bool) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            u, s, v = result = svd(*args, **kwargs)
            u, s, v = (x.detach().cpu().double() for x in (u, s, v))
            rank, v = s.shape[-1], v.mT if gives_transpose else v
            seen.extend(_matrices(u[..., :rank], s, v[..., :rank]))
            return result

        return call

    with (
        mock.patch.object(torch.linalg, "svd", watched(torch.linalg.svd, True)),
        mock.patch.object(torch, "svd", watched(torch.svd, False)),
    ):
        yield seen


def _matrices(u: Tensor, s: Tensor, v: Tensor) -> Iterator[Factors]:
    return zip(
        u.reshape(-1, *u.shape[-2:]),
        s.reshape(-1, s.shape[-1]),
        v.reshape(-1, *v.shape[-2:]),
        strict=True,
    )


class WithSigns(Probe):
    """`probe`, with singular vectors that point as those in `seen` do."""

    def __init__(self, probe: Probe, seen: list[Factors]) -> None:
        self.probe = probe
        self.seen = seen + [(v, s, u) for u, s, v in seen]

    def operands(self, p: Tensor, site: Site, op: str, values: list[Any]) -> list[Any]:
        return self.probe.operands(p, site, op, values)

    def result(self, op: str, value: Any) -> Any:
        if op == "svd":
            u, s, v = value
            signs = torch.stack([self._signs(*each) for each in _matrices(u, s, v)])
            signs = signs.view(s.shape).to(s.dtype)
            value = u * signs, s, v * signs
        return self.probe.result(op, value)

    def _signs(self, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
        alike = [x for x in self.seen if (x[0].shape, x[2].shape) == (u.shape, v.shape)]
        if not alike:
            return torch.ones_like(s)
        matrix = (u * s) @ v.mT
        nearest = min(
            alike, key=lambda x: float(((x[0] * x[1]) @ x[2].mT - matrix).norm())
        )
        agreement = (nearest[0] * u).sum(0) + (nearest[2] * v).sum(0)
        return torch.where(agreement < 0, -1.0, 1.0)
