"""Imports run one way, and the runtime can be copied out or joined into one file."""

import ast
import sys
from collections import Counter

from optgen import runtime_index
from tests.support import ROOT

LAYERS = """runtime templates errors limits operations kernel_text runtime_index language spec ir
backends output pickling compiler specs targets package optim checking explaining
measuring racing cli __main__ frozen""".split()
"""A module may import from its own layer and from those before it."""
LAZY = {("spec", x) for x in ("compiler", "checking", "explaining")}
LAZY |= {("pickling", "compiler")}
"""A spec's methods and an opened pickle reach these layers when they are called."""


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
    paths = (ROOT / "optgen" / "runtime").rglob("*.py")
    packages = {name.split(".")[0] for path in paths for name in imports(path)}
    assert packages - sys.stdlib_module_names == {"torch"}


RUNTIME_FOLDERS = {
    "core": "",
    "low_memory": "core",
    "sharded": "core",
    "extras": "core",
    "stages": "core",
    "tensor_ops": "core sharded stages",
    "in_place": "core stages tensor_ops",
    "fused": "core stages",
    "native_c": "core stages",
    "native_triton": "core stages",
    "native": "core native_c native_triton",
    "optimizer": "extras low_memory sharded",
    "combined": "core extras",
    "models": "core combined",
    "__init__": "",
}
"""What each folder of the runtime imports of the others."""


def test_the_core_imports_no_extra_and_no_implementation_imports_another():
    found = {}
    for module, source in runtime_index.runtime_modules().items():
        tree, folder = ast.parse(source), module.split(".")[0]
        # `generate` copies out what the imports at the top of a module lead to.
        relative = [x for x in ast.walk(tree) if getattr(x, "level", 0)]
        assert all(node in tree.body for node in relative), module
        homes = runtime_index.relative_imports(module, tree)
        found.setdefault(folder, set()).update(x.split(".")[0] for x in homes)
        found[folder].discard(folder)
    assert found == {name: set(x.split()) for name, x in RUNTIME_FOLDERS.items()}


def test_only_data_is_imported_from_the_runtimes_source():
    """All else runs the copy in `generated/`, so a patch of this one would do nothing."""
    folders = [ROOT / name for name in ("optgen", "tests", "benchmarks")]
    used = {
        name.split(".")[3]
        for path in (path for folder in folders for path in folder.rglob("*.py"))
        for name in imports(path)
        if name.startswith("optgen.runtime.")
    }
    assert used == {
        "keywords", "interface", "product_interface", "scalars", "tables", "terms",
    }  # fmt: skip


def test_the_catalogue_carries_the_whole_runtime_for_built_classes():
    copies = (ROOT / "generated" / "_runtime").rglob("*.py")
    assert len(list(copies)) == len(runtime_index.runtime_modules())


def test_no_two_runtime_modules_define_one_name():
    definitions = runtime_index.definitions()
    pairs = {(name, each.module) for each in definitions for name in each.defines}
    counts = Counter([*(name for name, _ in pairs), *runtime_index.outside_imports()])
    assert [name for name, count in counts.items() if count > 1] == []
