"""Windows' paths and permissions, with the platform's facts patched in."""

import ntpath
import os
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from optgen import package
from optgen.optim._runtime.native_c import building
from tests.compiler.helpers import PLAIN, first_step, imported, optgen, spec_file
from tests.devices.support import sample

GCC = r"C:\msys64\ucrt64\bin\gcc.exe"
CLANG = r"C:\Program Files\LLVM\bin\clang.exe"
OWN = r"C:\Users\O'Neil\gcc#2\gcc.exe"
SHARE = r"\\server\tools\gcc.exe"


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(building, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(os, "geteuid", raising=False)
    building._command.cache_clear()
    yield
    building._command.cache_clear()


@pytest.fixture
def installed(monkeypatch):
    def which(name, path):
        return name if name in (GCC, CLANG, OWN, SHARE) else None

    monkeypatch.setattr(building, "shutil", SimpleNamespace(which=which))


@pytest.mark.parametrize(
    "named, words",
    [
        (GCC, [GCC]),
        (CLANG, [CLANG]),
        (f'"{CLANG}" -m64', [CLANG, "-m64"]),
        (f"{OWN} -m64", [OWN, "-m64"]),
        (rf'{SHARE} -B"D:\my tools"', [SHARE, r"-BD:\my tools"]),
    ],
)
def test_paths_in_cc_and_flags_stay_whole(
    windows, installed, named, words, monkeypatch
):
    monkeypatch.setenv("CC", named)
    monkeypatch.setenv("OPTGEN_CFLAGS", r"-ID:\new\include")
    command = building.compiler_command()
    assert [*command[: len(words)], command[-1]] == [*words, r"-ID:\new\include"]


def test_elsewhere_a_backslash_still_escapes():
    assert building._words(r"my\ cc '-DX=a b' #") == ["my cc", "-DX=a b", "#"]


def test_the_cache_is_used_though_it_shows_as_open_to_all(
    windows, tmp_path, monkeypatch
):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("OPTGEN_CACHE_DIR", str(tmp_path))
    source = "int on_windows(void) { return 7; }"
    assert building.load_library(building.compiler_command(), source).on_windows() == 7
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("form", sample([["--plain"], []], ["--plain"]), ids=str)
def test_a_spec_and_its_package_on_two_drives(form, tmp_path, monkeypatch):
    spec, header = spec_file(tmp_path, PLAIN), tmp_path / "notice.txt"
    header.write_text("Ours.")
    out = tmp_path / f"other_drive_{len(form)}"

    def relpath(path, start):
        drives = ("D:" if x.is_relative_to(out) else "C:" for x in (path, start))
        return ntpath.relpath(*map(PureWindowsPath, drives, (path, start)))

    monkeypatch.setattr(
        package, "os", SimpleNamespace(path=SimpleNamespace(relpath=relpath))
    )
    words = ["generate", spec, "--out", out, "--header", header, "--only", "single"]
    assert optgen(*words, *form) == optgen(*words, *form, "--check") == 0
    text = (out / "trial.py").read_text()
    assert f"generate {spec.resolve()} --out ." in text
    assert f"--header {header.resolve()}" in text
    monkeypatch.syspath_prepend(tmp_path)
    assert first_step(imported(out).Plain) == pytest.approx(-0.2)
