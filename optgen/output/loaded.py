"""Runs generated source in this process, with no file."""

import copyreg
import functools
import hashlib
import linecache
import sys
from types import ModuleType
from typing import Any


class _Built(type):
    """A class that no import can find. It is pickled as its source."""


def _reduce(cls: Any) -> Any:
    return (
        (load_class, vars(cls)["_made_from"])
        if "_made_from" in vars(cls)
        else cls.__qualname__
    )


copyreg.pickle(_Built, _reduce)


@functools.cache
def load_class(source: str, name: str) -> type:
    module = ModuleType(
        f"optgen_built_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    )
    file = f"<{module.__name__}>"
    # Tracebacks, `inspect` and torch.compile look for the lines and the module.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    generated = getattr(module, name)
    members = {
        "__module__": module.__name__,
        "__doc__": generated.__doc__,
        "_made_from": (source, name),
    }
    return _Built(name, (generated,), members)
