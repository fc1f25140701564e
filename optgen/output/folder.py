"""Compares an output folder with what it should hold, and updates it as a whole."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from optgen.errors import OptgenError
from optgen.output.stamps import Stamp, fingerprint, notice_of, read_stamp

Files = Mapping[str, str | None]
"""Text by path within the folder; None for a file that should go."""


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise OptgenError(f"cannot read {path}: {error.strerror}") from None


def stamps_in(folder: Path) -> dict[str, Stamp]:
    """The files under `folder` that optgen wrote."""
    paths = [*sorted(folder.glob("*.py")), *sorted(folder.glob("_runtime/*.py"))]
    found = ((path, read_stamp(_read(path) or "")) for path in paths if path.is_file())
    return {
        path.relative_to(folder).as_posix(): stamp for path, stamp in found if stamp
    }


def _is_current(old: str | None, new: str | None) -> bool:
    if old is None or new is None or old == new:
        return old == new
    stamp = read_stamp(new)
    same_code = (
        stamp is not None
        and read_stamp(old) == stamp
        and fingerprint(old) == stamp.code
    )
    return same_code and notice_of(old) == notice_of(new)


def stale(folder: Path, files: Files) -> list[str]:
    return [
        name
        for name, text in files.items()
        if not _is_current(_read(folder / name), text)
    ]


def _objection(text: str | None) -> str | None:
    if text is None:
        return None
    stamp = read_stamp(text)
    if stamp is None:
        return "optgen did not write it"
    return None if fingerprint(text) == stamp.code else "its code was edited"


def write(folder: Path, files: Files, force: bool = False) -> list[str]:
    """Writes what is stale and returns its names. On an error, nothing has changed."""
    if folder.exists() and not folder.is_dir():
        raise OptgenError(f"{folder} is a file, not a folder")
    names = stale(folder, files)
    objections = [(name, _objection(_read(folder / name))) for name in names]
    if not force and (
        lines := [f"{folder / name}: {why}" for name, why in objections if why]
    ):
        raise OptgenError(
            "\n".join([*lines, "nothing was written; --force overwrites these"])
        )
    if names:
        try:
            _replace(folder, {name: files[name] for name in names})
        except OSError as error:
            raise OptgenError(
                f"cannot write to {folder}: {error.strerror}; it is as it was"
            ) from None
    return names


def _replace(folder: Path, files: Files) -> None:
    """Drafts every file first, then moves them in, and moves back if one move fails."""
    made: list[Path] = []
    moves: list[tuple[Path, Path]] = []
    drafts = None
    try:
        for parent in [folder, *((folder / name).parent for name in files)]:
            for missing in reversed(
                [p for p in (parent, *parent.parents) if not p.exists()]
            ):
                missing.mkdir()
                made.append(missing)
        drafts = Path(tempfile.mkdtemp(prefix=".optgen-", dir=folder))
        planned = []
        for index, (name, text) in enumerate(files.items()):
            if os.path.lexists(folder / name):
                planned.append((folder / name, drafts / f"{index}.old"))
            if text is not None:
                (drafts / f"{index}.new").write_text(
                    text, encoding="utf-8", newline="\n"
                )
                planned.append((drafts / f"{index}.new", folder / name))
        for source, target in planned:
            os.replace(source, target)
            moves.append((source, target))
        made = []
    except BaseException:
        for source, target in reversed(moves):
            os.replace(target, source)
        raise
    finally:
        if drafts is not None:
            shutil.rmtree(drafts, ignore_errors=True)
        for path in reversed(made):
            path.rmdir()
    for (
        name
    ) in files:  # Bytecode is keyed on whole seconds, and could outlive its source.
        path = folder / name
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            cached.unlink(missing_ok=True)
