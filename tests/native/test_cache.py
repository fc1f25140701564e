"""Building C on first use: compilers, the cache, and what can go wrong with both."""

import multiprocessing
import os
import shutil
import stat
import subprocess
import sys
import warnings

import pytest
import torch

from optgen.optim._runtime.core import choosing
from optgen.optim._runtime.native_c import building
from optgen.optim._runtime.native_c.building import (
    BuildError,
    compiler_command,
    load_library,
)
from tests.support import SPECS, fresh_class, make, random_tensors, take_steps

SOURCE = "int answer(void) { return 42; }"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTGEN_CACHE_DIR", str(tmp_path / "cache"))
    load_library.cache_clear()
    yield tmp_path / "cache"
    load_library.cache_clear()


def answer():
    load_library.cache_clear()
    return load_library(compiler_command(), SOURCE).answer()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_the_cache_is_private_and_spares_the_second_build(cache, monkeypatch):
    assert answer() == 42
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    monkeypatch.setattr(building, "_compile", None)
    assert answer() == 42


def test_the_key_holds_source_compiler_flags_and_cpu(cache, monkeypatch, tmp_path):
    answer()
    load_library(compiler_command(), SOURCE + "\n")
    monkeypatch.setenv("OPTGEN_CFLAGS", "-O1")
    answer()
    monkeypatch.setenv("CC", script(tmp_path / "cc", 'exec cc "$@"'))
    answer()
    monkeypatch.setattr(building, "cpu_identity", lambda: "another CPU")
    answer()
    assert len(list(cache.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:900] + b"x" * 50 + b[950:],
    ],
)
def test_a_corrupt_entry_is_built_again(cache, damage):
    answer()
    (entry,) = cache.iterdir()
    content = entry.read_bytes()
    entry.unlink()  # The loaded library keeps its own inode.
    entry.write_bytes(damage(content))
    assert answer() == 42
    assert entry.read_bytes() == content


def test_a_killed_build_leaves_nothing_to_trip_over(cache, monkeypatch, tmp_path):
    flag = tmp_path / "die"
    flag.touch()
    dying = f'cc "$@" || exit\nif [ -e {flag} ]; then kill -9 $$; fi'
    monkeypatch.setenv("CC", script(tmp_path / "cc", dying))
    with pytest.raises(BuildError, match="failed"):
        answer()
    assert not list(cache.iterdir())
    flag.unlink()
    assert answer() == 42


def test_a_home_that_cannot_be_written_still_works(cache, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    monkeypatch.delenv("OPTGEN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    assert answer() == 42


def test_a_folder_that_others_can_write_to_is_not_used(cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert answer() == 42
    assert not list(cache.iterdir())


def test_many_processes_can_start_at_once(cache):
    code = f"import runpy; m = runpy.run_path({building.__file__!r}); print(m['load_library'](m['compiler_command'](), {SOURCE!r}).answer())"
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True
        )
        for _ in range(6)
    ]
    assert [run.communicate(timeout=120)[0] for run in runs] == ["42\n"] * 6
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_default_says_so_once_and_the_name_raises(
    compiler, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(choosing, "_reported_obstacles", set())
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for _ in range(2):
            optimizer = make("AdamW", random_tensors([(5,)]))
            take_steps(optimizer, range(3))
    assert [str(w.message).partition(":")[0] for w in told] == [
        "using the slower foreach implementation"
    ]
    assert [route.implementation for route in optimizer.routes().values()] == [
        "foreach"
    ]

    (p,) = random_tensors([(5,)])
    named = make("AdamW", [p], implementation="native")
    with pytest.raises(RuntimeError, match="C compiler"):
        take_steps(named, range(1))
    assert torch.equal(p, random_tensors([(5,)])[0]) and not named.state


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_gcc_and_clang_agree_with_foreach_and_need_no_openmp(
    compiler, monkeypatch, tmp_path
):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    refusing = f'case "$*" in *openmp*) exit 1;; esac\nexec {compiler} -Werror "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "cc", refusing))
    results = []
    for implementation in ("native", "foreach"):
        results.append(random_tensors([(300, 250), (7,)]))
        take_steps(
            fresh_class(SPECS["Adafactor"])(results[-1], implementation=implementation),
            range(3),
        )
    torch.testing.assert_close(*results)


def _step_in_child(optimizer, params, expected):
    optimizer.step()
    os._exit(int(not (params[0].numpy() == expected).all()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_step_survives_a_fork(two_threads):
    twins = [random_tensors([(400_000,)]) for _ in range(2)]
    parent, twin = (make("AdamW", params) for params in twins)
    take_steps(parent, range(3))
    take_steps(twin, range(3))
    twin.step()
    child = multiprocessing.get_context("fork").Process(
        target=_step_in_child, args=(parent, twins[0], twins[1][0].numpy())
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
