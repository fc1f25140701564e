"""The functions that a spec imports from optgen. Each returns a SymPy expression."""

from types import FunctionType
from typing import Any

from sympy import Expr

import optgen
from optgen.errors import SpecError
from optgen.language.expressions import call, literal, python_value
from optgen.language.expressions import split as split_call
from optgen.runtime.core.keywords import TORCH_KEYWORDS

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
SCOPES = ("group", "optimizer", "model")


def _choice(value: Any, what: str, allowed: tuple[Any, ...]) -> Expr:
    if python_value(literal(value)) not in allowed:
        raise SpecError(f"{what} must be one of {', '.join(map(repr, allowed))}")
    return literal(value)


def _whole(value: Any, what: str) -> Expr:
    if type(python_value(literal(value))) is not int:
        raise SpecError(f"{what} must be a whole number")
    return literal(value)


def _along(name: str, dim: Any, *operands: Any) -> Expr:
    """An operation on columns, or on rows."""
    rows = python_value(_choice(dim, "`dim`", (-1, -2))) == -2
    return call(name, *operands, *[literal(dim)] * rows)


def _reduction(name: str, x: Any, dim: Any, over: Any) -> Expr:
    is_computed = literal(dim).free_symbols and split_call(literal(dim))[0] != "tuple"
    dims = 0 if is_computed else python_value(literal(dim))
    several = dims if isinstance(dims, tuple) and dims else (dims,)
    if dims not in (None, "unit") and not all(type(d) is int for d in several):
        raise SpecError('`dim` must be a whole number, a tuple of them, or "unit"')
    scope = _choice(over, "`over`", (None, *SCOPES))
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


def old(x: Any) -> Expr:
    """The parameter or a state, as the step found it."""
    return call("old", x)


def given(x: Any) -> Expr:
    """Whether this `Input` was passed to the step."""
    return call("given", x)


def skip() -> Expr:
    """Leaves the step out: nothing is stored, and it does not count."""
    return call("skip")


def isfinite(x: Any) -> Expr:
    """Whether each element is neither infinite nor NaN."""
    return call("isfinite", x)


def rand(shape: Any, key: Any = None) -> Expr:
    """Uniform numbers between 0 and 1. They change with `key`, by default the step count."""
    return call("rand", literal(shape), literal(key))


def randn(shape: Any, key: Any = None) -> Expr:
    """Standard normal numbers; see `rand`."""
    return call("randn", literal(shape), literal(key))


def dims(p: Any) -> Expr:
    """The parameter's dimensions, for `for dim in dims(p):`."""
    return call("dims", p)


def shape(p: Any) -> Expr:
    """The parameter's sizes, to index or unpack."""
    return call("shape", p)


def reduced_shape(p: Any, dim: Any) -> Expr:
    """The parameter's sizes with 1 at `dim`, as a reduction along that leaves them."""
    return call("reduced_shape", p, literal(dim))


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


def nesting(hyperparameter: Any) -> Expr:
    """0 for one value, 1 for a tuple of numbers, 2 for a table of them; else -1."""
    return call("nesting", hyperparameter)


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


def take(x: Any, order: Any, dim: Any = -1) -> Expr:
    """The columns of `x`, or with `dim=-2` its rows, in an order that `argsort` gave."""
    return _along("take", dim, x, order)


def put(x: Any, order: Any, values: Any, dim: Any = -1) -> Expr:
    """`x` with `values` in the places from which `take` would take."""
    return _along("put", dim, x, order, literal(values))


def split(x: Any, sizes: Any, dim: Any = 0) -> Expr:
    """Parts of `x` along `dim`: of one size, or of a tuple of them."""
    return call("split", x, literal(sizes), _whole(dim, "`dim`"))


def concat(parts: Any, dim: Any = 0) -> Expr:
    """A tuple of tensors, joined along `dim`."""
    return call("concat", literal(parts), _whole(dim, "`dim`"))


def permute(x: Any, dims: Any) -> Expr:
    """`x` with its dimensions in another order."""
    order = python_value(literal(dims))
    whole = isinstance(order, tuple) and all(type(dim) is int for dim in order)
    places = [dim + len(order) * (dim < 0) for dim in order] if whole else []
    if not places or sorted(places) != list(range(len(places))):
        raise SpecError("`permute` takes a tuple that names each dimension once")
    return call("permute", x, literal(places))


def blocks(x: Any, size: Any) -> Expr:
    """A matrix as a stack of blocks, row by row, padded with zeros. `size` may be a pair."""
    return call("blocks", x, literal(size))


def unblocks(y: Any, shape: Any) -> Expr:
    """The matrix of this shape that `blocks` made `y` of."""
    return call("unblocks", y, literal(shape))


def bands(x: Any, split: Any) -> Expr:
    """A matrix as a stack of blocks of whole rows, padded with zeros to the tallest.
    `split` is their number, if they are equal, or their heights; None is one block."""
    return call("bands", x, literal(split))


def unbands(y: Any, split: Any) -> Expr:
    """The matrix that `bands` made `y` of."""
    return call("unbands", y, literal(split))


def unfold(x: Any, dim: Any) -> Expr:
    """`x` as a matrix with a row for each index along `dim`."""
    return call("unfold", x, _whole(dim, "`dim`"))


def fold(y: Any, dim: Any, shape: Any) -> Expr:
    """The tensor of this shape that `unfold` made `y` of. One column fills them all."""
    return call("fold", y, _whole(dim, "`dim`"), literal(shape))


def triu(x: Any, diagonal: Any = 0) -> Expr:
    """`x` with zeros below a diagonal."""
    return call("triu", x, literal(diagonal))


def diag(x: Any) -> Expr:
    """A matrix's diagonal, as a row; or the diagonal matrix of a row or a column."""
    return call("diag", x)


def trace(x: Any) -> Expr:
    """The sum of the diagonal, as a matrix of one element."""
    return call("trace", x)


def cholesky(x: Any) -> Expr:
    """The lower triangular L with `x = L @ L.T`; NaN unless `x` is positive definite."""
    return call("cholesky", x)


def solve(a: Any, b: Any, triangular: Any = False) -> Expr:
    """The x with `a @ x = b`. "upper" or "lower" reads only that triangle of `a`."""
    kinds = (False, True, None, "upper", "lower")
    return call("solve", a, b, _choice(triangular, "`triangular`", kinds))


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
    name for name in optgen.NAMES if isinstance(globals().get(name), FunctionType)
)
