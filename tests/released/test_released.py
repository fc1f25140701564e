"""What was written against a release, or stored by it, still works."""

import argparse
import importlib
import io
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import optgen.optim
from optgen.cli import main
from optgen.compiler import analyse
from optgen.language.program import REQUIRED
from optgen.targets import resolve
from tests import test_docs
from tests.compiler.helpers import load
from tests.released import produce

workplace = test_docs.workplace

COMMAND_LINES = [
    "generate a b --out DIR --header FILE --single-file --only single,foreach --force",
    "generate a --out DIR --check",
    "verify a b --only single,foreach,fused,native --samples 2 --seed 1 --compile-all",
    "explain a b --latex",
    "explain a --markdown",
    "list",
    "bench a b --only native --models mlp,lora,resnet50,gpt2 --json FILE --plot FILE",
    "bench a --json --plot --dtype float64 --device cuda",
    *(f"bench a --dtype {x} --device cpu" for x in ("float32", "bfloat16", "float16")),
]
PAGES = "commands distributed from-torch language memory patches peers performance trainers tutorial".split()
QUICK_PAGES = ("from-torch", "language")


CORRECTED = {"Shampoo": 1e-4, "Muon": 1e-4, "FlatMuon": 1e-4}
"""Specs whose equations have been corrected since, with how far that moves a weight:
a hundredth of one step. Shampoo's floor under its eigenvalues now follows their size.
Muon's single and foreach no longer round lr times the update to bfloat16; nor does torch."""


def assert_continues(optimizer, folder, label):
    later = torch.load(folder / f"{label}.later")
    members = getattr(optimizer, "optimizers", {"": optimizer}).values()
    limit = max(CORRECTED.get(type(each).__name__, 0) for each in members)
    torch.testing.assert_close(
        produce.advance(optimizer, range(2, 4)), later, rtol=0, atol=limit, msg=label
    )


def opened(folder, label):
    return torch.load(folder / f"{label}.pickle", weights_only=False)


def assert_opens_whole(folder, label):
    """It holds what was saved, steps on, and does so too once it is pickled again."""
    optimizer, again = opened(folder, label), io.BytesIO()
    _, saved = torch.load(folder / f"{label}.checkpoint")
    now = torch.optim.Optimizer.state_dict(optimizer)  # The live entries and groups.
    torch.testing.assert_close(now["state"], saved["state"], rtol=0, atol=0)
    assert now["param_groups"] == saved["param_groups"]
    torch.save(optimizer, again)
    again.seek(0)
    twin = torch.load(again, weights_only=False)
    assert type(twin) is type(optimizer)
    twin.load_state_dict(saved)
    for each in (optimizer, twin):
        assert_continues(each, folder, label)
    return optimizer


def released_names(made):
    labels = [path.stem for path in (made / "catalogue").glob("*.checkpoint")]
    return [label for label in labels if " " not in label]


def test_its_checkpoints_continue(made):
    assert len(released_names(made)) == 38
    for label, name, arguments in produce.runs(released_names(made)):
        params, saved = torch.load(made / "catalogue" / f"{label}.checkpoint")
        optimizer = produce.start(optgen.optim.OPTIMIZERS[name], **arguments)
        torch._foreach_copy_(optimizer.param_groups[0]["params"], params)
        optimizer.load_state_dict(saved)
        assert_continues(optimizer, made / "catalogue", label)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("label, name, arguments", list(produce.distributed_runs()))
