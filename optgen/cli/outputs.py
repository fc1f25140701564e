"""The files that `--json` and `--plot` name."""

import os
from pathlib import Path

from optgen.errors import OptgenError


def check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Refuses, before the wait, what could not be written after it."""
    from optgen.measuring.contest import figure_class

    for path in filter(None, (plot, json_file)):
        if not path.parent.is_dir() or path.is_dir():
            raise OptgenError(
                f"cannot write {path}: it must be a file in a folder that exists"
            )
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OptgenError(f"cannot write {path}: permission is denied")
    if plot and json_file and plot.resolve() == json_file.resolve():
        raise OptgenError(f"--json and --plot both name {plot}")
    if (
        plot
        and plot.suffix[1:] not in figure_class()().canvas.get_supported_filetypes()
    ):
        raise OptgenError(f"cannot draw {plot}: end its name in .png, .svg or .pdf")


def write_whole(path: Path, content: bytes) -> None:
    """A write that fails leaves the old file as it was."""
    real = path.resolve()
    draft = real.with_name(f".optgen-{os.getpid()}.part")
    # A pipe must stay one, and a file may be writable in a folder that is not.
    in_place = path.exists() and not (
        path.is_file() and os.access(real.parent, os.W_OK)
    )
    try:
        (path if in_place else draft).write_bytes(content)
        if not in_place:
            draft.replace(real)
    except OSError as error:
        raise OptgenError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
