"""Finds the optimizers that a race's targets stand for."""

import ast
import inspect
import numbers
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from optgen import optim
from optgen.checking.foreign import import_class
from optgen.errors import OptgenError, described, suggestion
from optgen.targets import SpecFile, resolve

_RATE_KEYS = ("lr", "learning_rate", "η")


@dataclass(frozen=True)
class Entrant:
    name: str
    cls: Callable[..., Any]
    settings: dict[str, Any]
    file: Path | None = None
    """That of its spec, if it was given by one."""

    def declares(self, key: str) -> bool:
        return key in inspect.signature(self.cls).parameters

    @property
    def rate_key(self) -> str:
        """What its constructor calls the learning rate. In `settings` that is `lr`."""
        return next(filter(self.declares, _RATE_KEYS), "lr")


def entrants(targets: Sequence[str]) -> list[Entrant]:
    """In order, each once, and under different names."""
    found = {
        (each.name, each.file and each.file.resolve()): each
        for target in targets
        for each in _entrants(target)
    }.values()
    uses = Counter(each.name for each in found)
    return [
        replace(x, name=f"{x.file}:{x.name}") if x.file and uses[x.name] > 1 else x
        for x in found
    ]


def _entrants(target: str) -> list[Entrant]:
    subject, settings = _with_settings(target)
    written = described(settings)
    return [
        _with_rate_as_lr(
            Entrant(f"{name}({written})" if written else name, cls, settings, file)
        )
        for name, cls, file in _classes(subject)
    ]


def _with_rate_as_lr(entrant: Entrant) -> Entrant:
    settings = {}
    for key, value in entrant.settings.items():
        if key in ("lr", entrant.rate_key):
            if value is not None and not is_rate(value):
                raise OptgenError(
                    f"{entrant.name}: `{key}` must be a number above 0, or None"
                )
            key = "lr"
        settings[key] = value
    return replace(entrant, settings=settings)


def is_rate(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < float("inf")


def _with_settings(target: str) -> tuple[str, dict[str, Any]]:
    """Splits `AdamW(eps=1e-6)`. A file's name may have brackets of its own."""
    if "(" not in target or _exists(target) or target.endswith(".py"):
        return target, {}
    for start in (index for index, char in enumerate(target) if char == "("):
        with suppress(SyntaxError, ValueError, TypeError):
            match ast.parse(f"f{target[start:]}", mode="eval").body:
                case ast.Call(ast.Name(), [], keys) if all(key.arg for key in keys):
                    settings = {str(x.arg): ast.literal_eval(x.value) for x in keys}
                    return target[:start].strip(), settings
    if _exists(target.rpartition(":")[0]) and not target.endswith(")"):
        return target, {}
    raise OptgenError(
        f"cannot read the settings of {target}; write keywords and Python's literals, "
        "as in \"AdamW(eps=1e-6, state_dtype='int8')\""
    )


def _exists(path: str) -> bool:
    with suppress(OSError):  # Long settings are too long for a file's name.
        return bool(path) and Path(path).exists()
    return False


def _classes(subject: str) -> list[tuple[str, Callable[..., Any], Path | None]]:
    path, (file, _, name) = Path(subject), subject.rpartition(":")
    if not (_exists(subject) and (path.is_file() or any(path.glob("*.py")))):
        with suppress(ValueError):
            cls = optim.get(subject)
            return [(cls.__name__, cls, None)]
    if _exists(subject):
        return _built(resolve([subject]))
    if _exists(file) and Path(file).is_file():
        return _built([_only(name, *resolve([file]))])
    if subject.endswith(".py") or file.endswith(".py"):
        raise OptgenError(f"there is no file {file if file.endswith('.py') else path}")
    parts = subject.replace(":", ".").split(".")
    if len(parts) > 1 and all(map(str.isidentifier, parts)):
        return [(subject, import_class(subject), None)]
    raise OptgenError(
        f"{subject!r} is no file, folder, dotted name or name in the catalogue"
        f"{suggestion(subject, optim.OPTIMIZERS)}"
    )


def _only(name: str, file: SpecFile) -> SpecFile:
    if chosen := tuple(spec for spec in file.specs if spec.name == name):
        return SpecFile(file.path, chosen)
    names = ", ".join(spec.name for spec in file.specs)
    raise OptgenError(f"{file.path} has no spec `{name}`; it has {names}")


def _built(files: list[SpecFile]) -> list[Any]:
    specs: list[Any] = [(spec, file.path) for file in files for spec in file.specs]
    return [(spec.name, spec.build(), path) for spec, path in specs]
