"""Builds C sources into libraries, by way of a cache that is private to the user."""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

# No fast-math and no contraction: every element rounds alike, whichever lane it is in.
_FLAGS = (
    "-std=gnu11", "-O3", "-shared", "-fno-math-errno", "-fno-trapping-math",
    "-ffp-contract=off",
)  # fmt: skip
_X86 = ("-march=native", "-mprefer-vector-width=512")
_TUNINGS = (_X86, ("-mcpu=native",), ())
# MinGW's gcc spills AVX registers as if the stack were aligned for them, and it is not.
_WINDOWS_TUNINGS = ((*_X86, "-Wa,-muse-unaligned-vector-move"), ())
_DIGEST_BYTES = 32


class BuildError(RuntimeError):
    pass


def _on_windows() -> bool:
    return sys.platform == "win32"


def _words(text: str) -> list[str]:
    """As a shell splits them. On Windows, paths keep backslashes and apostrophes."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if _on_windows():
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def compiler_command() -> tuple[str, ...]:
    """`$CC`, or the first of cc, gcc and clang; then `$OPTGEN_CFLAGS`."""
    try:
        return _command(*map(os.environ.get, ("CC", "PATH", "OPTGEN_CFLAGS")))
    except ValueError as error:
        raise BuildError(f"CC or OPTGEN_CFLAGS cannot be read: {error}") from error


@functools.cache
def _command(named: str | None, path: str | None, flags: str | None) -> tuple[str, ...]:
    named = (named or "").strip()
    # The whole of CC may be one path, with spaces and no quotes.
    for words in [[named], _words(named)] if named else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(words[0], path=path):
            return (found, *words[1:], *_FLAGS, *_words(flags or ""))
    tried = (
        f"CC={named} does not exist"
        if named
        else "tried cc, gcc and clang; CC names another"
    )
    raise BuildError(f"no C compiler was found ({tried})")


@functools.cache
def cpu_identity() -> str:
    """What `-march=native` depends on, as a home may be shared between machines."""
    wanted = (
        "vendor_id",
        "cpu family",
        "model",
        "flags",
        "Features",
        "CPU implementer",
        "CPU part",
        "isa",
    )
    try:
        with open("/proc/cpuinfo") as lines:
            facts = sorted(
                {line for line in lines if line.split(":")[0].strip() in wanted}
            )
    except OSError:
        facts = []
    return repr((platform.machine(), platform.libc_ver(), facts or platform.node()))


def _is_private(folder: Path) -> bool:
    """Windows shows every folder as open to all. There the cache is either in the
    user's profile, which is private, or in a folder that the user has named."""
    status = folder.stat()
    if _on_windows() or not hasattr(os, "geteuid"):
        return True
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.geteuid() and not shared


@functools.cache
def _process_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="optgen-"), os.getpid()
    atexit.register(
        lambda: (
            shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None
        )
    )
    return Path(folder)


def _cache_folder() -> Path | None:
    """None where there is no folder that only this user can write to."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("OPTGEN_CACHE_DIR") or os.path.join(home, "optgen"))
    try:
        if not home.startswith("~"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder) else None
    except OSError:
        return None


def _is_whole(path: Path) -> bool:
    """An entry ends with a digest of the rest. To load a damaged one could crash."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _compile(command: tuple[str, ...], source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="optgen-") as folder:
        code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
        code.write_text(source, encoding="utf-8")
        # Visual Studio's clang refuses both of these, and Windows needs neither.
        unix = () if _on_windows() else ("-fPIC", "-lm")
        for tuning in _WINDOWS_TUNINGS if _on_windows() else _TUNINGS:
            arguments = [*command, *tuning, str(code), "-o", str(library), *unix]
            done = subprocess.run(
                arguments,
                capture_output=True,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                check=False,
            )
            if done.returncode == 0 and library.exists():
                return library.read_bytes()
    raise BuildError(
        f"the C compiler {command[0]} failed: {done.stderr.strip()[-2000:] or 'no output'}"
    )


def _publish(content: bytes, path: Path) -> None:
    """By a rename, so that no process sees half an entry, and none needs a lock."""
    handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content + hashlib.sha256(content).digest())
        os.chmod(draft, 0o700)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@functools.cache
def load_library(command: tuple[str, ...], source: str) -> ctypes.CDLL:
    """The library for `source`. Calls into it release the GIL."""
    try:
        status = os.stat(command[0])
        identity = (
            command,
            os.path.realpath(command[0]),
            status.st_size,
            status.st_mtime_ns,
        )
        name = (
            hashlib.sha256(
                repr((identity, cpu_identity(), source)).encode()
            ).hexdigest()[:40]
            + ".so"
        )
        content = None
        if folder := _cache_folder():
            try:
                if not _is_whole(folder / name):
                    content = _compile(command, source)
                    _publish(content, folder / name)
                return ctypes.CDLL(str(folder / name))
            except OSError:  # Read-only, full, or mounted noexec.
                pass
        _publish(content or _compile(command, source), _process_folder() / name)
        return ctypes.CDLL(str(_process_folder() / name))
    except OSError as error:
        raise BuildError(
            f"the C compiler's output cannot be built or loaded: {error}"
        ) from error