def test_its_distributed_checkpoints_continue(made, label, name, arguments, tmp_path):
    """With int8 states, by way of the migration that the error names."""

    def loaded(folder):
        optimizer = produce.start(optgen.optim.OPTIMIZERS[name], **arguments)
        model = produce.as_model(optimizer)
        weights, states = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": states}, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=states
        )
        return optimizer

    folder = made / "distributed" / label
    command = ["migrate", str(folder), str(tmp_path / "new")]
    if "state_dtype" in arguments:
        with pytest.raises(
            (dcp.CheckpointException, ValueError), match="optgen migrate"
        ):
            loaded(folder)
        assert main(command) == 0
        folder = tmp_path / "new"
    assert main(command) == 1  # There is nothing to convert, or the folder is taken.
    optimizer, expected = loaded(folder), loaded(folder)
    expected.load_state_dict(torch.load(folder / "whole.pt"))
    found, wanted = (each.state_dict()["state"] for each in (optimizer, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    if label != "widened":
        assert_continues(optimizer, made / "catalogue", label)


def test_its_int8_pickle_saves_in_todays_form(made):
    saved = opened(made / "catalogue", "low memory").state_dict()
    _, old = torch.load(made / "catalogue" / "low memory.checkpoint")
    assert saved["param_groups"][0]["state_dtype"] == "int8"
    (codes,) = saved["state"][0]["exp_avg"].values()
    assert torch.equal(codes, old["state"][0]["exp_avg"])


def test_its_pickled_optimizers_open_and_step(made):
    for label, name, _ in produce.runs(released_names(made)):
        optimizer = assert_opens_whole(made / "catalogue", label)
        assert type(optimizer) is optgen.optim.OPTIMIZERS[name]


def test_its_pickles_of_built_classes_open_and_step(made):
    for label in (*produce.BUILT, *produce.SETTINGS):
        optimizer = assert_opens_whole(made / "built", label)
        routes = {route.implementation for route in optimizer.routes().values()}
        assert routes == {label if label in produce.IMPLEMENTATIONS else "single"}


@pytest.mark.wide
@pytest.mark.parametrize("name", produce.BUILT)
def test_its_pickles_of_built_classes_open_with_every_setting(made_wide, name):
    for label in produce.WIDE_SETTINGS:
        assert_opens_whole(made_wide, f"{name} {label}")


@pytest.mark.wide
@pytest.mark.inductor
def test_inductor_compiles_its_pickle_of_a_built_class(made):
    optimizer = opened(made / "built", "fused")
    later = torch.load(made / "built" / "fused.later")
    torch.testing.assert_close(produce.advance(optimizer, range(2, 4)), later)


def test_a_pickled_docstring_stays_text(made):
    optimizer = assert_opens_whole(made, "documented")
    assert "from optgen.runtime.rule import Rule" in type(optimizer).__doc__


@pytest.mark.parametrize("members", ["catalogue", "built"])
def test_its_pickled_combined_opens_and_steps(made, members):
    optimizer = assert_opens_whole(made / "combined", members)
    assert type(optimizer) is optgen.optim.Combined
    assert list(optimizer.optimizers) == ["SOAP", "AdamW"]


def test_its_names_and_arguments_are_still_there(made):
    then, now = torch.load(made / "inventory"), produce.inventory()
    empty = repr(REQUIRED)
    assert (
        "optgen.specs.muon.orthogonalized" in then and "optgen.optim.SGD.routes" in then
    )
    for name, arguments in then.items():
        assert name in now
        # An argument that was required may have gained a default.
        required = {each[0] for each in arguments if each[2] == empty}
        today = [(*x[:2], empty) if x[0] in required else x for x in now[name]]
        by_position = [each for each in arguments if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert today[: len(by_position)] == by_position, name
        assert set(arguments) <= set(today), name


def test_its_specs_compile_with_no_warning_and_step_as_they_did(release, made):
    files = resolve([str(release / "optgen" / "specs")])
    specs = [spec for file in files for spec in file.specs]
    assert len(specs) == 38
    assert [str(each) for spec in specs for each in analyse(spec).warnings] == []
    for spec in (spec for spec in specs if spec.name in (*produce.BUILT, "Muon")):
        optimizer = produce.start(spec.build())
        produce.advance(optimizer, range(2))
        assert_continues(optimizer, made / "catalogue", spec.name)


def upgraded(made, workplace, name):
    """The package that the release generated, once today's has written over it."""
    old, new = shutil.copytree(made / name, workplace / name), workplace / "new" / name
    for folder in (old, new):
        produce.generate(folder, name)
    files = [
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (old, new)
    ]
    assert files[0] == files[1]
    assert not any({"frozen", "v1"} & set(path.parts) for path in files[0])
    return importlib.import_module(name)


def test_generate_upgrades_its_folder_whose_pickles_then_open(made, workplace):
    package = upgraded(made, workplace, "vendored_package")
    assert type(assert_opens_whole(made, "vendored_package")) is package.Lion
    assert type(assert_opens_whole(made, "vendored_combined")) is package.Combined


@pytest.mark.wide
def test_generate_upgrades_its_single_files_whose_pickles_then_open(
    made_wide, workplace
):
    package = upgraded(made_wide, workplace, "vendored_files")
    assert type(assert_opens_whole(made_wide, "vendored_files")) is package.Lion


def test_its_flags_still_parse(made):
    class Parsed(Exception):
        """Stops the command before it runs."""

    def parse_and_stop(parser, words, parse=argparse.ArgumentParser.parse_args):
        parse(parser, words)
        raise Parsed

    tried = {command: set() for command in produce.COMMANDS}
    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        for words in map(str.split, COMMAND_LINES):
            with pytest.raises(Parsed):
                main(words)
            tried[words[0]] |= {word for word in words if word.startswith("--")}
    assert tried == torch.load(made / "flags")
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])


def test_all_its_pages_with_examples_are_run(release):
    pages = (release / "docs").glob("*.md")
    found = [page.stem for page in pages if test_docs.BLOCK.search(page.read_text())]
    assert sorted(found) == PAGES


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.wide),
        *(
            pytest.param(
                f"docs/{name}.md", marks=() if name in QUICK_PAGES else pytest.mark.wide
            )
            for name in PAGES
        ),
    ],
)
def test_its_documented_examples_run(release, page, workplace, monkeypatch):
    test_docs.test_a_pages_examples_run_in_order(release / page, workplace, monkeypatch)


@pytest.mark.wide
@pytest.mark.parametrize(
    "line",
    [
        "train_spirals.py",
        "with_accelerate.py out --optimizer Muon",
        "with_lightning.py out --optimizer AdamWScheduleFree",
        "with_transformers.py out",
        "finetune_distilgpt2.py --steps 2 --batch-size 1",
    ],
)
def test_its_example_scripts_run(release, line, tmp_path):
    script, *arguments = line.split()
    done = subprocess.run(
        [sys.executable, release / "examples" / script, *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("direction", ["g", "g @ (g.T @ g)"])
def test_a_hyperparameter_may_have_the_name_of_a_later_keyword(direction, tmp_path):
    text = f"""
    @optimizer
    def Trial(p, g, t, *, lr=0.5, replica_group=2):
        p = p - lr * replica_group * ({direction})
    """
    p = torch.zeros(2, 2)
    p.grad = torch.eye(2)
    load(tmp_path, text).build()([p], replica_group=3).step()
    assert torch.equal(p, -1.5 * torch.eye(2))
