"""What each matrix operation means, for the reference interpreter."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(1, -1) if x.ndim < 2 else x


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    product = _matrix(a).double() @ _matrix(b).double()
    return product.to(torch.promote_types(a.dtype, b.dtype))


def _factors(name: str, x: Tensor) -> tuple[Tensor, ...]:
    """Each matrix that is not finite gives factors of NaN."""
    wide = _matrix(x).double()
    poison = (0 * wide).sum((-2, -1), keepdim=True)
    wide = wide.nan_to_num(0, 0, 0)
    if name == "svd":
        u, s, vh = torch.linalg.svd(wide, full_matrices=False)
        factors = [u, s.unsqueeze(-2), vh.mT]
    elif name == "eigh":
        values, vectors = torch.linalg.eigh(wide)
        flipped = vectors.amax(-2, keepdim=True) < -vectors.amin(-2, keepdim=True)
        factors = [values.unsqueeze(-2), torch.where(flipped, -vectors, vectors)]
    else:
        factors = list(torch.linalg.qr(wide))
    return tuple((factor + poison).to(x.dtype) for factor in factors)


def _take(x: Tensor, order: Tensor, dim: int = -1) -> Tensor:
    if dim == -2:
        return _take(_matrix(x).mT, order).mT
    return _matrix(x).take_along_dim(_matrix(order).long(), dim=-1)


def _put(x: Tensor, order: Tensor, values: Any, dim: int = -1) -> Tensor:
    values = _matrix(torch.as_tensor(values, dtype=getattr(values, "dtype", x.dtype)))
    if dim == -2:
        return _put(_matrix(x).mT, order, values.mT).mT
    result, order = _matrix(x), _matrix(order)
    values = values.expand(*values.shape[:-1], order.shape[-1])
    columns = torch.arange(result.shape[-1])
    for place, value in zip(order.unbind(-1), values.unbind(-1), strict=True):
        result = torch.where(columns == place[..., None], value[..., None], result)
    return result


def _with_dimension(x: Tensor, dim: float) -> Tensor:
    return _matrix(x) if dim == -2 else torch.atleast_1d(x)


def _whole(sizes: Any) -> Any:
    return list(map(int, sizes)) if isinstance(sizes, tuple | list) else int(sizes)


def _split(x: Tensor, sizes: Any, dim: float) -> tuple[Tensor, ...]:
    return tuple(_with_dimension(x, dim).split(_whole(sizes), int(dim)))


def _concat(parts: tuple[Tensor, ...], dim: float) -> Tensor:
    tensors = [_with_dimension(x, dim) for x in parts]
    rank = max(x.ndim for x in tensors)
    return torch.cat([x[(None,) * (rank - x.ndim)] for x in tensors], int(dim))


def _permute(x: Tensor, dims: tuple[float, ...]) -> Tensor:
    x = _matrix(x) if len(dims) == 2 else torch.atleast_1d(x)
    sources = [int(dim) - len(dims) for dim in dims]
    return x.movedim(sources, list(range(-len(dims), 0)))


def _blocks(x: Tensor, size: Any) -> Tensor:
    height, width = _whole(size if isinstance(size, tuple | list) else (size, size))
    pieces = [y for band in _matrix(x).split(height, -2) for y in band.split(width, -1)]
    lacking = [(0, width - y.shape[-1], 0, height - y.shape[-2]) for y in pieces]
    return torch.stack(list(map(torch.nn.functional.pad, pieces, lacking)), -3)


def _unblocks(y: Tensor, sizes: tuple[float, ...]) -> Tensor:
    rows, columns = [1, 1, *_whole(sizes)][-2:]
    across = math.ceil(columns / y.shape[-1])
    bands = [torch.cat(band.unbind(-3), -1) for band in y.split(across, -3)]
    if len(bands) != math.ceil(rows / y.shape[-2]):
        raise ValueError("another number of blocks")
    return torch.cat(bands, -2)[..., :rows, :columns].reshape(_whole(sizes))


def _bands(x: Tensor, split: Any) -> Tensor:
    rows, heights = _matrix(x).shape[-2], 1 if split is None else split
    if not isinstance(heights, tuple | list):
        heights = [rows // heights] * int(heights)
    parts = _matrix(x).split(_whole(heights), -2)
    padded = torch.nn.utils.rnn.pad_sequence([part.movedim(-2, 0) for part in parts])
    return padded.movedim((1, 0), (-3, -2))


def _unbands(y: Tensor, split: Any) -> Tensor:
    parts = y[(None,) * (3 - y.ndim)].unbind(-3)
    if isinstance(split, tuple | list):
        pairs = zip(parts, _whole(split), strict=True)
        parts = tuple(part[..., :height, :] for part, height in pairs)
    return torch.cat(parts, -2)


def _unfold(x: Tensor, dim: float) -> Tensor:
    return torch.stack(
        [part.flatten() for part in torch.atleast_1d(x).unbind(int(dim))]
    )


def _fold(y: Tensor, dim: float, sizes: tuple[float, ...]) -> Tensor:
    others = _whole(sizes) or [1]
    count = others.pop(int(dim))
    rows = y.expand(count, math.prod(others))
    return torch.stack([row.reshape(others) for row in rows], int(dim)).reshape(
        _whole(sizes)
    )


def _diagonal(x: Tensor) -> Tensor:
    return _matrix(x).diagonal(dim1=-2, dim2=-1).unsqueeze(-2)


def _diag(x: Tensor) -> Tensor:
    x = _matrix(x)
    return x.flatten(-2).diag_embed() if 1 in x.shape[-2:] else _diagonal(x)


def _cholesky(x: Tensor) -> Tensor:
    factor, info = torch.linalg.cholesky_ex(_matrix(x).double())
    return torch.where(info[..., None, None] == 0, factor, math.nan).to(x.dtype)


def _solve(a: Tensor, b: Tensor, triangular: Any) -> Tensor:
    a, b = _matrix(a), _matrix(b)
    if b.shape[-2] == 1 != a.shape[-1]:
        return _solve(a, b.mT, triangular).mT
    dtype = torch.promote_types(a.dtype, b.dtype)
    a = {"upper": a.triu(), "lower": a.tril()}.get(triangular, a)
    inverse, info = torch.linalg.inv_ex(a.double())
    solution = torch.where(info[..., None, None] == 0, inverse @ b.double(), math.nan)
    return solution.to(dtype)


MATRIX: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "transpose": lambda x: _matrix(x).mT,
    "reshape": lambda x, sizes: x.reshape([int(size) for size in sizes]),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "eye": lambda size: torch.eye(int(size), dtype=torch.float64),
    "leading": lambda x, count: torch.atleast_1d(x)[..., : int(count)],
    "argsort": lambda x: x.argsort(dim=-1, stable=True).double(),
    "take": _take,
    "put": _put,
    "split": _split,
    "concat": _concat,
    "permute": _permute,
    "blocks": _blocks,
    "unblocks": _unblocks,
    "bands": _bands,
    "unbands": _unbands,
    "unfold": _unfold,
    "fold": _fold,
    "triu": lambda x, diagonal: _matrix(x).triu(int(diagonal)),
    "diag": _diag,
    "trace": lambda x: _diagonal(x).sum(-1, keepdim=True),
    "cholesky": _cholesky,
    "solve": _solve,
    "eigh": lambda x: _factors("eigh", x),
    "qr": lambda x: _factors("qr", x),
    "svd": lambda x: _factors("svd", x),
}
