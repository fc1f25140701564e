"""The last release, taken from git's history."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.released import produce
from tests.support import ROOT

RELEASE = "7f99c5b"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Its docs and examples, and its package as an install lays it out."""
    source = tmp_path_factory.mktemp("release")
    archive = source / "release.tar"
    paths = ["optgen", "specs", "generated", "README.md", "docs", "examples"]
    subprocess.run(
        ["git", "archive", "-o", archive, RELEASE, *paths], cwd=ROOT, check=True
    )
    shutil.unpack_archive(archive, source, filter="data")
    (source / "generated").rename(source / "optgen" / "optim")
    (source / "specs").rename(source / "optgen" / "specs")
    return source


def _made_by(release, folder, job):
    subprocess.run(
        [sys.executable, "-B", "-P", produce.__file__, release, folder, job.__name__],
        env=os.environ | {"PYTHONPATH": str(release)},
        check=True,
    )
    return folder


@pytest.fixture(scope="session")
def made(release, tmp_path_factory):
    """A folder of what the release stored."""
    return _made_by(release, tmp_path_factory.mktemp("made"), produce.produce)


@pytest.fixture(scope="session")
def made_wide(release, tmp_path_factory):
    return _made_by(release, tmp_path_factory.mktemp("wide"), produce.produce_wide)
