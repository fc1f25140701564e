"""Lets one run at a time work on an output folder."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from optgen.errors import OptgenError

_QUIET_SECONDS = 5


def lock_file(folder: Path) -> Path:
    """It lies outside `folder`, as a lock file cannot safely be deleted after use."""
    user = os.getuid() if hasattr(os, "getuid") else "own"  # Windows has a TEMP each.
    home = Path(tempfile.gettempdir()) / f"optgen-locks-{user}"
    home.mkdir(mode=0o700, exist_ok=True)
    # Folders share 256 locks, so that the files do not pile up. Letter case may not count.
    key = os.fsencode(os.path.realpath(folder).casefold())
    return home / f"{hashlib.sha256(key).hexdigest()[:2]}.lock"


@contextmanager
def locked(folder: Path, required: bool = True) -> Iterator[None]:
    """Waits for its turn. The system frees the lock of a process that dies."""
    with ExitStack() as stack:
        try:
            lock = FileLock(lock_file(folder))
            try:
                stack.enter_context(lock.acquire(timeout=_QUIET_SECONDS))
            except Timeout:
                print("optgen: waiting for another `generate`", file=sys.stderr)
                stack.enter_context(lock.acquire())
        except OSError as error:
            if required:
                raise OptgenError(
                    f"cannot take the lock for {folder}: {error}; "
                    "set TMPDIR to a folder of your own"
                ) from None
        yield
