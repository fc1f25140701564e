"""What docs/language.md says that SymPy's and optgen's names mean, in plain torch.

It is for the Python oracle, and takes nothing from optgen. Numbers stay Python's own
until they meet a tensor or a function.
"""

import functools
import math
import operator

import sympy
import torch
from torch import Tensor


def tensor(x):
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64)


def is_elementwise(x):
    return isinstance(x, Tensor) and x.ndim > 0


def counted(truth):
    """True and false count as 1 and 0, which torch's bool tensors refuse to do."""
    return truth.double() if isinstance(truth, Tensor) else truth


def choose(test, then, otherwise):
    """The arms are functions, so that a test on a number runs one of them, as in Python."""
    if is_elementwise(test):
        return torch.where(test != 0, tensor(then()), tensor(otherwise()))
    return then() if test else otherwise()


def negation(x):
    return counted(x == 0) if is_elementwise(x) else not x


def truth(x):
    return negation(negation(x))


def both(a, b):
    return choose(a, lambda: truth(b()), lambda: False)


def either(a, b):
    return choose(a, lambda: True, lambda: truth(b()))


def _extreme(of_numbers, of_tensors):
    def extreme(*values):
        if any(isinstance(x, Tensor) for x in values):
            return functools.reduce(of_tensors, map(tensor, values))
        return of_numbers(values)

    return extreme


def _elementwise(function):
    return lambda *values: function(*map(tensor, values))


def _piecewise(piece, *others):
    value, test = piece
    return choose(
        test, lambda: value, lambda: _piecewise(*others) if others else math.nan
    )


SYMPY = {
    name: _elementwise(getattr(torch, name))
    for name in "sqrt sign exp log tanh sin cos atan atan2 erf floor".split()
} | {
    "cbrt": lambda x: tensor(x) ** (1 / 3),
    "Abs": abs,
    "Max": _extreme(max, torch.maximum),
    "Min": _extreme(min, torch.minimum),
    "ceiling": _elementwise(torch.ceil),
    "Mod": operator.mod,
    "Heaviside": lambda x, at_zero=0.5: torch.heaviside(tensor(x), tensor(at_zero)),
    "Piecewise": _piecewise,
    "Rational": operator.truediv,
    "pi": math.pi,
    "oo": math.inf,
}
BUILTINS = {
    "abs": abs,
    "pow": pow,
    "max": SYMPY["Max"],
    "min": SYMPY["Min"],
    "range": lambda *bounds: range(*map(int, bounds)),
}
_SYMPY_NODES = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "Pow": lambda base, exponent: tensor(base) ** exponent,
    "ExprCondPair": lambda *pair: pair,
    "BooleanTrue": lambda: True,
    "StrictLessThan": lambda a, b: counted(a < b),
    "LessThan": lambda a, b: counted(a <= b),
    "StrictGreaterThan": lambda a, b: counted(a > b),
    "GreaterThan": lambda a, b: counted(a >= b),
}


def evaluated(expression, symbols):
    """An expression that SymPy itself has made, as in a `Lambda`."""
    if isinstance(expression, sympy.Symbol):
        return symbols[expression]
    if isinstance(expression, sympy.Expr) and expression.is_number:
        return float(expression)
    function = (SYMPY | _SYMPY_NODES)[type(expression).__name__]
    return function(*(evaluated(arg, symbols) for arg in expression.args))


def reduced(name, x, dim=None):
    function = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    x = tensor(x)
    if dim is None:
        return function(x.double())
    if dim == "unit":
        dim = tuple(range(1, x.ndim)) or 0
    dims = dim if isinstance(dim, tuple) else (dim,)
    if present := [d for d in dims if -x.ndim <= d < x.ndim]:
        return function(x, dim=present, keepdim=True)
    return function(x.unsqueeze(0), dim=0)  # A lacking dimension has size 1.


def matrix(x):
    return torch.atleast_2d(tensor(x))


def matmul(a, b):
    dtype = torch.promote_types(a.dtype, b.dtype)
    return matrix(a).to(dtype) @ matrix(b).to(dtype)


def _eigh(x):
    values, vectors = torch.linalg.eigh(matrix(x))
    largest = vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True))
    return values.unsqueeze(-2), vectors * largest.sign()


def _svd(x):
    u, s, vh = torch.linalg.svd(matrix(x), full_matrices=False)
    return u, s.unsqueeze(-2), vh.mT


class _Sizes(tuple):
    def __getitem__(self, dim):
        return 1 if self and not -len(self) <= dim < len(self) else tuple(self)[dim]


def _unfold(x, dim):
    x = torch.atleast_1d(x).movedim(dim, 0)
    return x.reshape(len(x), -1)


def _fold(y, dim, sizes):
    others = [size for each, size in enumerate(sizes) if each != dim]
    return y.reshape(len(y), *others).movedim(0, dim).reshape(sizes)


def _bands(x, split):
    parts = x.split(split, -2) if isinstance(split, tuple) else x.chunk(split or 1, -2)
    tallest = max(part.shape[-2] for part in parts)
    stack = x.new_zeros(*x.shape[:-2], len(parts), tallest, x.shape[-1])
    for place, part in zip(stack.unbind(-3), parts, strict=True):
        place[..., : part.shape[-2], :] = part
    return stack


def _unbands(y, split):
    heights = split if isinstance(split, tuple) else [None] * y.shape[-3]
    return torch.cat([y[..., i, :height, :] for i, height in enumerate(heights)], -2)


def _nesting(x):
    return 1 + _nesting(x[0]) if isinstance(x, tuple) else 0


def _solve(a, b, triangular=None):
    read = {None: torch.clone, "upper": torch.triu, "lower": torch.tril}[triangular]
    return torch.linalg.solve(read(a), b)


OPTGEN = {
    "shape": lambda p: _Sizes(p.shape),
    "reduced_shape": lambda p, dim: [
        1 if d == dim else n for d, n in enumerate(p.shape)
    ],
    "dims": lambda p: range(max(p.ndim, 1)),
    "given": lambda x: x is not None,
    "unfold": _unfold,
    "fold": _fold,
    "bands": _bands,
    "unbands": _unbands,
    "nesting": _nesting,
    "solve": _solve,
    "triu": torch.triu,
    "ndim": lambda p: p.ndim,
    "numel": lambda p: p.numel(),
    "machine_eps": lambda p: torch.finfo(p.dtype).eps,
    "is_sparse": lambda g: g.is_sparse,
    "is_tensor": lambda x: isinstance(x, Tensor),
    "option": lambda name: False,
    "transpose": lambda x: matrix(x).mT,
    "eye": lambda n: torch.eye(int(n), dtype=torch.float64),
    "reshape": lambda x, sizes: x.reshape([int(size) for size in sizes]),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "eigh": _eigh,
    "qr": lambda x: tuple(torch.linalg.qr(matrix(x))),
    "svd": _svd,
    "leading": lambda x, count: x[..., : int(count)],
    "argsort": lambda row: row.argsort(dim=-1, stable=True),
    "take": lambda x, order: matrix(x).take_along_dim(matrix(order), dim=-1),
}
"""All but the reductions, the draws and `first`, which need to know of the step that is running."""
