"""Compares an output folder with what it should hold, and updates it as a whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optgen.errors import OptgenError
from optgen.output.locking import locked
from optgen.output.stamps import Stamp, fingerprint, notice_of, read_stamp
from optgen.output.transaction import WORK, Files, commit, roll_back


@contextmanager
def claimed(folder: Path, read_only: bool = False) -> Iterator[None]:
    """Keeps other runs out, from the first look at `folder` to the last change."""
    with locked(folder, required=not read_only):
        if not read_only:
            roll_back(folder)
        yield


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise OptgenError(f"cannot read {path}: {error.strerror}") from None


def stamps_in(folder: Path) -> dict[str, Stamp]:
    """The files under `folder` that optgen wrote."""
    paths = [*sorted(folder.glob("*.py")), *sorted(folder.glob("_[!_]*/**/*.py"))]
    found = (
        (path, read_stamp(read_text(path) or "")) for path in paths if path.is_file()
    )
    return {
        path.relative_to(folder).as_posix(): stamp for path, stamp in found if stamp
    }


def is_current(old: str | None, new: str | None) -> bool:
    if old is None or new is None or old == new:
        return old == new
    stamp = read_stamp(new)
    if stamp is None or read_stamp(old) != stamp:
        return False
    return fingerprint(old) == stamp.code and notice_of(old) == notice_of(new)


def stale(folder: Path, files: Files) -> list[str]:
    names = [
        name
        for name, text in files.items()
        if not is_current(read_text(folder / name), text)
    ]
    return [*names, WORK] if os.path.isdir(folder / WORK) else names


def _objection(text: str | None) -> str | None:
    if text is None:
        return None
    stamp = read_stamp(text)
    if stamp is None:
        return "optgen did not write it"
    return None if fingerprint(text) == stamp.code else "its code was edited"


def write(folder: Path, files: Files, force: bool = False) -> list[str]:
    """Writes what is stale in a claimed folder, and returns its names. On an error,
    nothing has changed."""
    if folder.exists() and not folder.is_dir():
        raise OptgenError(f"{folder} is a file, not a folder")
    names = stale(folder, files)
    objections = [(name, _objection(read_text(folder / name))) for name in names]
    if not force and (
        lines := [f"{folder / name}: {why}" for name, why in objections if why]
    ):
        raise OptgenError(
            "\n".join([*lines, "nothing was written; --force overwrites these"])
        )
    if names:
        commit(folder, {name: files[name] for name in names})
    return names
