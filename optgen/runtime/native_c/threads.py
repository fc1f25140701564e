"""torch's own OpenMP pool, entered as its compiled code enters it.

So the C compiler needs no OpenMP, and no second pool fights torch's for the cores.
"""

import ctypes
import functools
import os
from pathlib import Path

import torch


class ThreadPool:
    forked = False

    @staticmethod
    @functools.cache
    def entry() -> int | None:
        """The address of the function that runs work in the pool, if torch has one."""
        for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
            try:
                function = ctypes.CDLL(str(path)).GOMP_parallel
            except (OSError, AttributeError):
                continue
            return ctypes.cast(function, ctypes.c_void_p).value
        return None


if hasattr(os, "register_at_fork"):
    # The pool's threads do not follow a fork, and OpenMP would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: setattr(ThreadPool, "forked", True))
