"""The runtime's functions that need nothing but torch, as helpers of plain code."""

import ast
import functools

from optgen import runtime_index

_MODULES = (
    "core.hashing",
    "tensor_ops.draws",
    "tensor_ops.narrow_products",
    "tensor_ops.rearranging",
    "tensor_ops.tables",
    "tensor_ops.triangular",
)


def private(name: str) -> str:
    return f"_{name.lstrip('_')}"


@functools.cache
def borrowed_helpers() -> dict[str, str]:
    """Each one's source, by its name, which like any helper's begins with `_`."""
    definitions = [x for x in runtime_index.definitions() if x.module in _MODULES]
    names = {name for each in definitions for name in each.defines}
    return {private(x.defines[0]): _renamed(x.text, names) for x in definitions}


def _renamed(source: str, names: set[str]) -> str:
    lines = source.split("\n")
    nodes = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Name))
    places = [
        (x.lineno - 1, x.col_offset) for x in nodes if x.id in names and x.id[0] != "_"
    ]
    for row, column in sorted(places, reverse=True):
        lines[row] = f"{lines[row][:column]}_{lines[row][column:]}"
    text = "\n".join(lines)
    return text if text.startswith("def _") else text.replace("def ", "def _", 1)
