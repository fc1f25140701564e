"""The runtime's source as text: to import from, to copy out, or to put inside a module."""

import ast
import functools
import graphlib
import symtable
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent / "runtime"
_USED_BY_GENERATED_CODE = (
    "Alone", "Facts", "Fused", "GeneratedOptimizer", "Group", "InPlace", "Native",
    "Output", "Params", "Rule", "Stack", "Stage", "StateDtype", "StateInfo", "Steps",
    "Shape", "Tensors", "Unsteppable", "check_shapes", "each", "functional_step",
    "joined_parts", "violated",
)  # fmt: skip
OUTSIDE_NAMES = {
    "Any": "typing", "NamedTuple": "typing", "Callable": "collections.abc",
    "Sequence": "collections.abc", "Tensor": "torch", "torch": "",
}  # fmt: skip
"""Where generated code gets its other names from; "" for a module itself."""


@dataclass(frozen=True)
class Definition:
    """One top-level statement of the runtime, with the comments that belong to it."""

    module: str
    text: str
    defines: tuple[str, ...]
    uses: frozenset[str]


@functools.cache
def runtime_files() -> dict[str, str]:
    return {
        path.name: path.read_text(encoding="utf-8")
        for path in sorted(_FOLDER.glob("*.py"))
    }


@functools.cache
def _trees() -> dict[str, ast.Module]:
    """The runtime's modules, each after those that it imports."""
    trees = {
        name.removesuffix(".py"): ast.parse(text)
        for name, text in runtime_files().items()
    }
    needs = {
        name: [
            str(node.module)
            for node in tree.body
            if isinstance(node, ast.ImportFrom) and node.level
        ]
        for name, tree in trees.items()
    }
    return {
        name: trees[name] for name in graphlib.TopologicalSorter(needs).static_order()
    }


def global_names(source: str) -> frozenset[str]:
    """The module-level names that `source` reads."""
    top = symtable.symtable(source, "<generated>", "exec")
    names, tables = set[str](), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names.update(
            s.get_name()
            for s in table.get_symbols()
            if s.is_referenced() and (table is top or s.is_global())
        )
    return frozenset(names)


@functools.cache
def definitions() -> tuple[Definition, ...]:
    found: list[Definition] = []
    for module, tree in _trees().items():
        lines, start = runtime_files()[f"{module}.py"].splitlines(), 0
        for index, node in enumerate(tree.body):
            if (
                isinstance(node, ast.Import | ast.ImportFrom)
                or isinstance(node, ast.Expr)
                and not index
            ):
                start = node.end_lineno or start
                continue
            following = tree.body[index + 1 : index + 2]
            if (
                following
                and isinstance(following[0], ast.Expr)
                and isinstance(following[0].value, ast.Constant)
            ):
                continue  # It goes with the string after it, which documents it.
            text, start = (
                "\n".join(lines[start : node.end_lineno]).strip("\n"),
                node.end_lineno or start,
            )
            symbols = symtable.symtable(text, module, "exec").get_symbols()
            defined = tuple(
                symbol.get_name() for symbol in symbols if symbol.is_assigned()
            )
            found.append(Definition(module, text, defined, global_names(text)))
    return tuple(found)


@functools.cache
def homes() -> dict[str, str]:
    """For each top-level name of the runtime, its module."""
    return {
        name: definition.module
        for definition in definitions()
        for name in definition.defines
    }


@functools.cache
def generated_vocabulary() -> frozenset[str]:
    """The global names that generated functions may use."""
    helpers = (
        name for name, module in homes().items() if module in ("scalars", "matrices")
    )
    return frozenset([*helpers, *_USED_BY_GENERATED_CODE, *OUTSIDE_NAMES])


@functools.cache
def outside_imports() -> dict[str, str]:
    """What the runtime and generated code import from torch and the standard library."""
    found = dict(OUTSIDE_NAMES)
    for tree in _trees().values():
        for node in tree.body:
            if isinstance(node, ast.Import):
                found |= {alias.name: "" for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found |= {alias.name: str(node.module) for alias in node.names}
    return found


def needed_definitions(names: frozenset[str]) -> list[Definition]:
    """The part of the runtime that `names` depend on, in an order in which it runs."""
    wanted = set(names)
    kept: set[Definition] = set()
    while True:
        # A statement that defines nothing acts on the names that it uses.
        more = [
            d
            for d in definitions()
            if d not in kept
            and not wanted.isdisjoint(d.defines or d.uses & set(homes()))
        ]
        if not more:
            return [definition for definition in definitions() if definition in kept]
        kept.update(more)
        wanted.update(*(definition.uses for definition in more))
