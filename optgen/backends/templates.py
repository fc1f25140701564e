"""The Jinja environment. Templates hold a file's skeleton; logic lives in Python."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from optgen.backends.code import python_literal


def docstring(text: str, indent: int = 0) -> str:
    """`text` as a string literal that stays text, whatever it holds."""
    escaped = "".join(
        c if c.isprintable() and c != "\\" or c == "\n" else repr(c)[1:-1] for c in text
    )
    escaped = escaped.replace('"""', '\\"\\"\\"')
    first, *rest = [line.rstrip() for line in escaped.split("\n")]
    if not rest and not first.endswith('"'):
        return f'"""{first}"""'
    pad = " " * indent
    return "\n".join(
        [f'"""{first}', *(line and pad + line for line in rest), f'{pad}"""']
    )


def exported(names: Iterable[str]) -> list[str]:
    """The order in which linters want `__all__`: constants, classes, then the rest."""

    def key(name: str) -> tuple[bool, bool, str]:
        natural = re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
        return not (name.isupper() and len(name) > 1), not name[0].isupper(), natural

    return sorted(set(names), key=key)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent.parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        literal=python_literal, docstring=docstring, exported=exported
    )
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
