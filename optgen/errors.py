"""Errors and warnings that are the user's to mend, and so are shown without a traceback."""

import difflib
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SHOWN = 160
"""Characters of a long line, on each side of the caret."""


def _cell_name(file: str) -> str | None:
    """What IPython calls the cell that it has compiled under this made-up file name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return " ".join(name_of(file) or ()) if name_of else None


@dataclass(frozen=True)
class Position:
    """A place in a spec file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{_cell_name(self.file) or self.file}:{self.line}:{self.column}"

    def caret(self) -> str:
        start = max(0, self.column - _SHOWN)
        before = self.text[start : self.column - 1]
        # Tabs stay tabs, so that the caret lines up at any tab width.
        lead = "".join(c if c == "\t" else " " for c in before)
        return f"    {self.text[start : self.column + _SHOWN].rstrip()}\n    {lead}^"


class OptgenError(Exception):
    """A request that optgen cannot carry out, with the reason."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback: the reason, and the line at fault."""
        lines = f"{type(self).__name__}: {self}".splitlines()
        if getattr(self, "position", None) is None:
            for frame, line in reversed(list(traceback.walk_tb(self.__traceback__))):
                file = frame.f_code.co_filename
                text = linecache.getline(file, line).strip()
                if text and not file.startswith(os.path.dirname(__file__) + os.sep):
                    return [*lines, f"{_cell_name(file) or file}:{line}: {text}"]
        return lines


class SpecError(OptgenError):
    """A mistake in a spec."""

    def __init__(self, message: str, position: Position | None = None) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def at(self, position: Position) -> "SpecError":
        """This error, placed at `position` unless it knows a better place."""
        return self if self.position else SpecError(self.message, position)

    def __str__(self) -> str:
        if self.position is None:
            return self.message
        return f"{self.position}: {self.message}\n{self.position.caret()}"


class SpecWarning(UserWarning):
    """Something that a spec may say, but that its writer is unlikely to mean."""

    def __init__(self, message: str, position: Position) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def __str__(self) -> str:
        return f"{self.position}: warning: {self.message}\n{self.position.caret()}"


def without_our_frames(
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Ends the traceback of an `OptgenError` at the caller. A bug keeps all its frames."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*args, **keywords)
        except OptgenError as error:
            error.__traceback__ = error.__cause__ = None
            raise  # Unlike `raise error`, this adds no frame.

    return call


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "did you mean" clause, or nothing where no name is near."""
    by_lower = {candidate.lower(): candidate for candidate in sorted(known)}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f"; did you mean `{by_lower[near[0]]}`?" if near else ""


def no_hyperparameter(spec: str, key: str, known: Collection[str]) -> OptgenError:
    near = suggestion(str(key), known) or f"; it has {', '.join(known) or 'none'}"
    return OptgenError(f"{spec} has no hyperparameter `{key}`{near}")


def described(settings: Mapping[str, object]) -> str:
    """As they would be written in a call."""
    return ", ".join(f"{key}={value!r}" for key, value in settings.items())
