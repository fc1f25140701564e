"""`optgen bench`: what it reports, not how long anything takes."""

import json

import pytest
import torch

from optgen.cli import main
from optgen.measuring.memory import peak_bytes
from optgen.measuring.models import MODELS
from tests.support import ROOT

QUICK = ["--models", "mlp", "--only", "foreach,native"]


def test_it_writes_a_table_json_and_a_picture(tmp_path, capsys):
    report, picture = tmp_path / "bench.json", tmp_path / "bench.png"
    spec = ROOT / "examples" / "nesterov_adamw.py"
    assert (
        main(
            ["bench", str(spec), *QUICK, "--json", str(report), "--plot", str(picture)]
        )
        == 0
    )
    results = json.loads(report.read_text())["results"]
    assert [row["implementation"] for row in results] == ["foreach", "native"]
    assert {row["state_bytes"] for row in results} == {8 * 5699 + 4 * 6}
    assert results[0]["peak_bytes"] > results[1]["peak_bytes"]
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "NesterovAdamW  mlp    native" in capsys.readouterr().out


def test_a_spec_that_follows_torch_runs_beside_it_on_the_shapes_it_takes(capsys):
    assert main(["bench", "muon", *QUICK, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert (results[0]["implementation"], results[0]["ratio"]) == ("torch's default", 1)


@pytest.mark.parametrize(
    "flags", [["--json", "no/such/folder.json"], ["--plot", "picture.doc"]]
)
def test_a_bad_output_is_refused_before_the_wait(flags, capsys):
    assert main(["bench", "sgd", *flags]) == 1
    assert flags[1] in capsys.readouterr().err


def test_peak_memory_is_the_most_held_at_once():
    def work():
        for _ in range(3):
            torch.empty(1000) + torch.empty(1000)

    assert peak_bytes(work) == 12_000


def test_the_models_have_their_published_sizes():
    sizes = {
        name: sum(torch.Size(shape).numel() for shape in MODELS[name])
        for name in ("resnet50", "gpt2")
    }
    assert sizes == {"resnet50": 25_557_032, "gpt2": 124_439_808}
