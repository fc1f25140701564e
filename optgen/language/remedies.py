"""What to write in place of torch's spellings."""

from optgen.language import vocabulary
from optgen.language.expressions import SYMPY_FUNCTIONS

_SYMPY = {name.lower(): name for name in SYMPY_FUNCTIONS} | {
    "maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min",
    "fabs": "Abs", "ceil": "ceiling", "remainder": "Mod",
}  # fmt: skip
_WRITTEN = {
    "randn_like normal": "randn(shape(p))",
    "rand_like uniform bernoulli": "rand(shape(p))",
    "vector_norm": "norm(x)",
    "matrix_norm": "norm(x, dim=(-2, -1))",
    "view flatten unflatten squeeze unsqueeze view_as reshape_as": "reshape(x, sizes)",
    "cat concatenate hstack vstack": "concat(parts, dim)",
    "chunk narrow tensor_split": "split(x, sizes, dim)",
    "movedim swapaxes": "permute(x, dims)",
    "gather index_select take_along_dim": "take(x, order, dim)",
    "scatter index_copy index_put": "put(x, order, values, dim)",
    "sort": "take(x, argsort(row))",
    "topk": "leading(argsort(-row), k)",
    "enumerate zip": "for i in range(len(table))",
    "diagonal diag_embed": "diag(x)",
    "tril": "triu(x.T).T",
    "solve_triangular triangular_solve": 'solve(a, b, triangular="upper")',
    "inv inverse": "solve(a, eye(n))",
    "eigvalsh": "eigh(x)",
    "svdvals": "svd(x)",
    "to type float double half bfloat16": "cast(x, dtype)",
    "size": "shape(p)",
    "dim": "ndim(p)",
    "finfo": "machine_eps(p)",
    "isnan isinf": "isfinite(x)",
    "nan_to_num": "x if isfinite(x) else 0",
    "where masked_fill": "a if test else b",
    "clamp clip": "Min(Max(x, low), high)",
    "relu": "Max(x, 0)",
    "any": "amax(test) > 0",
    "all": "amin(test) > 0",
    "dot inner vdot": "sum(a * b)",
    "mm bmm matmul mv addmm einsum tensordot": "a @ b",
    "outer": "a.T @ b",
    "t": "x.T",
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-x",
    "pow square": "x**2",
    "rsqrt": "1 / sqrt(x)",
    "reciprocal": "1 / x",
    "lerp": "a + weight * (b - a)",
    "addcmul": "a + value * b * c",
    "addcdiv": "a + value * b / c",
    "sigmoid": "1 / (1 + exp(-x))",
    "round": "floor(x + 0.5)",
    "zeros zeros_like ones ones_like full full_like tensor": "a plain number",
    "clone detach contiguous copy item data": "x",
}
_BY_NAME = {name: text for names, text in _WRITTEN.items() for name in names.split()}
SLICES = (
    "a spec has no slices; write `a, b = split(x, sizes, dim)` or `leading(x, k)`, with "
    "`from optgen import leading, split`"
)


def instead_of(name: str) -> str:
    """A remedy for torch's function or method `name`."""
    name = name.rstrip("_")
    if name in _SYMPY:
        return f"write `{_SYMPY[name]}(...)`, with `from sympy import {_SYMPY[name]}`"
    if name in vocabulary.WORDS:
        return f"write `{name}(...)`, with `from optgen import {name}`"
    if name in ("max", "min"):
        return (
            f"write `a{name}(x)`, with `from optgen import a{name}`; or, for each element, "
            f"`{name}(a, b)`"
        )
    if name not in _BY_NAME:
        return (
            f"the language has no `{name}`; it has `+ - * / **`, SymPy's functions such as "
            "`sqrt` and `Max`, and the names in `dir(optgen)`"
        )
    text = _BY_NAME[name]
    called = [part.split(" ")[-1] for part in text.split("(")[:-1]]
    imports = [
        f"`from {package} import {', '.join(used)}`"
        for package, known in (("optgen", vocabulary.WORDS), ("sympy", SYMPY_FUNCTIONS))
        if (used := sorted({word for word in called if word in known}))
    ]
    return ", with ".join([f"write `{text}`", *imports])
