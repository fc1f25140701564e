"""`optgen race`: what it prints, writes and exits with."""

import json
import sys
from pathlib import Path

import pytest

from optgen.cli import main
from optgen.cli.outputs import write_whole
from optgen.errors import OptgenError
from optgen.racing import plots
from optgen.racing.standings import standings
from tests.racing.support import TASK
from tests.racing.test_method import result
from tests.support import ROOT

DESCENT, EXPLODING, RAISING, INTERRUPTED = (
    f"tests.racing.support.{name}"
    for name in ("Descent", "Exploding", "Raising", "Interrupted")
)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])


def race(*arguments):
    return main(["race", "--task", TASK, "--seeds", "2", *arguments])


def verdicts(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    rows = json.loads(text, parse_constant=refuse)["results"]
    return {row["optimizer"]: row["verdict"] for row in rows}


def test_it_writes_a_table_json_and_a_picture(capsys):
    spec = str(ROOT / "examples" / "nesterov_adamw.py")
    assert race(spec, "adamw", EXPLODING, "--steps", "4", "--json", "race.json") == 0
    text = Path("race.json").read_text()
    assert verdicts(text)["AdamW"] == "baseline"
    assert verdicts(text)[EXPLODING] == "diverged"
    (adamw,) = (x for x in json.loads(text)["results"] if x["optimizer"] == "AdamW")
    assert adamw["state_bytes"] == 8 * 37 + 4 * 4
    assert adamw["finals"][0]["steps"] == [0, 1, 2, 3, 4]
    out, err = capsys.readouterr()
    assert f"{adamw['loss']:.3f} +- {adamw['spread']:.3f}" in out
    assert "until the final loss of AdamW" in out
    assert "%|" in err
    assert Path("race.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_loses_no_other_result(capsys):
    assert race(RAISING, "AdamW(beta=1)", DESCENT, "--json", "--no-plot") == 1
    out, err = capsys.readouterr()
    assert verdicts(out) == {
        DESCENT: "baseline",
        RAISING: "failed",
        "AdamW(beta=1)": "failed",
    }
    assert "RuntimeError: out of order" in out
    assert err.startswith("AdamW(beta=1) cannot start: TypeError")
    assert list(Path().iterdir()) == []


def test_ctrl_c_reports_those_that_have_finished(capsys):
    assert race(DESCENT, INTERRUPTED, "--json", "--no-plot") == 130
    assert verdicts(capsys.readouterr().out) == {DESCENT: "baseline"}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--json", "no/such/folder.json"], "cannot write no/such"),
        (["--plot", "picture.doc"], "cannot draw picture.doc"),
        (["--plot", "a.png", "--json", "a.png"], "both name a.png"),
        (["--seeds", "1"], "at least 2"),
    ],
)
def test_a_bad_flag_is_refused_before_the_wait(arguments, message, capsys):
    assert race(INTERRUPTED, *arguments) == 1
    assert message in capsys.readouterr().err


def test_matplotlib_is_needed_only_for_a_picture_that_was_asked_for(
    monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert race(INTERRUPTED, "--plot") == 1
    assert race(DESCENT) == 0
    assert "no picture: a plot needs matplotlib" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def half(path, content):
        path.write_text("ha")
        raise OSError(28, "No space left on device")

    Path("race.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OptgenError, match="No space left"):
        write_whole(Path("race.json"), b"half")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_a_crowd_is_ranked_and_its_names_stay_text():
    names = [r"_a $\b$", *(f"other{index}" for index in range(10))]
    rows = standings([result(name, 1 + i, 2 + i) for i, name in enumerate(names)])
    for row in rows:
        for run in row.result.sweep:
            run.losses = [9, 3]
    drawing = plots.picture(rows, "from $5 to 10% of $x_", "svg").decode()
    assert "<!-- from $5 to 10% of $x_ -->" in drawing
    # Once in the ranking, and once in the legend.
    assert [drawing.count(f"<!-- {names[i]} -->") for i in (0, -1)] == [2, 1]


@pytest.mark.wide
def test_a_race_that_no_one_finishes_still_has_a_picture():
    assert race(EXPLODING) == 0
    assert Path("race.png").exists()
