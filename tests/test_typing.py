"""What mypy and pyright make of code that uses the optimizers."""

import json
import re
import subprocess
import sys
import typing

import pytest

import optgen.optim
from tests.support import ROOT
from tests.test_docs import BLOCK, PAGES

AS_IN_A_NOTEBOOK = ["--allow-redefinition", "--disable-error-code=no-redef"]
"""A page's examples are joined into one script, and may each use a name anew."""
MISSPELT = """
import torch
from optgen.optim import AdamW

AdamW([torch.zeros(1)], rounding="kahn")
AdamW([torch.zeros(1)], implementation="fast")
"""


def test_the_choices_are_literal_types():
    hints = typing.get_type_hints(optgen.optim.AdamW.__init__)
    assert "kahan" in typing.get_args(hints["rounding"])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """optgen as an install lays it out, beside a script for each page of the docs."""
    folder = tmp_path_factory.mktemp("typed")
    site = folder / "site" / "optgen"
    site.mkdir(parents=True)
    homes = {path.name: path for path in (ROOT / "optgen").iterdir()}
    homes |= {"optim": ROOT / "generated", "specs": ROOT / "specs"}
    for name, path in homes.items():
        (site / name).symlink_to(path)
    for page in PAGES:
        blocks = [x for kind, x in BLOCK.findall(page.read_text()) if kind == "python"]
        script = "\n".join(x for x in blocks if not x.startswith("# file:"))
        (folder / f"{page.stem.replace('-', '_')}_page.py").write_text(script)
    (folder / "misspelt.py").write_text(MISSPELT)
    # Some pages import what they have just generated, and torch exports too few names.
    settings = dict.fromkeys(
        ["reportMissingImports", "reportPrivateImportUsage"], False
    )
    settings["extraPaths"] = ["site"]
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.wide
@pytest.mark.parametrize(
    "command",
    [
        [
            "mypy",
            "--ignore-missing-imports",
            "--follow-imports=silent",
            *AS_IN_A_NOTEBOOK,
        ],
        ["pyright", "--pythonpath", sys.executable],
    ],
    ids=lambda command: command[0],
)
def test_the_docs_examples_pass_and_a_misspelt_choice_does_not(command, project):
    done = subprocess.run(
        [sys.executable, "-m", *command, *sorted(x.name for x in project.glob("*.py"))],
        cwd=project,
        env={"MYPYPATH": "site", "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
        capture_output=True,
        text=True,
    )
    errors = re.findall(r"(\w+\.py):(\d+):.* error", done.stdout)
    assert errors == [("misspelt.py", "5"), ("misspelt.py", "6")], done.stdout
