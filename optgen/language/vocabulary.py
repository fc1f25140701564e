"""The functions that a spec imports from optgen. Each returns a SymPy expression."""

from types import FunctionType
from typing import Any

from sympy import Expr

import optgen
from optgen.errors import SpecError
from optgen.language.expressions import call, literal, python_value
from optgen.runtime.core.keywords import TORCH_KEYWORDS

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")


def _choice(value: Any, what: str, allowed: tuple[Any, ...]) -> Expr:
    if python_value(literal(value)) not in allowed:
        raise SpecError(f"{what} must be one of {', '.join(map(repr, allowed))}")
    return literal(value)


def _reduction(name: str, x: Any, dim: Any, over: Any) -> Expr:
    dims = python_value(literal(dim))
    several = dims if isinstance(dims, tuple) and dims else (dims,)
    if dims not in (None, "unit") and not all(type(d) is int for d in several):
        raise SpecError('`dim` must be a whole number, a tuple of them, or "unit"')
    scope = _choice(over, "`over`", (None, "group", "optimizer"))
    if dims is not None and python_value(scope) is not None:
        raise SpecError("a reduction takes `dim` or `over`, not both")
    return call(name, literal(x), literal(dim), scope)


def sum(x: Any, dim: Any = None, *, over: Any = None) -> Expr:
    """The sum of a parameter's elements, along `dim`, or `over` many parameters."""
    return _reduction("sum", x, dim, over)


def mean(x: Any, dim: Any = None, *, over: Any = None) -> Expr:
    """The mean; see `sum`."""
    return _reduction("mean", x, dim, over)


def norm(x: Any, dim: Any = None, *, over: Any = None) -> Expr:
    """The Euclidean norm; see `sum`."""
    return _reduction("norm", x, dim, over)


def amax(x: Any, dim: Any = None, *, over: Any = None) -> Expr:
    """The largest element; see `sum`."""
    return _reduction("amax", x, dim, over)


def amin(x: Any, dim: Any = None, *, over: Any = None) -> Expr:
    """The smallest element; see `sum`."""
    return _reduction("amin", x, dim, over)


def first(state: Any) -> Expr:
    """Whether `state` was allocated for this step."""
    return call("first", state)


def shape(p: Any) -> Expr:
    """The parameter's sizes, to index or unpack."""
    return call("shape", p)


def ndim(p: Any) -> Expr:
    """The parameter's number of dimensions."""
    return call("ndim", p)


def numel(p: Any) -> Expr:
    """The parameter's number of elements."""
    return call("numel", p)


def machine_eps(p: Any) -> Expr:
    """`torch.finfo(p.dtype).eps`."""
    return call("machine_eps", p)


def is_sparse(g: Any) -> Expr:
    """Whether the gradient came as a sparse tensor."""
    return call("is_sparse", g)


def is_tensor(hyperparameter: Any) -> Expr:
    """Whether the user gave this hyperparameter as a tensor. For asserts."""
    return call("is_tensor", hyperparameter)


def option(name: Any) -> Expr:
    """Whether the user turned this common keyword on. For asserts."""
    return call("option", _choice(name, "the option", tuple(TORCH_KEYWORDS)))


def reshape(x: Any, shape: Any) -> Expr:
    """`x` in another shape. One size may be -1."""
    return call("reshape", x, literal(shape))


def cast(x: Any, dtype: Any) -> Expr:
    """`x` in the named dtype, in which products of such values then run."""
    return call("cast", x, _choice(dtype, "the dtype", FLOAT_DTYPES))


def transpose(x: Any) -> Expr:
    """`x` with its last two dimensions swapped; also written `x.T`."""
    return call("transpose", x)


def eye(size: Any) -> Expr:
    """The identity matrix."""
    return call("eye", literal(size))


def leading(x: Any, count: Any) -> Expr:
    """The first `count` columns of `x`."""
    return call("leading", x, literal(count))


def argsort(row: Any) -> Expr:
    """The positions of a row's elements, from the smallest up."""
    return call("argsort", row)


def take(x: Any, order: Any) -> Expr:
    """The columns of `x`, in an order that `argsort` gave."""
    return call("take", x, order)


def eigh(x: Any) -> Expr:
    """A symmetric matrix's eigenvalues, rising, as a row; and its eigenvectors."""
    return call("eigh", x)


def qr(x: Any) -> Expr:
    """The reduced factors Q and R."""
    return call("qr", x)


def svd(x: Any) -> Expr:
    """U, the singular values, falling, as a row, and V: `x = (U * S) @ V.T`."""
    return call("svd", x)


WORDS = frozenset(
    name for name in optgen.__all__ if isinstance(globals().get(name), FunctionType)
)
