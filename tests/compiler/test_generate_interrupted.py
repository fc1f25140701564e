"""`optgen generate` in real processes that run side by side, or are stopped or killed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from optgen.output import folder, locking
from tests.compiler.helpers import PLAIN, optgen, spec_file
from tests.support import ROOT

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="the driver forks")
# Each run has read the folder before either writes, unless a lock keeps them apart.
SLOW_TO_WRITE = """
import sys, time
from optgen.cli import main
from optgen.output import folder

write = folder.write
folder.write = lambda *arguments: time.sleep(1) or write(*arguments)
print("ready", flush=True)
input()
sys.exit(main(sys.argv[1:]))
"""


def tree(path):
    """Folders and hidden files count too."""
    return {
        p.relative_to(path).as_posix(): p.read_bytes() if p.is_file() else None
        for p in path.rglob("*")
    }


def named_spec(tmp_path, name):
    return spec_file(tmp_path, PLAIN.replace("Plain", name), f"{name.lower()}.py")


def test_runs_at_once_export_every_class(tmp_path):
    specs = [named_spec(tmp_path, name) for name in ("First", "Second")]
    out, expected = tmp_path / "a" / "out", tmp_path / "b" / "out"
    # The second run reaches the folder by another path.
    spellings = out, os.path.relpath(out, ROOT)
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", SLOW_TO_WRITE, "generate", spec, "--out", path],
            cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )
        for spec, path in zip(specs, spellings, strict=True)
    ]  # fmt: skip
    assert [run.stdout.readline() for run in runs] == ["ready\n", "ready\n"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda run: run.communicate("\n", timeout=300), runs))
    assert [run.returncode for run in runs] == [0, 0]
    assert optgen("generate", *specs, "--out", expected) == 0
    assert tree(out) == tree(expected)
    assert all(
        name in (out / "__init__.py").read_text() for name in ("First", "Second")
    )


class Update:
    """A run that changes one module, adds another, and deletes a stale support file."""

    def __init__(self, home):
        self.specs = [named_spec(home, name) for name in ("First", "Second")]
        self.before, after = home / "before" / "out", home / "after" / "out"
        assert optgen("generate", self.specs[0], "--out", self.before) == 0
        runtime = self.before / "_runtime"
        shutil.copy(runtime / "optimizer.py", runtime / "obsolete.py")
        (self.before / "notes.txt").write_text("mine")
        self.specs[0].write_text(self.specs[0].read_text().replace("0.75", "0.5"))
        shutil.copytree(self.before, after)
        assert optgen("generate", *self.specs, "--out", after) == 0
        self.old, self.new = tree(self.before), tree(after)

    def stopped(self, name, mode):
        """The folders of the runs that the signal ended."""
        # At the depth of the others, as each file names its spec by a relative path.
        prefix = self.before.parent.with_name(f"{name}-{mode}")
        done = subprocess.run(
            [sys.executable, "-m", "tests.compiler.stopped_generate", name, mode]
            + [self.before, prefix, *self.specs],
            cwd=ROOT, capture_output=True, text=True, timeout=600,
        )  # fmt: skip
        assert done.returncode == 0, done.stderr
        *codes, last = json.loads(done.stdout)
        assert last == (1 if mode == "failing" else 0), done.stderr
        assert len(codes) > 8 and set(codes) == {-getattr(signal, name)}
        return [Path(f"{prefix}-{index}", "out") for index in range(len(codes))]


@pytest.fixture(scope="module")
def update(tmp_path_factory):
    return Update(tmp_path_factory.mktemp("update"))


@needs_fork
@pytest.mark.parametrize(
    "name, mode",
    [("SIGINT", "again"), ("SIGTERM", "once"), ("SIGINT", "failing"), ("SIGTERM", "failing")],
)  # fmt: skip
@pytest.mark.one_in(4)
def test_a_signal_at_any_point_leaves_the_old_folder_or_the_new(update, name, mode):
    trees = [tree(out) for out in update.stopped(name, mode)]
    whole = [update.old] if mode == "failing" else [update.old, update.new]
    assert [index for index, found in enumerate(trees) if found not in whole] == []
    assert all(each in trees for each in whole)


@needs_fork
@pytest.mark.parametrize("mode", ["once", "failing"])
@pytest.mark.one_in(2)
def test_the_next_run_mends_what_a_killed_one_left(update, mode):
    folders = update.stopped("SIGKILL", mode)
    for out in folders:
        assert set(update.old) & set(update.new) <= set(tree(out))
    half_made = next(out for out in folders if (out / "second.py").exists())
    left = tree(half_made)
    assert optgen("generate", *update.specs, "--out", half_made, "--check") == 1
    assert tree(half_made) == left
    assert optgen("generate", *update.specs, "--out", half_made) == 0
    assert tree(half_made) == update.new
    for out in folders:
        with folder.claimed(out):
            assert tree(out) in (update.old, update.new)


def test_a_failed_roll_back_loses_nothing_and_spares_later_edits(
    update, tmp_path, monkeypatch, capsys
):
    out = shutil.copytree(update.before, tmp_path / "run" / "out")
    replace = os.replace

    def failing(source, target):
        if target.name == "__init__.py" or source.suffix == ".old":
            raise PermissionError(13, "Permission denied")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        assert optgen("generate", *update.specs, "--out", out) == 1
    assert "the next run puts them back" in capsys.readouterr().err
    (out / "first.py").write_bytes(b"mine = 1")
    with folder.claimed(out):
        assert tree(out) == update.old | {"first.py": b"mine = 1"}


def test_a_failed_first_run_leaves_no_folder(update, tmp_path, monkeypatch):
    replace = os.replace

    def interrupted(source, target):
        replace(source, target)
        if target.name == "rule.py":
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        optgen("generate", update.specs[0], "--out", tmp_path / "a" / "b")
    assert tree(tmp_path) == {}


def test_only_writing_needs_a_place_for_the_lock(update, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(locking.tempfile, "tempdir", str(tmp_path / "missing"))
    assert (
        optgen("generate", update.specs[0], "--out", tmp_path / "out", "--check") == 1
    )
    assert "stale" in capsys.readouterr().out
    assert optgen("generate", update.specs[0], "--out", tmp_path / "out") == 1
    assert "cannot take the lock" in capsys.readouterr().err
    assert tree(tmp_path) == {}
