"""The frozen runtime serves the release's pickles, and nothing else."""

import hashlib
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

FROZEN = ROOT / "optgen" / "frozen" / "v1"


def test_it_is_never_edited():
    digest = hashlib.sha256()
    for path in sorted(FROZEN.rglob("*.py")):
        digest.update(path.name.encode() + b"\0" + path.read_bytes() + b"\0")
    assert (
        digest.hexdigest()
        == "9d0e131b497f6f1e9ea2042ba562efb0e60df09659b39c4c7979911bab985238"
    )


def test_it_holds_just_what_the_releases_code_can_import(release):
    generated = (release / "optgen" / "optim").glob("[!_]*.py")
    text = "".join(path.read_text() for path in generated)
    waiting, reached = re.findall(r"from \._runtime\.(\w+) import", text), {"__init__"}
    for name in waiting:
        if name not in reached:
            reached.add(name)
            source = (FROZEN / f"{name}.py").read_text()
            assert not re.search(r"(from|import) (optgen|\.\.)", source)
            waiting += re.findall(r"from \.(\w+) import", source)
    assert reached == {path.stem for path in FROZEN.glob("*.py")}


def test_only_the_loader_of_old_pickles_names_it():
    pattern = re.compile(r"\bfrozen\.v1\b|\b(from|import) [\w.]*\bfrozen\b")
    naming = [
        path.relative_to(ROOT).as_posix()
        for folder in ("optgen", "specs", "generated", "examples", "benchmarks")
        for suffix in ("py", "jinja")
        for path in (ROOT / folder).rglob(f"*.{suffix}")
        if pattern.search(path.read_text(encoding="utf-8"))
    ]
    assert naming == ["optgen/output/loaded.py"]


USE = """
import pathlib, pickle, sys, torch
import optgen.optim, optgen.specs
from optgen.cli import main

read = set()
sys.addaudithook(lambda event, args: event == "open" and read.add(str(args[0])))
assert main(["generate", "lion", "--out", "vendored"]) == 0
for cls in (optgen.optim.Lion, optgen.specs.Lion.build()):
    p = torch.ones(3)
    p.grad = torch.ones(3)
    pickle.loads(pickle.dumps(cls([p], implementation="single"))).step()
assert any("runtime" in pathlib.Path(path).parts for path in read)
print([path for path in read if "frozen" in pathlib.Path(path).parts])
print([name for name in sys.modules if name.startswith("optgen.frozen")])
"""


@pytest.mark.wide
def test_todays_commands_and_pickles_neither_copy_nor_import_it(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", USE], cwd=tmp_path, text=True
    )
    assert output.splitlines()[-2:] == ["[]", "[]"]
