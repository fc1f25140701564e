"""Gives each name the symbol that a paper would use, and no two names the same one."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from optgen.explaining.outline import label
from optgen.language.latex import GREEK, accented, greek_name, letters, unbroken, word

_USUAL = {
    "lr": r"\eta", "learning_rate": r"\eta", "weight_decay": r"\lambda", "wd": r"\lambda",
    "lambd": r"\lambda", "lambda_": r"\lambda", "momentum": r"\mu", "eps": r"\epsilon",
    "update": "u", "dim": "i", "_": "i",
}  # fmt: skip
"""For a name, its symbol where no other name is spelt so."""
_IN_COMPOUNDS = ("lr", "wd", "eps")
_ACCENTS = ("hat", "bar", "tilde")


@dataclass(frozen=True)
class Glyph:
    stem: str
    labels: tuple[str, ...] = ()
    primes: int = 0
    is_word: bool = False

    def tex(self, *indices: str) -> str:
        below = ",".join([*self.labels, *indices])
        below = below if len(below) < 2 else f"{{{below}}}"
        return self.stem + "'" * self.primes + (f"_{below}" if below else "")


def _letter(text: str, usual: Collection[str] = ()) -> str | None:
    if text in usual:
        return _USUAL[text]
    if text in GREEK:
        return f"\\{text}"
    if len(letters(text)) != 1:
        return None
    bare, accents = accented(text)
    name = greek_name(bare) if len(bare) == 1 else None
    if not name and not (bare.isascii() and bare.isalpha()):
        return None
    tex = f"\\{name}" if name else bare
    for accent in accents:
        tex = f"\\{accent}{{{tex}}}"
    return tex


def _spelt(text: str, usual: Collection[str] = ()) -> Glyph | None:
    """A letter, with what accent, number or short label `text` gives it."""
    rest, _, last = text.rpartition("_")
    if last in _ACCENTS and (inner := _spelt(rest, usual)):
        return replace(inner, stem=f"\\{last}{{{inner.stem}}}")
    if stem := _letter(text, usual):
        return Glyph(stem)
    numbered = re.fullmatch(r"(\D+?)_?([0-9]{1,4})", text)
    if numbered and (stem := _letter(numbered[1], usual)):
        return Glyph(stem, (numbered[2],))
    if not re.fullmatch(r"[^_]{1,12}_[^_]{1,12}", text):
        return None
    for main, other in ((rest, last), (last, rest)):
        # `adamw_lr` is a rate and `lr_decay` is none; `m_t` would pass for `m` at step t.
        is_one = main == last or other in ("max", "min")
        if (stem := _letter(main, usual if is_one else ())) and other != "t":
            return Glyph(stem, (_letter(other) or unbroken(word(other)),))
    return None


def _as_word(text: str) -> Glyph:
    return Glyph(word(text, "mathit"), is_word=True)


class Symbols:
    """The symbols of one procedure."""

    def __init__(self) -> None:
        self._glyphs: dict[str, Glyph] = {}
        self._taken: set[str] = set()

    def __getitem__(self, name: str) -> Glyph:
        return self._glyphs[name]

    def __contains__(self, name: str) -> bool:
        return name in self._glyphs

    def claim(
        self, name: str, wishes: Iterable[Glyph], has_indices: bool = False
    ) -> None:
        """The first of `wishes` that is free; or else the last, with primes."""

        def choices() -> Iterator[Glyph]:
            for glyph in wishes:
                yield glyph
            for primes in range(1, 3):
                yield replace(glyph, primes=primes)
            for count in range(4, 1 << 20):
                yield replace(glyph, labels=(*glyph.labels, f"({count})"))

        for glyph in choices():
            forms = {glyph.tex(), *([glyph.tex("0"), glyph.tex("1")] * has_indices)}
            if self._taken.isdisjoint(forms):
                self._glyphs[name] = glyph
                self._taken |= forms
                return

    def name_all(
        self, names: Iterable[str], switches: Collection[str], indexed: Collection[str]
    ) -> None:
        """In the order of `names`, but those that are spelt as letters choose first."""
        waiting = [name for name in dict.fromkeys(names) if name not in self]
        for name in sorted(waiting, key=lambda name: _spelt(label(name)) is None):
            text = label(name)
            usual = _spelt(text, _USUAL if text in _USUAL else _IN_COMPOUNDS)
            wishes = [*filter(None, [usual, _spelt(text)]), _as_word(text)]
            if usual and usual.labels[-1:] in (("0",), ("1",)):
                # `d0` beside a state `d`, whose first value is d_0.
                wishes.insert(-1, replace(usual, labels=(f"({usual.labels[-1]})",)))
            twins = [
                glyph for other, glyph in self._glyphs.items() if label(other) == text
            ]
            if twins or text == "_" or len(letters(text)) == 1:
                wishes = [replace(twins[0], primes=0)] if twins else wishes[:1]
            elif name in switches:
                wishes = wishes[-1:]
            self.claim(name, wishes, name in indexed)

    def alias(self, name: str, glyph: Glyph) -> None:
        """Gives `name` the symbol that it has outside this procedure."""
        self._glyphs[name] = glyph
        self._taken.add(glyph.tex())
