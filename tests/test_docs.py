"""Runs the examples in the README, the docs and `examples/`."""

import re
import runpy
import shlex
import sys
import types

import pytest

from optgen.cli import main
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty folder to work and import in, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_examples_run_in_order(page, workplace, monkeypatch):
    script = types.ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for index, (language, text) in enumerate(BLOCK.findall(page.read_text())):
        if language == "console":
            for command in re.findall(r"^\$ optgen (.*)$", text, re.MULTILINE):
                assert main(shlex.split(command, comments=True)) == 0, command
            continue
        named = re.match(r"# file: (\S+)", text)
        path = workplace / (named[1] if named else f"block_{index}.txt")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        if not named:
            exec(compile(text, str(path), "exec"), vars(script))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.inductor
def test_a_network_trains_to_torchs_loss_with_fused(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["train_spirals.py"])
    runpy.run_path(str(ROOT / "examples" / "train_spirals.py"), run_name="__main__")
    theirs, ours, own = (
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()
    )
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert max(theirs, own) < 0.1
