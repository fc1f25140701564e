"""Every operation of the IR. An elementwise one has a column for each back end."""

from dataclasses import dataclass
from typing import Any

import sympy


@dataclass(frozen=True)
class Operation:
    """One operation. `{0}`, `{1}` and `{2}` stand for its operands.

    `name` is torch's function and in-place method for it. `scalar` works on floats
    and tensors alike, and never raises. `foreach` says that torch has a `_foreach_`
    form; `sympy` is the function that a spec writes.
    """

    name: str
    scalar: str
    tensor: str
    c: str
    triton: str
    foreach: bool = False
    sympy: Any = None
    arity: int = 1


def _infix(name: str, sign: str, foreach: bool = False) -> Operation:
    text = f"{{0}} {sign} {{1}}"
    return Operation(name, text, text, text, text, foreach, arity=2)


def _function(
    name: str, written: Any, triton: str, scalar: str = "", c: str = ""
) -> Operation:
    scalar = scalar or f'evaluate("{name}", {{0}})'
    c = c or f"{name}({{0}})"
    return Operation(name, scalar, f"torch.{name}({{0}})", c, triton, True, written)


def _binary(
    name: str, scalar: str, tensor: str, kernel: str, foreach: bool, written: Any = None
) -> Operation:
    spelt = [f"{function}({{0}}, {{1}})" for function in (scalar, tensor, kernel)]
    return Operation(name, spelt[0], spelt[1], spelt[2], spelt[2], foreach, written, 2)


# fmt: off
_ROWS = (
    _infix("add", "+", foreach=True),
    _infix("sub", "-", foreach=True),
    _infix("mul", "*", foreach=True),
    Operation("div", "divide({0}, {1})", "{0} / {1}", "{0} / {1}", "divide({0}, {1})", True, arity=2),
    Operation("neg", "-{0}", "-{0}", "-{0}", "-{0}", True),
    Operation("square", "square({0})", "torch.square({0})", "square({0})", "square({0})"),
    _binary("pow", "power", "power", "power", True),
    _binary("maximum", "maximum", "maximum", "maximum", True, sympy.Max),
    _binary("minimum", "minimum", "minimum", "minimum", True, sympy.Min),
    _binary("atan2", "atan2", "atan2", "atan2", False, sympy.atan2),
    _binary("remainder", "remainder", "remainder", "modulo", False),
    _binary("floor_divide", "floor_divide", "floor_divide", "floor_divide", False),
    _function("sqrt", sympy.sqrt, "sqrt({0})", scalar="sqrt({0})"),
    _function("abs", sympy.Abs, "tl.abs({0})", scalar="abs({0})", c="fabs({0})"),
    _function("sign", sympy.sign, "sign({0})"),
    _function("exp", sympy.exp, "exp({0})"),
    _function("log", sympy.log, "log({0})"),
    _function("tanh", sympy.tanh, "tanh({0})"),
    _function("sin", sympy.sin, "sin({0})"),
    _function("cos", sympy.cos, "cos({0})"),
    _function("atan", sympy.atan, "atan({0})"),
    _function("erf", sympy.erf, "tl.erf({0})"),
    _function("floor", sympy.floor, "tl.floor({0})"),
    _function("ceil", sympy.ceiling, "tl.ceil({0})"),
    _infix("lt", "<"),
    _infix("le", "<="),
    _infix("gt", ">"),
    _infix("ge", ">="),
    _infix("eq", "=="),
    _infix("ne", "!="),
    Operation("logical_and", "both({0}, {1})", "{0} & {1}", "{0} & {1}", "{0} & {1}", arity=2),
    Operation("logical_or", "either({0}, {1})", "{0} | {1}", "{0} | {1}", "{0} | {1}", arity=2),
    Operation("logical_not", "negate({0})", "~{0}", "!{0}", "{0} == 0"),
    Operation("where", "where({0}, {1}, {2})", "where({0}, {1}, {2})", "where({0}, {1}, {2})", "tl.where({0}, {1}, {2})", arity=3),
)
# fmt: on

