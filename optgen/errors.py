"""Errors and warnings that are the user's to mend, and so are shown without a traceback."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

_SHOWN = 160
"""Characters of a long line, on each side of the caret."""


@dataclass(frozen=True)
class Position:
    """A place in a spec file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def caret(self) -> str:
        start = max(0, self.column - _SHOWN)
        before = self.text[start : self.column - 1]
        # Tabs stay tabs, so that the caret lines up at any tab width.
        lead = "".join(c if c == "\t" else " " for c in before)
        return f"    {self.text[start : self.column + _SHOWN].rstrip()}\n    {lead}^"


class OptgenError(Exception):
    """A request that optgen cannot carry out, with the reason."""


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


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "did you mean" clause, or nothing where no name is near."""
    by_lower = {candidate.lower(): candidate for candidate in sorted(known)}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f"; did you mean `{by_lower[near[0]]}`?" if near else ""
