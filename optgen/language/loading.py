"""Runs spec files and collects the optimizers that they define."""

import codecs
import importlib.util
import itertools
import linecache
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from optgen.errors import OptgenError, Position, SpecError, suggestion
from optgen.language.declarations import Definition
from optgen.language.source import position_in

_loads = itertools.count()


def load_file(path: Path) -> list[Definition]:
    """The optimizers that the file defines, not those that it imports."""
    text = _decode(path)
    file = str(path)
    # Without a time stamp, linecache keeps these lines rather than read the file again.
    linecache.cache[file] = (
        len(text),
        None,
        [f"{line}\n" for line in text.split("\n")],
        file,
    )
    with _beside(path) as package:
        module = ModuleType(f"{package}.__spec_file__")
        module.__file__, module.__package__ = file, package
        sys.modules[module.__name__] = module
        try:
            with warnings.catch_warnings():
                # LaTeX in a docstring is an "invalid escape sequence" to Python.
                warnings.simplefilter("ignore")
                code = compile(text, file, "exec", dont_inherit=True)
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            raise _explained(error, path) from None
    found: list[Definition] = []
    for variable, value in vars(module).items():
        if (
            isinstance(value, Definition)
            and value.home == module.__name__
            and value not in found
        ):
            if not value.named:
                value.name, value.named = variable, True
            found.append(value)
    return found


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptgenError(f"cannot read {path}: {error.strerror}") from None
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").replace("\r\n", "\n")
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeError, LookupError):
        lines = data.decode(errors="replace").splitlines() or [""]
        index = next((i for i, line in enumerate(lines) if "\ufffd" in line), 0)
        column = max(lines[index].find("\ufffd"), 0) + 1
        position = Position(str(path), index + 1, column, lines[index])
        raise SpecError("this file is not UTF-8; save it as UTF-8", position) from None


@contextmanager
def _beside(path: Path) -> Iterator[str]:
    """Lets a file import its neighbours, and forgets them afterwards."""
    folder = str(path.resolve().parent)
    package = ModuleType(f"_optgen_specs_{next(_loads)}")
    package.__path__ = [folder]
    known, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.modules[package.__name__] = package
    # Last, so that a spec called `random.py` hides nothing.
    sys.path.append(folder)
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield package.__name__
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
        for name in set(sys.modules) - known:
            origin = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            neighbour = (
                "." not in name and origin and str(Path(origin).parent) == folder
            )
            if neighbour or name.split(".")[0] == package.__name__:
                del sys.modules[name]


def _explained(error: BaseException, path: Path) -> SpecError:
    """An exception of a spec file's own code, placed in that file or a neighbour."""
    if isinstance(error, SyntaxError):
        file, line = error.filename or str(path), error.lineno or 1
        text = error.text or linecache.getline(file, line)
        position = Position(file, line, max(error.offset or 1, 1), text)
        return SpecError(f"syntax error: {error.msg}", position)
    position = Position(str(path), 1, 1, linecache.getline(str(path), 1))
    for frame in traceback.extract_tb(error.__traceback__):
        if (
            Path(frame.filename).resolve().parent == path.resolve().parent
            and frame.lineno
        ):
            text = linecache.getline(frame.filename, frame.lineno)
            position = position_in(frame.filename, frame.lineno, frame.colno or 0, text)
    if isinstance(error, SpecError):
        return error.at(position)
    if isinstance(error, RecursionError | MemoryError):
        return SpecError(
            "this file nests too deeply for Python to read or run", position
        )
    return SpecError(f"{type(error).__name__}: {error}{_remedy(error)}", position)


def _remedy(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "; install it, or put the file beside the spec"
    if isinstance(error, ImportError) and error.name in sys.modules:
        wanted = str(error).partition("'")[2].partition("'")[0]
        return suggestion(wanted, dir(sys.modules[error.name]))
    if isinstance(error, NameError) and error.name in dir(sys.modules["optgen"]):
        return f"; add `from optgen import {error.name}`"
    if isinstance(error, NameError):
        return (
            "; a state that starts from an argument takes a lambda: `init=lambda p: p`"
        )
    return ""
