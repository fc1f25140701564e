"""Runs `optgen generate` once for each change to the disk at which it can be stopped.

    python -m tests.compiler.stopped_generate SIGNAL MODE BEFORE PREFIX SPEC...

Run n works on PREFIX-n/out, a copy of BEFORE, in a forked process. That sends itself
SIGNAL after its nth change. In the mode "again" it does so after every later change too.
In the mode "failing" the rename of `__init__.py` fails, so that a roll-back is stopped.
The exit codes are printed as JSON; the last run is the first that was not stopped.
"""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from optgen.cli import generate, main


def stop_after(count, number, mode, out):
    changes, refusals = itertools.count(), ["__init__.py"] if mode == "failing" else []

    def watched(function):
        def change(*args, **keywords):
            if refusals and args[1:] == (out / refusals[0],):
                refusals.clear()
                raise OSError(errno.ENOSPC, "No space left on device")
            result = function(*args, **keywords)
            if "dir_fd" in keywords or Path(args[0]).is_relative_to(out):
                index = next(changes)
                if index == count or mode == "again" and index > count:
                    os.kill(os.getpid(), number)
            return result

        return change

    for name in ("replace", "unlink", "mkdir", "rmdir"):
        setattr(os, name, watched(getattr(os, name)))


def run(name, mode, before, prefix, *specs):
    # Compiling is nearly all of a run's time, and gives the same files in each.
    files = generate.package_files(
        generate.resolve(specs), generate.Options(Path(before))
    )
    generate.package_files = lambda *_: files
    signal.signal(signal.SIGINT, signal.default_int_handler)
    codes = []
    while not codes or codes[-1] < 0:
        out = Path(f"{prefix}-{len(codes)}", "out")
        shutil.copytree(before, out)
        if not (child := os.fork()):
            status = 2
            try:
                os.dup2(2, 1)
                stop_after(len(codes), getattr(signal, name), mode, out)
                status = main(["generate", *specs, "--out", str(out)])
            except KeyboardInterrupt:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
            finally:
                os._exit(status)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    print(json.dumps(codes))


if __name__ == "__main__":
    run(*sys.argv[1:])
