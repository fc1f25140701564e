"""Runs generated source in this process, with no file."""

import ast
import copyreg
import functools
import hashlib
import linecache
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Built(type):
    """A class that no import can find. It is pickled as a call that makes it again."""


def _reduce(cls: Any) -> Any:
    # A user's subclass has a name to be found by.
    return vars(cls).get("_made_by", cls.__qualname__)


copyreg.pickle(_Built, _reduce)


def run_source(source: str, name: str) -> type:
    """The class `name` of a new module that runs `source`."""
    module = ModuleType(
        f"optgen_built_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    )
    file = f"<{module.__name__}>"
    # Tracebacks, `inspect` and torch.compile look for the lines and the module.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    return getattr(module, name)


def picklable(cls: type, load: Callable[..., type], *arguments: str) -> type:
    """`cls`, pickled as the call `load(*arguments)`."""
    members = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "_made_by": (load, arguments),
    }
    return _Built(cls.__name__, (cls,), members)


@functools.cache
def load_plain_class(source: str, name: str) -> type:
    """Plain code needs no runtime, so it can be pickled as its source."""
    return picklable(run_source(source, name), load_plain_class, source, name)


@functools.cache
def load_class(source: str, name: str) -> type:
    """Opens the classes that release 7f99c5b pickled as source, on a frozen runtime.

    Those pickles name this function, so it can never move.
    """
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(
                "from optgen.runtime.", "from optgen.frozen.v1."
            )
    return picklable(run_source("\n".join(lines), name), load_class, source, name)
