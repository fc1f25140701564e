"""The programs behind `make test-gpu` and `make bench-gpu`, in very small rehearsals."""

import re
import sys

import pytest
import torch

from benchmarks import gpu as bench
from tests.gpu import run
from tests.support import ROOT

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="as Triton is")
CASES = """
import os, time, warnings, pytest
each = pytest.mark.parametrize("device", ["cpu", "cuda"])

@each
@pytest.mark.parametrize("n", range(2))
def test_passes(n, device): assert device == "cpu"
@each
def test_fails(device): assert device == "planted"
@each
def test_crashes(device): os._exit(9)
@each
def test_falls_back(device): warnings.warn("using the slower foreach")
@each
def test_lacks_a_package(device): import no_such_package
@each
def test_hangs(device): time.sleep(600)
def test_without_a_device(): assert False
"""


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """A function from a test file's text to the exit status and the report."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def rehearse(text, *arguments):
        file, report = tmp_path / "test_planted.py", tmp_path / "report.md"
        file.write_text(text)
        common = ["--rehearse", "--workers=1", f"--report={report}", f"--tests={file}"]
        return run.main([*common, "--minutes=2", *arguments]), report.read_text()

    return rehearse


@linux_only
def test_a_run_outlives_a_crash_and_reports_when_it_is_cut_short(
    rehearse, monkeypatch, tmp_path
):
    gather = run.Run.gather

    def until_it_hangs(self):
        gather(self)
        if self.outcomes()[5:6] == ["unfinished"]:
            self.options.minutes = 0

    monkeypatch.setattr(run.Run, "gather", until_it_hangs)
    status, report = rehearse(CASES)
    assert status == 1 and "No GPU" in report and torch.__version__ in report
    assert dict(re.findall(r"\| test_(\w+) \| (.*?) \|", report)) == {
        "passes": "1 passed, 1 not run",
        "fails": "1 failed",
        "crashes": "1 crashed",
        "falls_back": "1 failed",
        "lacks_a_package": "1 skipped",
        "hangs": "1 unfinished",
    }
    for cause in ("'planted'", "exited with 9", "no_such_package is not installed"):
        assert cause in report


@linux_only
@pytest.mark.wide
def test_only_a_whole_run_passes(rehearse):
    status, report = rehearse(CASES, "--workers=2", "-k", "test_passes")
    assert status == 0 and "2 cases" in report
    assert rehearse(CASES, "-k", "nothing")[0] == 1
    status, report = rehearse("a typo")
    assert status == 1 and "SyntaxError" in report


def test_the_tests_that_a_run_names_exist():
    for path, _, name in (each.partition("::") for each in run.TESTS):
        assert f"def {name}" in (ROOT / path).read_text()


def test_a_run_names_every_file_with_cuda_cases():
    asks_for_a_gpu = re.compile(r"def test_\w+\([^)]*triton_device|, DEVICES\)")
    files = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "tests").rglob("test_*.py")
        if asks_for_a_gpu.search(path.read_text(encoding="utf-8"))
    }
    assert files == {each.partition("::")[0] for each in run.TESTS}


def test_the_benchmark_outlives_a_failed_case(triton_on_cpu, tmp_path):
    report = tmp_path / "report.md"
    arguments = ["--rehearse", f"--report={report}", "--models=gpt2"]
    arguments += "--optimizers Shampoo SGD --settings capturable".split()
    assert bench.main([*arguments, "--implementations=native"]) == 1
    text = report.read_text()
    assert "No GPU" in text and "cannot be capturable" in text and "1 of 2" in text
    assert re.search(r"SGD \| capturable \| gpt2 \| native( \| [\d.]+%?){6} \|", text)
    assert bench.main([*arguments, "--minutes=0"]) == 1
    assert "0 of 2" in report.read_text()
