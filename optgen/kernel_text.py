"""The C and Triton that all optimizers share, joined from the files in `templates/`."""

import re
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

from optgen.runtime.native_c import interface, product_interface

TEMPLATES = Path(__file__).parent / "templates"
_TRITON_FILES = ("preamble", "arithmetic", "tiles", "formats", "arguments")
_DOCSTRING_OR_IMPORT = r'(?m)\A"""[^"]*"""|^from \.\w+ import (\([^)]*\)|.*)'
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_BEFORE_A_DRIVER = "C_PRELUDE + C_POOL"
_INTERFACES: dict[str, tuple[list[type[IntEnum]], dict[str, dict[str, str]]]] = {
    "interface.h": (
        [interface.CFormat, interface.CRounding, interface.CMode],
        interface.C_STRUCTS,
    ),
    "product_interface.h": (
        [product_interface.CTriangle],
        product_interface.PRODUCT_STRUCTS,
    ),
}
"""The headers that are written from the runtime's own declarations."""


def _declarations(
    enums: Iterable[type[IntEnum]], structs: dict[str, dict[str, str]]
) -> str:
    lines = [
        f"enum {{ {', '.join(f'{each.name} = {each.value}' for each in enum)} }};"
        for enum in enums
    ]
    for name, fields in structs.items():
        members = (f"    {kind} {field};" for field, kind in fields.items())
        lines += ["", "typedef struct {", *members, f"}} {name};"]
    return "\n".join(lines).replace("* ", "*") + "\n"


def c_file(name: str, included: set[str]) -> str:
    """A file with the local headers that it includes put in, each once."""
    if name in included:
        return ""
    included.add(name)
    if name in _INTERFACES:
        return _declarations(*_INTERFACES[name])
    text = (TEMPLATES / "c" / name).read_text(encoding="utf-8")
    text = text.replace("#pragma once\n", "")
    return _LOCAL_INCLUDE.sub(lambda found: c_file(found[1], included), text)


def _triton() -> str:
    paths = (TEMPLATES / "triton" / f"{name}.py" for name in _TRITON_FILES)
    texts = (path.read_text(encoding="utf-8") for path in paths)
    return "".join(re.sub(_DOCSTRING_OR_IMPORT, "", text) for text in texts)


def string_constant(name: str, text: str, start: str = "") -> str:
    """An assignment of kernel text, after the expression `start` if there is one."""
    text = re.sub(r"\n{3,}", "\n\n", text).strip()
    assert '"""' not in text
    return f'{name} = {f"{start} + " if start else ""}r"""\n{text}\n"""\n'


def shared_text_module() -> str:
    """As Python, so that a vendored package needs no data files."""
    prelude = c_file("prelude.h", included := set[str]())
    header = c_file("draws.h", included) + c_file("loops.h", included)
    return "\n".join(
        [
            '"""The C and Triton that all optimizers\' kernels share."""\n',
            string_constant("C_PRELUDE", prelude),
            string_constant("C_POOL", c_file("pool.h", included)),
            string_constant("C_HEADER", header, "C_PRELUDE"),
            string_constant("C_DRIVER", c_file("driver.c", included), _BEFORE_A_DRIVER),
            string_constant("TRITON_HEADER", _triton()),
        ]
    )


def product_text_module() -> str:
    """Apart, as only a matrix method needs it."""
    included = {"prelude.h", "pool.h"}
    text = c_file("product.c", included) + c_file("narrow_product.c", included)
    return "\n".join(
        [
            '"""The C for products of matrices."""\n',
            "from .shared_text import C_POOL, C_PRELUDE\n",
            string_constant("C_PRODUCT", text, _BEFORE_A_DRIVER),
        ]
    )
