"""Runs the CUDA cases in parallel until a deadline, and keeps a report up to date.

It needs no pytest plugin. Arguments that it does not know go to pytest.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

from benchmarks.gpu_report import heading

ROOT = Path(__file__).parent.parent.parent
TESTS = [
    "tests/gpu/test_cuda.py",
    "tests/test_agreement.py::test_fused_agrees_when_inductor_compiles_it",
    "tests/gpu/test_triton.py",
    "tests/gpu/test_patched_kernels.py",
    "tests/compiler/test_moves.py::test_compiled_kernels_move_old_values",
]
"""The most telling first."""
PYTEST = [
    *("-p", "tests.gpu.worker", "-p", "tests.gpu.bare", "-p", "no:cacheprovider"),
    *("--import-mode=append", "--tb=short", "-q"),
    # A fallback would pass a case without running what it is about.
    *("-W", "error:using the slower", "-W", "error:a fused kernel runs uncompiled"),
]
ENVIRONMENT = {
    "OPTGEN_WIDE": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
FAILURES_IN_FULL, FAILURE_LENGTH = 40, 3000


class Run:
    def __init__(self, options, pytest_arguments, folder):
        self.options, self.folder, self.start = options, folder, time.monotonic()
        self.heading = heading("test-gpu", options.device)
        self.command = [sys.executable, "-P", "-m", "pytest", *PYTEST, *options.tests]
        self.command += [f"--shared-folder={folder}", f"--cases-on={options.device}"]
        self.command += pytest_arguments
        required = {"OPTGEN_REQUIRE_GPU": "1"} if options.device == "cuda" else {}
        self.environment = os.environ | ENVIRONMENT | required
        self.workers, self.cases, self.results, self.trouble = [], [], {}, ""

    def add_worker(self):
        log = tempfile.TemporaryFile("w+", errors="replace", dir=self.folder)
        process = subprocess.Popen(
            self.command,
            cwd=ROOT,
            env=self.environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        self.workers.append((process, log))

    def open_claims(self):
        """By case, the process that has taken it and not finished it."""
        claims = {int(path.stem): path for path in self.folder.glob("*.taken")}
        return {n: x.read_text() for n, x in claims.items() if n not in self.results}

    def gather(self):
        """Reads new outcomes, and replaces the workers that have died at a case."""
        ended = [each for each in self.workers if each[0].poll() is not None]
        if not self.cases and (listing := self.folder / "cases.json").exists():
            self.cases = json.loads(listing.read_text())
        for path in self.folder.glob("*.done"):
            if int(path.stem) not in self.results:
                self.results[int(path.stem)] = json.loads(path.read_text())
        for process, log in ended:
            self.workers.remove((process, log))
            with log:
                log.seek(0)
                text = f"{log.read()}\nThe worker exited with {process.returncode}."
            for number, owner in self.open_claims().items():
                if owner == str(process.pid):
                    crash = {"outcome": "crashed", "seconds": 0, "text": text}
                    self.results[number] = crash
            owners = [path.read_text() for path in self.folder.glob("*.taken")]
            if len(owners) < len(self.cases) and str(process.pid) in owners:
                self.add_worker()
            elif len(owners) < max(len(self.cases), 1):
                self.trouble = text

    def stop(self):
        for process, log in self.workers:
            with contextlib.suppress(ProcessLookupError), log:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def outcomes(self):
        begun = dict.fromkeys(self.open_claims(), "unfinished")
        known = begun | {n: result["outcome"] for n, result in self.results.items()}
        return [known.get(number, "not run") for number in range(len(self.cases))]

    def summary(self):
        taken = time.monotonic() - self.start
        return (
            f"{len(self.cases)} cases after {taken:.0f} s with {self.options.workers} "
            f"workers: {_counted(self.outcomes())}."
        )

    def write_report(self):
        by_test, seconds, notes, failures = defaultdict(list), Counter(), [], []
        outcomes = zip(self.cases, self.outcomes(), strict=True)
        for number, (case, outcome) in enumerate(outcomes):
            test, result = case.split("::")[-1].split("[")[0], self.results.get(number)
            by_test[test].append(outcome)
            seconds[test] += result["seconds"] if result else 0
            if outcome not in ("passed", "not run"):
                reason = f" ({result['text']})" if outcome == "skipped" else ""
                notes.append(f"- {outcome}: `{case}`{reason}")
            if outcome in ("failed", "crashed"):
                failures.append((case, result["text"]))
        failures[:0] = [("A worker ran no case", self.trouble)] if self.trouble else []
        lines = [self.heading, self.summary(), ""]
        lines += ["| test | cases | seconds |", "| --- | --- | --- |"]
        lines += [
            f"| {k} | {_counted(x)} | {seconds[k]:.0f} |" for k, x in by_test.items()
        ]
        lines += ["", *sorted(notes)]
        for title, text in failures[:FAILURES_IN_FULL]:
            lines.append(f"\n## {title}\n\n```\n{text[-FAILURE_LENGTH:]}\n```")
        draft = self.options.report.with_suffix(".draft")
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
        draft.replace(self.options.report)


def _counted(outcomes):
    return ", ".join(f"{n} {outcome}" for outcome, n in Counter(outcomes).items())


def _usual_workers(device):
    """One for each core, as far as the GPU has 2 GiB for each."""
    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return cores
    return max(
        1, min(cores, 16, torch.cuda.get_device_properties(0).total_memory >> 31)
    )


def read_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--rehearse",
        dest="device",
        action="store_const",
        const="cpu",
        default="cuda",
        help="the same cases on the CPU, with Triton interpreted",
    )
    parser.add_argument("--workers", type=int)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "test-gpu.md")
    parser.add_argument("--tests", nargs="+", default=TESTS)
    options, rest = parser.parse_known_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("these tests need a CUDA GPU, and there is none")
    options.workers = options.workers or _usual_workers(options.device)
    return options, rest


def main(arguments=None):
    """Returns 0 only if every case was run, some passed, and none failed."""
    options, rest = read_options(arguments)
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run, said = Run(options, rest, Path(folder)), time.monotonic()
        try:
            for _ in range(options.workers):
                run.add_worker()
            while run.workers and time.monotonic() - run.start < 60 * options.minutes:
                run.write_report()
                time.sleep(0.5)
                run.gather()
                if time.monotonic() - said > 30:
                    print(run.summary(), flush=True)
                    said = time.monotonic()
        except KeyboardInterrupt:
            print("Interrupted.")
        finally:
            run.stop()
            run.write_report()
            print(options.report.read_text(encoding="utf-8"), run.summary(), sep="\n")
            print(f"The report is in {options.report}")
        return int(set(run.outcomes()) - {"skipped"} != {"passed"})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
