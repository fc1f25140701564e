"""What a notebook shows for a spec or a patch. It loads neither torch nor Jinja."""

from collections.abc import Mapping
from typing import Any

from optgen import limits
from optgen.errors import OptgenError
from optgen.explaining.layout import for_notebook
from optgen.explaining.listing import Listing, listing
from optgen.explaining.reading import Equations, read_program
from optgen.explaining.simplifying import simplified
from optgen.ir.algorithm import lower
from optgen.language.declarations import Definition


def listing_of(spec: Equations, settings: Mapping[str, Any]) -> Listing:
    with limits.deep_recursion():
        return listing(simplified(spec, settings))


def mistake(spec: Equations) -> str | None:
    try:
        program = read_program(spec)
        if isinstance(spec, Definition):
            lower(program)
    except OptgenError as error:
        return str(error)
    return None


def equations(spec: Equations) -> str | None:
    """None for one with a mistake, so that the notebook shows that in their place."""
    if mistake(spec):
        return None
    try:
        return for_notebook(listing_of(spec, {}))
    except Exception:
        if isinstance(spec, Definition):
            raise
        return None  # A patch's other mistakes are found only once it is in a spec.
