"""Changes several files of a folder, all or none, however the process ends.

New texts and copies of the old files wait in `WORK`. A journal there lists the changes
for as long as they may be half made. Each file is replaced in one rename, so none is
ever missing, and `roll_back` can be cut short and run again.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from optgen.errors import OptgenError
from optgen.output.signals import signals_held

Files = Mapping[str, str | None]
"""Text by path within the folder; None for a file that should go."""
WORK = ".optgen-update"
_JOURNAL = "journal.json"


def commit(folder: Path, files: Files) -> None:
    """The caller holds the folder's lock, and has rolled back what an earlier run left."""
    made = _missing(folder)
    with signals_held() as arrived:
        try:
            _prepare(folder, files)
            _move_in(folder, files)
            if arrived:
                raise OptgenError(f"interrupted; {folder} is as it was")
            _forget_bytecode(folder, files)
            (folder / WORK / _JOURNAL).unlink()
        except BaseException as error:
            roll_back(folder)
            _remove_empty(made)
            if isinstance(error, OSError):
                raise OptgenError(
                    f"cannot write to {folder}: {error.strerror}; it is as it was"
                ) from None
            raise
        shutil.rmtree(folder / WORK, ignore_errors=True)
        _remove_empty(_vacated(folder, files))


def roll_back(folder: Path) -> None:
    """Undoes an unfinished `commit`, if there is one. A file edited since then stays."""
    work = folder / WORK
    if not os.path.isdir(work):
        return
    with signals_held():
        try:
            if (work / _JOURNAL).exists():
                _undo(folder, json.loads((work / _JOURNAL).read_bytes()))
                (work / _JOURNAL).unlink()
            shutil.rmtree(work)
        except OSError as error:
            raise OptgenError(
                f"cannot restore {folder}: {error.strerror}; "
                f"its old files are in {work}, and the next run puts them back"
            ) from None


def _missing(folder: Path) -> list[Path]:
    """The folders that `folder.mkdir(parents=True)` would make, innermost first."""
    return [path for path in (folder, *folder.parents) if not os.path.exists(path)]


def _vacated(folder: Path, files: Files) -> list[Path]:
    """The subfolders that a deleted file may have left empty, innermost first."""
    deleted = (Path(name) for name, text in files.items() if text is None)
    parents = {parent for path in deleted for parent in path.parents if parent.parts}
    caches = {parent / "__pycache__" for parent in parents}
    return [folder / path for path in sorted(parents | caches, reverse=True)]


def _remove_empty(folders: list[Path]) -> None:
    for path in folders:
        with suppress(OSError):  # Another run may have put its own folder inside.
            path.rmdir()


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _prepare(folder: Path, files: Files) -> None:
    work = folder / WORK
    work.mkdir(parents=True)
    digests = {}
    for index, (name, text) in enumerate(files.items()):
        if os.path.lexists(folder / name):
            shutil.copy2(folder / name, work / f"{index}.old", follow_symlinks=False)
        if text is not None:
            (work / f"{index}.new").write_text(text, encoding="utf-8", newline="\n")
        digests[name] = _digest(work / f"{index}.new")
    made = {path for name in files for path in _missing((folder / name).parent)}
    journal = {
        "files": digests,
        "folders": sorted(path.relative_to(folder).as_posix() for path in made),
    }
    (work / "draft.json").write_text(json.dumps(journal), encoding="utf-8")
    os.replace(work / "draft.json", work / _JOURNAL)


def _move_in(folder: Path, files: Files) -> None:
    for index, (name, text) in enumerate(files.items()):
        if text is None:
            (folder / name).unlink(missing_ok=True)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(folder / WORK / f"{index}.new", folder / name)


def _undo(folder: Path, journal: Mapping[str, Mapping[str, str | None]]) -> None:
    for index, (name, digest) in reversed(list(enumerate(journal["files"].items()))):
        if _digest(folder / name) != digest:
            continue  # It was never moved in, is restored already, or was edited since.
        old = folder / WORK / f"{index}.old"
        if os.path.lexists(old):
            os.replace(old, folder / name)
        elif digest is not None:
            (folder / name).unlink()
    _remove_empty([folder / name for name in reversed(list(journal["folders"]))])


def _forget_bytecode(folder: Path, files: Files) -> None:
    """Bytecode is keyed on whole seconds, and could outlive its source."""
    for path in (folder / name for name in files):
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            with suppress(OSError):
                cached.unlink()
