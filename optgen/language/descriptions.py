"""What hyperparameters are for: the `Args:` section of a docstring, and a few defaults."""

import inspect
import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace

from sympy import Symbol, preorder_traversal

from optgen.errors import SpecWarning, suggestion
from optgen.language.expressions import split
from optgen.language.program import Block, Check, Hyperparameter, expression_of, walk
from optgen.language.read_signature import RESERVED
from optgen.language.source import Source, position_in

# The section is what is indented below its title, or else the lines up to a blank one.
_SECTION = re.compile(r"^( *)Args: *$((?:\n\s*^\1 +\S.*)+|(?:\n *\S.*)*)", re.MULTILINE)
_ENTRY = re.compile(r"\s*([^\s:(]+)\s*(?:\(.*?\))?\s*:(.*)", re.DOTALL)
_CONVENTIONAL = {
    "lr": "the learning rate",
    "learning_rate": "the learning rate",
    "weight_decay": "the strength of the weight decay",
    "momentum": "the momentum coefficient",
}


def docstring(source: Source) -> str:
    return inspect.cleandoc(source.function.__doc__ or "")


def _entries(section: str) -> list[str]:
    """A line continues an entry if it lies deeper, or follows at once with no colon."""
    entries: list[str] = []
    depth = 0
    for gap, indent, text in re.findall(r"(\n\s*?)( *)(\S.*)", section):
        if entries and (len(indent) > depth or (gap == "\n" and ":" not in text)):
            entries[-1] += gap + indent + text
        else:
            entries.append(indent + text)
            depth = len(indent)
    return entries


def read_docstring(
    source: Source, names: Collection[str], warnings: list[SpecWarning]
) -> tuple[str, dict[str, str]]:
    """The docstring without its `Args:` section, and what that says of the `names`."""
    described: dict[str, str] = {}
    strays: list[str] = []

    def take(section: re.Match[str]) -> str:
        kept = []
        for entry in _entries(section[2]):
            match = _ENTRY.match(entry)
            # Python normalises the names in the signature in the same way.
            name = unicodedata.normalize("NFKC", match[1]) if match else ""
            if match and name in names and name not in described:
                described[name] = re.sub(r"\s*\n\s*", " ", match[2].strip())
            else:
                kept.append(entry)
                strays.extend([match[1]] if match else [])
        return "\n".join([f"{section[1]}Notes:", *kept]) if kept else ""

    text, found = _SECTION.subn(take, docstring(source))
    known = {*inspect.signature(source.function).parameters, *RESERVED}
    for name in strays:
        near = suggestion(name, set(names) - set(described))
        if near and unicodedata.normalize("NFKC", name) not in known:
            warnings.append(_stray_warning(source, name, near))
    return re.sub(r"\n\s*\n", "\n\n", text).strip() if found else text, described


def _stray_warning(source: Source, name: str, near: str) -> SpecWarning:
    place = source.position(source.tree)
    for line in range(place.line, (source.tree.end_lineno or place.line) + 1):
        text = source.lines[line - 1]
        if match := re.match(rf"(\s*){re.escape(name)}\s*[:(]", text):
            place = position_in(place.file, line, len(match[1]), text)
            break
    return SpecWarning(f"`Args:` describes `{name}`, which is no argument{near}", place)


def _only_pads_denominators(name: str, body: Block) -> bool:
    """Whether each use of `name`, asserts aside, has the form `x / (y + name)`."""
    symbol = Symbol(name)
    roots = (expression_of(s) for s in walk(body) if not isinstance(s, Check))
    nodes = [node for root in roots for node in preorder_traversal(root)]
    products = (split(node) for node in nodes if node.is_Mul)
    below = (split(args[1]) for op, args in products if op == "div")
    padded = sum(op == "add" and symbol in args for op, args in below)
    return 0 < padded == nodes.count(symbol)


def with_conventional_doc(hyper: Hyperparameter, body: Block) -> Hyperparameter:
    """Describes `hyper` by its name, if it has no description and the name is certain."""
    doc = ""
    if hyper.name in ("eps", "epsilon") and _only_pads_denominators(hyper.name, body):
        doc = "added to the denominator"
    elif isinstance(hyper.default, tuple):
        doc = (
            "the coefficients of the running averages" if hyper.name == "betas" else ""
        )
    elif not isinstance(hyper.default, bool | str):
        doc = _CONVENTIONAL.get(hyper.name, "")
    return replace(hyper, doc=hyper.doc or doc)