OPERATIONS = {row.name: row for row in _ROWS}
BY_WRITTEN_NAME = {row.sympy.__name__ if row.sympy else row.name: row for row in _ROWS}
"""The rows, by the names that a spec's expressions have for them."""
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("logical_and", "logical_or", "logical_not")
COMMUTATIVE = ("add", "mul", "maximum", "minimum")


@dataclass(frozen=True)
class MatrixOperation:
    """One that stays with torch in every back end, as the runtime's function `name`.

    Attributes:
        tensors: How many operands are tensors. None stands for a tuple of them.
        hoisted: What the others are: a "whole" number, "sizes", a "constant", or a
            "dim", which lowering counts from the end.
        rank: The result's number of dimensions: the "same" as its tensors', at least a
            "matrix", "one more" than that, "one less", exactly "two", or that of its
            "sizes".
        results: More than one for a decomposition.
        is_view: Whether the result may share the memory of its first operand.
    """

    name: str
    tensors: int | None = 1
    hoisted: tuple[str, ...] = ()
    rank: str = "matrix"
    results: int = 1
    is_view: bool = False


_MATRIX_ROWS = (
    MatrixOperation("matmul", tensors=2),
    MatrixOperation("transpose", is_view=True),
    MatrixOperation("reshape", hoisted=("sizes",), rank="sizes", is_view=True),
    MatrixOperation("cast", hoisted=("constant",), rank="same"),
    MatrixOperation("eye", tensors=0, hoisted=("whole",), rank="two"),
    MatrixOperation("leading", hoisted=("whole",), rank="same", is_view=True),
    MatrixOperation("argsort", rank="same"),
    MatrixOperation("take", tensors=2),
    MatrixOperation("put", tensors=3),
    MatrixOperation("eigh", results=2),
    MatrixOperation("qr", results=2),
    MatrixOperation("svd", results=3),
    MatrixOperation("triu", hoisted=("whole",)),
    MatrixOperation("diag", is_view=True),
    MatrixOperation("trace"),
    MatrixOperation("cholesky"),
    MatrixOperation("solve", tensors=2, hoisted=("constant",)),
    MatrixOperation("split_part", 1, ("sizes", "dim", "whole", "whole"), "same", is_view=True),
    MatrixOperation("concat", tensors=None, hoisted=("dim",), rank="same"),
    MatrixOperation("permute", hoisted=("sizes",), rank="same", is_view=True),
    MatrixOperation("blocks", hoisted=("sizes",), rank="one more", is_view=True),
    MatrixOperation("unblocks", hoisted=("sizes",), rank="sizes", is_view=True),
    MatrixOperation("bands", hoisted=("sizes",), rank="one more", is_view=True),
    MatrixOperation("unbands", hoisted=("sizes",), rank="one less", is_view=True),
    MatrixOperation("unfold", hoisted=("dim", "whole"), rank="two", is_view=True),
    MatrixOperation("fold", hoisted=("whole", "sizes"), rank="sizes", is_view=True),
)  # fmt: skip

MATRIX_OPERATIONS = {row.name: row for row in _MATRIX_ROWS}
MOVES = frozenset(row.name for row in _MATRIX_ROWS if row.is_view)
"""Those that compute nothing, so that a cast may as well come before them."""
DECOMPOSITIONS = frozenset(row.name for row in _MATRIX_ROWS if row.results > 1)

STRUCTURE: dict[str, int | None] = {
    "var": 0, "const": 0, "hyper": 0, "mode": 0, "option": 0, "input": 0, "given": 0,
    "step": 0, "first": 0, "shape": 0, "ndim": 0, "numel": 0, "machine_eps": 0,
    "is_sparse": 0, "grad_factor": 0,
    "number": 1, "truth": 1, "equals": 1, "is_tensor": 1, "length": 1, "nesting": 1, "reduced_shape": 2, "item": 2, "size": 2,
    "decide": 3, "tuple": None, "entry": None, "result": 1, "loop": None,
    "spread": 1, "lift": 1, "whole": 1, "fit": 2, "reduce": None, "total": 2,
    "stream": 2, "draw": 3, "draw_matrix": 4,
}  # fmt: skip
"""The IR's other nodes, each with its number of operands; None for any number."""
