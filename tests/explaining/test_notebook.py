"""Specs in a real kernel and in a script: how they show, verify and report mistakes."""

import re
import subprocess
import sys
import traceback

import nbformat
import pytest
import torch
from nbclient import NotebookClient

from optgen import OptgenError, SpecError, State, optimizer, patch
from optgen.specs import SGD, cautious
from tests.compiler.helpers import PLAIN, load, optgen, spec_file
from tests.support import ROOT

QUICK = {"shapes": [(3, 2)], "steps": 2, "samples": 0}
WITH_HELPER = """
@optimizer
def Scaled(p, g, t, *, lr={}):
    p = p - lr * scale(g)

Scaled"""
FURTHER_CELLS = {
    "undefined helper": WITH_HELPER.format(0.1),
    "helper": "def scale(x):\n    return 2 * x\n\nScaled",
    "new helper": "def scale(x):\n    return 3 * x\n\nScaled.explain()",
    "new spec": WITH_HELPER.format(0.25),
    "against": f"Scaled.verify(against=torch.optim.SGD, **{QUICK})",
    "declaration": "x = 1\nState('m', shape='rows')",
    "warning": "@optimizer\ndef Idle(p, g, t, *, lr=1):\n    p = p - g\n\nIdle.build();",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Of the example's cells by their last lines, and of the further ones by name."""
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    own = [cell for cell in notebook.cells if cell.cell_type == "code"]
    tags = {"tags": ["raises-exception"]}
    further = [
        nbformat.v4.new_code_cell(x, metadata=tags) for x in FURTHER_CELLS.values()
    ]
    notebook.cells += further
    folder = str(tmp_path_factory.mktemp("kernel"))
    with pytest.MonkeyPatch.context() as patched:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patched.setenv(name, folder)
        NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    labels = [*(cell.source.splitlines()[-1] for cell in own), *FURTHER_CELLS]
    return {k: cell.outputs[-1] for k, cell in zip(labels, own + further, strict=True)}


def test_the_example_shows_verifies_and_trains(outputs):
    assert r"m_t \gets \beta_1 \, m_{t-1}" in outputs["Momentum"].data["text/latex"]
    explained = outputs["Momentum.explain(nesterov=True, weight_decay=0)"].data
    assert r"\lambda" not in explained["text/latex"]
    assert "state bytes per parameter: 8" in explained["text/latex"]
    assert explained["text/plain"].startswith("Momentum: ")
    source = outputs["Momentum.explain(defaults=True).latex"].data["text/plain"]
    assert source.startswith("\\begingroup\n")
    assert re.search(r"single .* ok\nPassed\.$", outputs["result"].data["text/plain"])
    assert r"u_t \odot g_t > 0" in outputs["agreeing"].data["text/latex"]
    trained = outputs["weights.detach().round(decimals=2)"].data["text/plain"]
    assert eval(trained, vars(torch)).tolist() == pytest.approx([1, 2, 3], abs=0.05)


def test_a_mistake_in_a_cell_shows_its_caret_and_no_frame(outputs):
    assert outputs["Slip.build()"].traceback == [
        "SpecError: Cell In[7]:3:20: `^` is not a power in Python; write `**`",
        "        p = p - lr * g ^ 3",
        "                       ^",
    ]
    assert outputs["declaration"].traceback[1:] == [
        "Cell In[13]:2: State('m', shape='rows')"
    ]
    assert "Cell In[14]:2:22: warning:" in outputs["warning"].text


def test_a_faulty_spec_shows_its_mistake_and_a_redefinition_shows_at_once(outputs):
    (shown,) = outputs["undefined helper"].data.values()
    assert shown.startswith("<spec Scaled>\nCell In[8]:3:18: `scale` is not defined")
    assert r"2 \, g_t" in outputs["helper"].data["text/latex"]
    assert r"3 \, g_t" in outputs["new helper"].data["text/latex"]
    assert r"\eta = 0.25" in outputs["new spec"].data["text/latex"]
    assert re.search("DISAGREES.*FAILED", outputs["against"].data["text/plain"], re.S)


SCRIPT = """
import sys
from optgen.specs import SOAP, cautious
assert SOAP._repr_latex_() and cautious._repr_latex_()
assert not {"torch", "jinja2"} & set(sys.modules)
from optgen import optimizer

@optimizer
def Slip(p, g, t, *, lr=0.1):
    p = p - lr * g^3

Slip.build()
"""


def test_a_script_shows_specs_without_torch_and_a_mistake_without_our_frames(tmp_path):
    path = spec_file(tmp_path, SCRIPT)
    done = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert re.findall(r'File "(.*)", line (\d+)', done.stderr) == [(str(path), "11")]
    assert done.stderr.endswith("    p = p - lr * g^3\n                      ^\n")


@pytest.mark.parametrize(
    "action",
    [
        lambda spec: spec.build(),
        lambda spec: spec.verify(),
        lambda spec: spec.explain(),
        lambda spec: spec.patched(3),
        lambda spec: optimizer(step="float"),
        lambda spec: patch(after="p")(3),
        lambda spec: State(""),
    ],
)
def test_no_way_in_leaves_our_frames(action, tmp_path):
    spec = load(tmp_path, PLAIN.replace("g**2", "shape(g)"))
    assert spec._repr_latex_() is None
    with pytest.raises(SpecError) as caught:
        action(spec)
    assert "optgen/" not in "".join(traceback.format_exception(caught.value)).replace(
        str(ROOT / "tests"), ""
    )


def test_a_bug_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("optgen.explaining.explanation.lower", lambda program: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        SGD.explain()
    assert "explanation.py" in [entry.path.name for entry in caught.traceback]


def test_verify_gives_the_commands_text_and_verdict(tmp_path, capsys):
    text = PLAIN.replace("eps=1e-8", "eps=1e-8, idle=1")
    spec = load(tmp_path, text)
    result = spec.verify(only=["single"], settings={"beta": 0.5}, strict=True, **QUICK)
    flags = "--only single --set beta=0.5 --shape 3x2 --steps 2 --samples 0".split()
    assert optgen("verify", tmp_path / "trial.py", *flags) == 0
    assert capsys.readouterr().out == f"{result}\n"
    assert not result.passed and not result and result.reports[0].passes()


@pytest.mark.wide
def test_a_patch_is_verified_inside_a_base():
    settings = {"momentum": 0, "weight_decay": 0, "nesterov": False, "dampening": 0}
    result = cautious.verify(SGD, only="single", settings=settings, **QUICK)
    assert result and "CautiousSGD" in str(result)
    with pytest.raises(OptgenError, match=r"write `cautious.verify\(base\)`"):
        cautious.verify()


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"only": "singel"}, "'singel' is not one of single, "),
        ({"only": []}, r"\[\] is not one of"),
        ({"shapes": (64, 32)}, r"64 is not a shape; give a list such as \[\(64, 32\)"),
        ({"shapes": [(0, 2)]}, "is not a shape"),
        ({"settings": "lr=1"}, "is not a dict"),
        ({"settings": {"momentun": 1}}, "did you mean `momentum`"),
        ({"steps": 0}, "steps: 0 is not a whole number above 0"),
        ({"against": SGD}, r"give `SGD.build\(\)`"),
        ({"against": 3}, "give a class or its dotted name"),
        ({"against": torch.optim.SGD, "plain": True}, "not both"),
    ],
)
def test_verify_names_a_bad_option(options, cause):
    with pytest.raises(OptgenError, match=cause):
        SGD.verify(**options)
