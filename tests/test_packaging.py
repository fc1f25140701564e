"""Installed outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT

USE = """
import sys, torch
from optgen.optim import AdamW
from optgen.cli import main
import optgen.specs
assert all(sys.modules[m].__file__.startswith(sys.argv[1]) for m in ("optgen", "optgen.optim", "optgen.specs"))
assert main(["generate", "lion", "--out", "vendored"]) == 0
from vendored import Lion
for cls in (AdamW, Lion):
    p = torch.ones(3)
    p.grad = torch.ones(3)
    cls([p], lr=0.5, weight_decay=0.5).step()
    print(round(p[0].item(), 6))
"""


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.wide)])
def test_an_install_generates_and_optimizes(way, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("optgen", "specs", "generated"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    pip, offline = (sys.executable, "-m", "pip"), (
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    )
    if way == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (target,) = tmp_path.glob("optgen-*.whl")
    else:
        git = (
            "git",
            "-C",
            source,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
        )
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *command)
        target = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", site, target)
    # Without `site`, the checkout's editable install is out of reach.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    output = run(
        sys.executable,
        "-S",
        "-c",
        USE,
        site,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
    )
    assert output.split()[-2:] == ["0.25", "0.25"]
    assert (site / "bin" / "optgen").exists()
