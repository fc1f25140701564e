"""What `optgen explain` and `Spec.explain` say of one spec, in each of their forms."""

import functools
from collections.abc import Mapping
from typing import Any

from optgen.errors import OptgenError
from optgen.explaining import text
from optgen.explaining.display import listing_of
from optgen.explaining.layout import for_notebook, for_paper
from optgen.explaining.listing import Listing
from optgen.explaining.pruning import pruned
from optgen.explaining.reading import Equations, read_program
from optgen.explaining.settings import check_keys, checked
from optgen.ir.algorithm import lower
from optgen.language.declarations import Patch
from optgen.language.latex import word
from optgen.language.read_signature import Signature


class Latex(str):
    """Source for a paper. A notebook shows it as it is, ready to be copied."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Explanation:
    """Its `str` is what `optgen explain` prints, and a notebook shows it typeset."""

    def __init__(
        self, spec: Equations, settings: Mapping[str, Any], defaults: bool
    ) -> None:
        self._spec, program = spec, read_program(spec)
        self._credit = [program.conventions.paper] * bool(program.conventions.paper)
        self._costs: list[str] = []
        if isinstance(spec, Patch):
            self.settings = settings = checked(program, settings, defaults)
            taken = [arg.arg for arg in Signature(spec.source).plain]
            shown = pruned(program, settings, taken) if settings else program
            self._text = text.of_patch(shown, spec.after)
        else:
            algorithm = lower(program)
            self.settings = settings = checked(program, settings, defaults)
            self._costs = text.cost_section(algorithm, settings)
            shown = pruned(program, settings) if settings else program
            self._text = text.of_spec(algorithm, shown, self._costs)

    @functools.cached_property
    def _listing(self) -> Listing:
        return listing_of(self._spec, self.settings)

    @property
    def latex(self) -> Latex:
        """What `optgen explain --latex` prints."""
        return Latex(for_paper(self._listing, [*self._credit, *self._costs]))

    def _repr_latex_(self) -> str:
        remarks = [" ".join(map(_as_prose, line.split())) for line in self._costs]
        return for_notebook(self._listing, remarks)

    def __repr__(self) -> str:
        return self._text


def _as_prose(piece: str) -> str:
    is_harmless = piece.isascii() and piece.strip("(),;:.").isalnum()
    return piece if is_harmless else f"${word(piece)}$"


def explain(
    spec: Equations,
    settings: Mapping[str, Any] | None,
    more: Mapping[str, Any],
    defaults: bool,
) -> Explanation:
    if not isinstance(settings, Mapping | None):
        raise OptgenError(f"settings: {settings!r} is not a dict")
    values = {**(settings or {}), **more}
    check_keys([read_program(spec)], values)
    return Explanation(spec, values, defaults)
