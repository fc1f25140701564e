"""The passes over an outline, in order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sympy import Expr

from optgen.explaining.folding import Folder, Knowledge
from optgen.explaining.helpers import only_called, specialised, with_small_ones_inlined
from optgen.explaining.kinds import FULL, NUMBER, kinds_of_outline
from optgen.explaining.outline import STEP, Outline, present
from optgen.explaining.outlining import read_outline
from optgen.explaining.pruning import Pruner, needed
from optgen.explaining.reading import Equations
from optgen.explaining.tidying import Joiner, with_tuples_apart, without_shortcuts
from optgen.explaining.time_indices import with_time_indices
from optgen.explaining.trees import WHOLE, parts
from optgen.language.expressions import call, literal
from optgen.language.program import Block, assigned

_ROUNDS = 50
"""Each round keeps the meaning, so stopping early only leaves more to read."""


def simplified(spec: Equations, settings: Mapping[str, Any]) -> Outline:
    outline = only_called(read_outline(spec, settings))
    for _ in range(_ROUNDS):
        before, outline = outline, _with_used_states(_pruned(outline))
        for change in (specialised, with_small_ones_inlined, _joined):
            # Each judges by sizes and counts that the passes before it must have settled.
            if outline == before:
                outline = only_called(change(outline))
        if outline == before:
            break
    used = _used(outline)
    return replace(
        with_time_indices(outline),
        arguments={name: x for name, x in outline.arguments.items() if name in used},
        inputs=tuple(each for each in outline.inputs if each.name in used),
    )


def _pruned(outline: Outline) -> Outline:
    kinds, arguments = kinds_of_outline(outline), outline.arguments
    switches = {name for name, x in arguments.items() if isinstance(x.value, bool)}
    pruner = Pruner(Folder(kinds, STEP, switches), outline.stored)
    known = Knowledge({name: x.value for name, x in arguments.items() if x.is_fixed})

    def counted(node: Expr) -> Expr:
        op, args = parts(node)
        kind = kinds.of(args[0]) if op == "numel" else None
        return (
            call(op, WHOLE) if kind == FULL else literal(1) if kind == NUMBER else node
        )

    def change(block: Block, results: set[str]) -> Block:
        block = needed(pruner.block(block, known)[0], results)[0]
        return with_tuples_apart(without_shortcuts(block, pruner, arguments))

    outline = outline.with_nodes(counted).with_blocks(change)
    return only_called(
        outline.with_first_values(lambda x: pruner.folder.folded(x, known)[0])
    )


def _joined(outline: Outline) -> Outline:
    joiner = Joiner(kinds_of_outline(outline), outline.param, outline.stored)
    return outline.with_blocks(joiner.block)


def _used(outline: Outline) -> set[str]:
    found = {present(x.name) for x in outline.nodes() if x.is_Symbol}
    return found.union(*map(assigned, outline.blocks()))


def _with_used_states(outline: Outline) -> Outline:
    used = _used(outline)
    starts = tuple(start for start in outline.starts if start.name in used)
    return only_called(replace(outline, starts=starts))
