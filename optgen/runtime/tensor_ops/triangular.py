"""Triangles, diagonals and linear systems, for one matrix or a stack of them.

A matrix that has no factor or no inverse gives NaN: to raise would leave half a step.
"""

from typing import Any

import torch
from torch import Tensor


def triu(x: Tensor, diagonal: float) -> Tensor:
    return torch.atleast_2d(x).triu(int(diagonal))


def diag(x: Tensor) -> Tensor:
    x = torch.atleast_2d(x)
    if 1 in x.shape[-2:]:
        return torch.diag_embed(x.flatten(-2))
    return x.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)


def trace(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


def _for_lapack(*tensors: Tensor) -> list[Tensor]:
    wide = any(x.dtype is torch.float64 for x in tensors)
    dtype = torch.float64 if wide else torch.float32
    return [torch.atleast_2d(x).to(dtype) for x in tensors]


def _unless_failed(result: Tensor, failed: Tensor) -> Tensor:
    return torch.where(failed[..., None, None], torch.nan, result)


def cholesky(x: Tensor) -> Tensor:
    factor, info = torch.linalg.cholesky_ex(*_for_lapack(x))
    return _unless_failed(factor, info != 0).to(x.dtype)


def solve(a: Tensor, b: Tensor, triangular: Any) -> Tensor:
    """`triangular=True` does not say which triangle, and so saves no work."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = _for_lapack(a, b)
    if b.shape[-2] == 1 != a.shape[-1]:  # A vector, which counts as a row.
        return solve(a, b.mT, triangular).mT.to(dtype)
    if not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise ValueError("it needs a square matrix, and as many rows on the right")
    if triangular in ("upper", "lower"):
        result = torch.linalg.solve_triangular(a, b, upper=triangular == "upper")
        failed = (a.diagonal(dim1=-2, dim2=-1) == 0).any(-1)
    else:
        # With equal ranks, torch cannot take `b` for a stack of vectors.
        b = b[(None,) * (a.ndim - b.ndim)]
        result, info = torch.linalg.solve_ex(a, b)
        failed = info != 0
    return _unless_failed(result, failed).to(dtype)
