"""Disturbs the reference interpreter as rounding would, to learn how far that moves a step."""

import math
from typing import Any

import torch
from torch import Tensor

from optgen.checking.reference import Probe
from optgen.checking.reference_terms import Site

_EXACT = (
    "neg", "Abs", "Max", "Min", "sign", "floor", "ceiling", "floor_divide", "amax", "amin",
    "transpose", "reshape", "leading", "argsort", "take", "eye", "tuple", "item", "put",
    "split", "concat", "permute", "blocks", "unblocks", "unfold", "fold", "triu", "diag", "rand",
    "bands", "unbands", "nesting",
)  # fmt: skip
_SUMS = ("sum", "mean", "matmul", "trace")
_SOLVERS = ("eigh", "qr", "svd")
_BACKWARD_STABLE = ("cholesky", "solve", *_SOLVERS)
_NOT_CORRECTLY_ROUNDED = (
    "pow",
    "exp",
    "log",
    "tanh",
    "sin",
    "cos",
    "atan",
    "atan2",
    "erf",
)
_ULPS = 2
"""The largest disturbance, in units of eps. One rounding makes at most half a unit."""
_RADIUS = 4
_SOLVER_ULPS = 4
"""Times that, for LAPACK, which takes eigenvalues for equal where they are 8 eps apart."""


class Rounding(Probe):
    """Arithmetic in `dtype`. Draws 2n and 2n + 1 are each other's opposites, so that one
    of them crosses any threshold that a value lies on."""

    def __init__(self, dtype: torch.dtype, draw: int) -> None:
        self.dtype = dtype
        self.random = torch.Generator().manual_seed(draw // 2)
        self.is_opposite = draw % 2 == 1

    def _noise(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        eps = torch.finfo(dtype).eps * (_ULPS if dtype.itemsize > 2 else 1)
        noise = torch.empty(shape, dtype=torch.float64).uniform_(
            -eps, eps, generator=self.random
        )
        return noise.neg_() if self.is_opposite else noise

    def _precision(self, x: Tensor) -> torch.dtype:
        return min(x.dtype, self.dtype, key=lambda dtype: dtype.itemsize)

    def _each_element(self, x: Tensor) -> Tensor:
        dtype = self._precision(x)
        moved = torch.addcmul(x, x, self._noise(x.shape, dtype))
        # Rounded too, for underflow and overflow. One number for a parameter is float64.
        return moved.to(dtype).to(x.dtype) if x.ndim else moved

    def _whole_matrix(self, x: Tensor) -> Tensor:
        """A solver's error is relative to the whole matrix, not to each element."""
        largest = _SOLVER_ULPS * torch.atleast_2d(x).abs().amax((-2, -1), keepdim=True)
        return (x + largest * self._noise(x.shape, self._precision(x))).to(x.dtype)

    def operands(self, p: Tensor, site: Site, op: str, values: list[Any]) -> list[Any]:
        if op in _BACKWARD_STABLE and _is_float(values[0]):
            return [self._whole_matrix(values[0]), *values[1:]]
        if op in _SUMS:  # Where terms cancel, their rounding is what is left.
            return [
                self._each_element(x) if _is_float(x) and x.dtype.itemsize > 2 else x
                for x in values
            ]
        return values

    def result(self, op: str, value: Any) -> Any:
        if op in _SOLVERS:
            return tuple(map(self._whole_matrix, value))
        if op == "randn":  # Near a root of its cosine, the error is that of the angle.
            return value + _RADIUS * self._noise(value.shape, self.dtype)
        if _is_float(value) and op not in _EXACT:
            return self._each_element(value)
        if op in _NOT_CORRECTLY_ROUNDED and math.isfinite(value) and value % 1:
            return value * (1 + float(self._noise(torch.Size(), torch.float64)))
        return value


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
