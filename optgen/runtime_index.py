"""The runtime's source as text: to import from, to copy out, or to put inside a module."""

import ast
import functools
import graphlib
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from optgen.kernel_text import product_text_module, shared_text_module

LOADED_RUNTIME = "optgen.optim._runtime"
"""The copy that classes built in this process import, so that they and the catalogue
have one runtime between them."""
_FOLDER = Path(__file__).parent / "runtime"
_USED_BY_GENERATED_FUNCTIONS = (
    "Alone", "Facts", "GeneratedOptimizer", "Group", "Params", "Shape", "Stack",
    "StateDtype", "Steps", "Tensors", "Unsteppable", "check_shapes", "each",
    "functional_step", "joined_parts", "violated", "random_stream", "shape_through",
    "step_with_inputs", "table_entry", "nesting", "draw", "draw_like", "draw_matrix",
)  # fmt: skip
OUTSIDE_NAMES = {
    "Any": "typing", "NamedTuple": "typing", "Callable": "collections.abc",
    "Sequence": "collections.abc", "Tensor": "torch", "torch": "",
}  # fmt: skip
"""Where generated code gets its other names from; "" for a module itself."""


@dataclass(frozen=True)
class TopLevel:
    """One top-level statement of the runtime, with the comments that belong to it."""

    module: str
    text: str
    defines: tuple[str, ...]

    @functools.cached_property
    def uses(self) -> frozenset[str]:
        return global_names(self.text)


@functools.cache
def runtime_modules() -> dict[str, str]:
    """Each module's source, by its dotted name within the runtime."""
    found = {
        ".".join(path.relative_to(_FOLDER).with_suffix("").parts): path
        for path in sorted(_FOLDER.rglob("*.py"))
    }
    sources = {name: path.read_text(encoding="utf-8") for name, path in found.items()}
    return sources | {
        "native.shared_text": shared_text_module(),
        "native.product_text": product_text_module(),
    }


def relative_imports(module: str, tree: ast.Module) -> Iterator[str]:
    """The dotted names of the modules that `module` imports from its own package."""
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.level:
            yield ".".join([*module.split(".")[: -node.level], str(node.module)])


@functools.cache
def _trees() -> dict[str, ast.Module]:
    """The runtime's modules, each after those that it imports."""
    trees = {name: ast.parse(text) for name, text in runtime_modules().items()}
    needs = {name: list(relative_imports(name, tree)) for name, tree in trees.items()}
    order = graphlib.TopologicalSorter(needs).static_order()
    return {name: trees[name] for name in order}


def _linkable_trees() -> dict[str, ast.Module]:
    """Without the modules that only a package's `__init__` uses: their names stay free."""
    return {name: x for name, x in _trees().items() if not name.startswith("models.")}


def needed_modules(imported: Iterable[str]) -> list[str]:
    """These modules, all that they import in turn, and their packages' `__init__`s."""
    needed = set(imported)
    for name, tree in reversed(_trees().items()):
        if name in needed:
            needed.update(relative_imports(name, tree))
    packages = {".".join([*name.split(".")[:-1], "__init__"]) for name in needed}
    return [name for name in runtime_modules() if name in needed | packages]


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


def defined_names(source: str) -> tuple[str, ...]:
    symbols = symtable.symtable(source, "<generated>", "exec").get_symbols()
    return tuple(symbol.get_name() for symbol in symbols if symbol.is_assigned())


def _bound_by(node: ast.stmt, text: str) -> tuple[str, ...]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return (node.name,)
    return defined_names(text)


def _is_string(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.cache
def definitions() -> tuple[TopLevel, ...]:
    found: list[TopLevel] = []
    for module, tree in _linkable_trees().items():
        lines, start = runtime_modules()[module].splitlines(), 0
        for index, node in enumerate(tree.body):
            end = node.end_lineno or start
            is_docstring = _is_string(node) and not index
            if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
                start = end
            # A statement goes with the string after it, which documents it.
            elif not any(map(_is_string, tree.body[index + 1 : index + 2])):
                text, start = "\n".join(lines[start:end]).strip("\n"), end
                found.append(TopLevel(module, text, _bound_by(node, text)))
    return tuple(found)


@functools.cache
def homes() -> dict[str, str]:
    """For each top-level name of the runtime, its module."""
    return {name: each.module for each in definitions() for name in each.defines}


@functools.cache
def generated_vocabulary() -> frozenset[str]:
    """The global names that generated functions may use."""
    modules = (
        "core.scalars",
        "tensor_ops.matrices",
        "tensor_ops.products",
        "tensor_ops.rearranging",
        "tensor_ops.triangular",
    )
    helpers = (name for name, module in homes().items() if module in modules)
    return frozenset([*helpers, *_USED_BY_GENERATED_FUNCTIONS, *OUTSIDE_NAMES])


@functools.cache
def outside_imports() -> dict[str, str]:
    """What the runtime and generated code import from torch and the standard library."""
    found = dict(OUTSIDE_NAMES)
    for tree in _linkable_trees().values():
        for node in tree.body:
            if isinstance(node, ast.Import):
                found |= {alias.name: "" for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found |= {alias.name: str(node.module) for alias in node.names}
    return found


def needed_definitions(names: frozenset[str]) -> list[TopLevel]:
    """The part of the runtime that `names` depend on, in an order in which it runs."""
    wanted = set(names)
    kept: set[TopLevel] = set()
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
