"""Imports run one way, and the runtime can be copied out or joined into one file."""

import ast
import sys
from collections import Counter

from optgen import support
from tests.support import ROOT

LAYERS = """errors limits operations support language spec ir backends output pickling
compiler specs targets package runtime costs checking explaining measuring cli __main__
frozen""".split()
"""A module may import from its own layer and from those before it."""
LAZY = {("spec", "compiler"), ("pickling", "compiler")}
"""`Spec.build` and an opened pickle reach the compiler when they are called."""


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    backwards = set()
    for path in set((ROOT / "optgen").rglob("*.py")) - {
        ROOT / "optgen" / "__init__.py"
    }:
        layer = path.relative_to(ROOT / "optgen").parts[0].removesuffix(".py")
        used = {
            name.split(".")[1] for name in imports(path) if name.startswith("optgen.")
        }
        backwards |= {
            (layer, other) for other in used & set(LAYERS[LAYERS.index(layer) + 1 :])
        }
    assert backwards == LAZY


def test_the_reference_shares_no_lowering_with_the_back_ends():
    paths = list((ROOT / "optgen" / "checking").glob("reference*.py"))
    used = {
        name.split(".")[1]
        for path in paths
        for name in imports(path)
        if name.startswith("optgen.")
    }
    assert used == {"checking", "language"}


def test_the_runtime_imports_only_torch_and_the_standard_library():
    paths = (ROOT / "optgen" / "runtime").glob("*.py")
    packages = {name.split(".")[0] for path in paths for name in imports(path)}
    assert packages - sys.stdlib_module_names <= {"torch", "triton"}


def test_no_two_runtime_modules_define_one_name():
    pairs = {
        (name, each.module) for each in support.definitions() for name in each.defines
    }
    counts = Counter([*(name for name, _ in pairs), *support.outside_imports()])
    assert [name for name, count in counts.items() if count > 1] == []
