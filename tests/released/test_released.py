"""What was written against a release, or stored by it, still works. The release is
taken from git's history."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import optgen.optim
from optgen.compiler import analyse
from optgen.targets import resolve
from tests.compiler.helpers import optgen as command
from tests.released import produce
from tests.support import ROOT

RELEASE = "7f99c5b"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's source, as an install lays it out, and a folder of what it made."""
    source, made = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("made")
    archive = source / "release.tar"
    folders = ["optgen", "specs", "generated"]
    subprocess.run(
        ["git", "archive", "-o", archive, RELEASE, *folders], cwd=ROOT, check=True
    )
    shutil.unpack_archive(archive, source, filter="data")
    (source / "generated").rename(source / "optgen" / "optim")
    (source / "specs").rename(source / "optgen" / "specs")
    subprocess.run(
        [sys.executable, "-P", produce.__file__, source, made],
        env=os.environ | {"PYTHONPATH": str(source)},
        check=True,
    )
    return source / "optgen", made


def assert_continues(optimizer, made, label):
    later = torch.load(made / f"{label}.later")
    torch.testing.assert_close(
        produce.advance(optimizer, range(2, 4)), later, rtol=0, atol=0, msg=label
    )


def released_names(made):
    labels = [path.stem for path in made.glob("*.checkpoint")]
    return [label for label in labels if " " not in label]


def test_its_checkpoints_continue(release):
    _, made = release
    assert len(released_names(made)) == 38
    for label, name, arguments in produce.runs(released_names(made)):
        params, saved = torch.load(made / f"{label}.checkpoint")
        optimizer = produce.start(optgen.optim.OPTIMIZERS[name], **arguments)
        torch._foreach_copy_(optimizer.param_groups[0]["params"], params)
        optimizer.load_state_dict(saved)
        assert_continues(optimizer, made, label)


def test_its_pickled_optimizers_open_and_step(release):
    _, made = release
    paths = sorted(made.glob("*.pickle"))
    assert sum("built" in path.name for path in paths) == len(produce.BUILT)
    for path in paths:
        assert_continues(torch.load(path, weights_only=False), made, path.stem)


def test_its_names_and_arguments_are_still_there(release):
    then, now = torch.load(release[1] / "inventory"), produce.inventory()
    assert (
        "optgen.specs.muon.orthogonalized" in then and "optgen.optim.SGD.routes" in then
    )
    for name, arguments in then.items():
        assert name in now
        by_position = [each for each in arguments if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(by_position)] == by_position, name
        assert set(arguments) <= set(now[name]), name


def test_its_specs_compile_with_no_warning_and_step_as_they_did(release):
    package, made = release
    specs = [spec for file in resolve([str(package / "specs")]) for spec in file.specs]
    assert len(specs) == 38
    assert [str(each) for spec in specs for each in analyse(spec).warnings] == []
    for spec in (spec for spec in specs if spec.name in (*produce.BUILT, "Muon")):
        optimizer = produce.start(spec.build())
        produce.advance(optimizer, range(2))
        assert_continues(optimizer, made, spec.name)


def test_generate_upgrades_its_folder_and_leaves_no_stale_file(release, tmp_path):
    old, new = release[1] / "vendored", tmp_path / "vendored"
    for folder in (old, new):
        assert command("generate", "lion", "--out", folder) == 0
    files = [
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (old, new)
    ]
    assert files[0] == files[1]
