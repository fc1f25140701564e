"""Generated code away from optgen: its imports, its bytes, and what linters say of it."""

import os
import pickle
import random
import shutil
import subprocess
import sys

import pytest
import torch

from optgen.targets import catalogue
from tests.compiler.helpers import IMPORTS, PLAIN, PLAIN_FIRST_STEP, optgen, spec_file
from tests.compiler.random_specs import random_spec
from tests.support import ROOT, WIDE


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


VENDORED = """
import sys
sys.modules.update(dict.fromkeys(["optgen", "black", "jinja2"]))
import torch
from some.deep.place_2 import Plain
from lone import Plain as Lone

with torch.compiler.set_stance("force_eager"):
    for cls in (Plain, Lone):
        for name in ("single", "foreach", "fused", "native"):
            p = torch.zeros(3)
            p.grad = torch.ones(3)
            optimizer = cls([p], implementation=name)
            update = optimizer.inspect(p)["update"]
            optimizer.step()
            print(p[0].item(), -0.1 * update[0].item())
"""


@pytest.fixture(scope="module")
def vendored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendored")
    spec = spec_file(folder, PLAIN)
    assert optgen("generate", spec, "--out", folder / "package") == 0
    assert optgen("generate", spec, "--out", folder / "single", "--single-file") == 0
    return folder


def test_vendored_code_needs_only_torch(vendored, tmp_path):
    shutil.copytree(vendored / "package", tmp_path / "some" / "deep" / "place_2")
    shutil.copy(vendored / "single" / "trial.py", tmp_path / "lone.py")
    values = [float(word) for word in python("-c", VENDORED, cwd=tmp_path).split()]
    assert values == pytest.approx([PLAIN_FIRST_STEP] * 16)


def test_importing_the_optimizers_loads_no_compiler(tmp_path):
    loaded = python(
        "-c", "import sys, optgen.optim; print(*sys.modules)", cwd=tmp_path
    ).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("optgen.")}
    assert ours == {"optim"}
    assert not {"jinja2", "black"} & set(loaded)


@pytest.mark.wide
def test_a_class_built_in_a_script_is_pickled_to_another_process(tmp_path):
    ending = """
import pickle, torch
p = torch.zeros(3)
p.grad = torch.ones(3)
optimizer = Plain.build()([p], implementation="foreach")
optimizer.step()
open("optimizer.pickle", "wb").write(pickle.dumps(optimizer))
"""
    python(spec_file(tmp_path, PLAIN + ending, "script.py"), cwd=tmp_path)
    optimizer = pickle.loads((tmp_path / "optimizer.pickle").read_bytes())
    (p,) = optimizer.param_groups[0]["params"]
    p.grad = torch.ones(3)
    optimizer.step()
    assert p[0].item() == pytest.approx(PLAIN_FIRST_STEP - 0.1 / (1 - 0.75**2) ** 0.5)


@pytest.mark.wide
def test_a_spec_builds_in_an_ipython_cell(tmp_path):
    cells = [
        PLAIN,
        PLAIN.replace("lr=0.1", "lr=0.2"),
        "import pickle, torch; p = torch.zeros(1); p.grad = torch.ones(1)",
        "built = pickle.loads(pickle.dumps(Plain.build()))",
        "built([p], foreach=False).step(); print(p.item())",
    ]
    script = (
        "import sys, IPython; shell = IPython.InteractiveShell.instance()\n"
        "for cell in sys.argv[1:]: shell.run_cell(cell).raise_error()"
    )
    output = python("-c", script, *cells, cwd=tmp_path, IPYTHONDIR=str(tmp_path))
    assert float(output) == pytest.approx(2 * PLAIN_FIRST_STEP)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    for seed in range(12 if WIDE else 2):
        text = random_spec(random.Random(seed)).replace(
            "def Random", f"def Random{seed}"
        )
        spec_file(folder, IMPORTS + text, f"random_{seed}.py")
    return folder


def test_the_bytes_do_not_depend_on_the_hash_seed(unseen, tmp_path):
    script = (
        "import sys; from optgen.compiler import *; from optgen.targets import resolve\n"
        "specs = [s for f in resolve(sys.argv[1:]) for s in f.specs]\n"
        "print(module_source(specs, 'x', None), plain_source(specs[-3:]))"
    )
    targets = [unseen, "adafactor", "muon", "galore"]
    first, second = (
        python("-c", script, *targets, cwd=tmp_path, PYTHONHASHSEED=seed)
        for seed in "12"
    )
    assert "class Random1" in first and first == second


def test_the_output_passes_ruff_with_its_default_rules(unseen, vendored, tmp_path):
    assert optgen("generate", unseen, "--out", tmp_path / "package") == 0
    folders = ["package", vendored / "single", ROOT / "generated"]
    python(
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--output-format=concise",
        *folders,
        cwd=tmp_path,
    )


@pytest.mark.wide
def test_the_output_passes_mypy(unseen, tmp_path):
    optgen("generate", unseen, "--out", tmp_path / "package")
    python(
        "-m",
        "mypy",
        "--disallow-untyped-defs",
        "--ignore-missing-imports",
        "package",
        cwd=tmp_path,
    )


def test_generated_is_fresh(capsys):
    status = optgen("generate", ROOT / "specs", "--out", ROOT / "generated", "--check")
    assert status == 0, f"run `make generate`:\n{capsys.readouterr().out}"
    modules = {path.stem for path in (ROOT / "generated").glob("[!_]*.py")}
    assert modules == {file.module for file in catalogue()}


def test_the_catalogue_page_is_fresh(capsys):
    assert optgen("explain", ROOT / "specs", "--markdown") == 0
    page = (ROOT / "docs" / "catalogue.md").read_text(encoding="utf-8")
    assert capsys.readouterr().out == page, "run `make generate`"
