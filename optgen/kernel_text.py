"""The C and Triton that all optimizers share, joined from the files in `templates/`."""

import re
from pathlib import Path

from optgen.runtime.native_c import interface

TEMPLATES = Path(__file__).parent / "templates"
_TRITON_FILES = ("preamble", "arithmetic", "tiles", "formats", "arguments")
_DOCSTRING_OR_IMPORT = r'(?m)\A"""[^"]*"""|^from \.\w+ import (\([^)]*\)|.*)'
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def c_interface() -> str:
    """What the C files include as "interface.h"."""
    lines = [
        f"enum {{ {', '.join(f'{each.name} = {each.value}' for each in enum)} }};"
        for enum in (interface.CFormat, interface.CRounding, interface.CMode)
    ]
    for name, fields in interface.C_STRUCTS.items():
        members = (f"    {kind} {field};" for field, kind in fields.items())
        lines += ["", "typedef struct {", *members, f"}} {name};"]
    return "\n".join(lines).replace("* ", "*") + "\n"


def _c_file(name: str, included: set[str]) -> str:
    """A file with the local headers that it includes put in, each once."""
    if name in included:
        return ""
    included.add(name)
    if name == "interface.h":
        return c_interface()
    text = (TEMPLATES / "c" / name).read_text(encoding="utf-8")
    text = text.replace("#pragma once\n", "")
    return _LOCAL_INCLUDE.sub(lambda found: _c_file(found[1], included), text)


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
    prelude = _c_file("prelude.h", included := set[str]())
    header = _c_file("draws.h", included) + _c_file("loops.h", included)
    return "\n".join(
        [
            '"""The C and Triton that all optimizers\' kernels share."""\n',
            string_constant("_C_PRELUDE", prelude),
            string_constant("C_HEADER", header, "_C_PRELUDE"),
            string_constant("C_DRIVER", _c_file("driver.c", included), "_C_PRELUDE"),
            string_constant("TRITON_HEADER", _triton()),
        ]
    )
