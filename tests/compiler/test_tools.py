"""What helps a spec's writer: verify, explain, list, build and inspect."""

import copy
import re

import pytest
import torch

from optgen.explaining.costs import costs
from optgen.specs import cautious
from tests.compiler.helpers import (
    PLAIN,
    load,
    optgen,
    spec_file,
)
from tests.support import (
    SPECS,
    algorithm,
    fed_step,
    inputs_for,
    make,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("update = g @ g", "fails when it runs"),
        ("assert lr < 0; update = g", "needs lr < 0"),
    ],
)
def test_verify_reports_a_spec_that_cannot_run(line, cause, tmp_path, capsys):
    path = spec_file(tmp_path, re.sub("update = .*", line, PLAIN))
    assert optgen("verify", path, "--only", "single") == 1
    error = capsys.readouterr().err
    assert error.startswith(f"{path}:7:1: ") and cause in error


def test_explain_counts_state_operations_and_passes(tmp_path, capsys):
    assert optgen("explain", spec_file(tmp_path, PLAIN)) == 0
    output = capsys.readouterr().out
    assert "    v = beta * v + (1 - beta) * g**2\n" in output
    assert "state bytes per parameter: 4\n" in output
    assert "per element: 9 (3 mul, 2 add, 1 div, 1 sqrt, 1 square, 1 sub)" in output
    assert "1 (reads 3, writes 2)" in output


def test_costs_follow_the_defaults_and_the_shapes():
    assert costs(algorithm("AdamW")).state_bytes == 8
    assert costs(algorithm("SGD")).state_bytes == 0
    assert costs(algorithm("Adafactor")).state_bytes == 4 * (1024 + 1024) / 1024**2
    assert costs(algorithm("Muon")).others["matmul"] == 5 * 3


def test_list_names_every_spec_and_the_patches(capsys):
    assert optgen("list") == 0
    assert {*SPECS, "cautious"} <= set(
        re.findall(r"^\w+", capsys.readouterr().out, re.M)
    )


def test_inspect_gives_each_value_and_the_first_that_is_not_finite(tmp_path):
    p = torch.zeros(2)
    p.grad = torch.tensor([4.0, 0.0])
    optimizer = load(tmp_path, PLAIN).build()([p], eps=0.0)
    report = optimizer.inspect(p)
    assert report["v"].tolist() == [4, 0] and report["update"][0] == 2
    assert report.first_nonfinite == "update = g / (sqrt(v) + eps)"
    assert not optimizer.state and not p.any()


@pytest.mark.parametrize("name", SPECS)
def test_inspect_foretells_the_step_and_changes_nothing(name):
    params = random_tensors(shapes_for(name, [(4, 4), (3, 5)]), dtype=torch.float64)
    optimizer = make(name, params, implementation="single")
    take_steps(optimizer, range(2))
    set_gradients(optimizer, 2)
    p = params[0]
    before = copy.deepcopy((p, optimizer.state_dict()["state"]))
    report = optimizer.inspect(p, **inputs_for(optimizer))
    torch.testing.assert_close(
        (p, optimizer.state_dict()["state"]), before, rtol=0, atol=0
    )
    fed_step(optimizer)
    torch.testing.assert_close(report.get("p", before[0]), p)
    assert report.first_nonfinite is None


def test_a_patched_spec_is_named_after_its_variable_or_else_its_patches():
    Careful = SPECS["SGD"].patched(cautious)
    assert Careful.name == "Careful"
    assert SPECS["SGD"].patched(cautious, name="Given").name == "Given"
    assert SPECS["SGD"].patched(cautious).name == "CautiousSGD"
