"""A built class is pickled as its spec, and compiled again where it is opened."""

from optgen.language.program import Program
from optgen.output.loaded import picklable, run_source
from optgen.pickling.spec_json import from_json, to_json

_by_source: dict[str, type] = {}
"""Specs that give the same code share a class, and with it their kernels."""
_by_spec: dict[str, type] = {}


def spec_class(program: Program, source: str) -> type:
    """The class that `source`, generated from `program`, defines."""
    if source not in _by_source:
        generated, text = run_source(source, program.name), to_json(program)
        cls = picklable(generated, load_spec_class, text)
        _by_spec[text] = _by_source.setdefault(source, cls)
    return _by_source[source]


def load_spec_class(text: str) -> type:
    """Pickles name this function, so it can never move."""
    from optgen.compiler import build_class  # The compiler imports this module.

    if text not in _by_spec:
        _by_spec[text] = build_class(from_json(text))
    return _by_spec[text]
