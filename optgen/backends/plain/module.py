"""Puts a plain module together: the classes, their functions, and the helpers in use."""

import ast
from collections.abc import Collection, Sequence

from optgen import limits, runtime_index
from optgen.backends.plain.borrowing import borrowed_helpers
from optgen.backends.plain.classes import class_source
from optgen.backends.plain.functions import step_function
from optgen.backends.plain.refusals import refuse_uneven_sums
from optgen.backends.plain.traits import Traits
from optgen.backends.templates import render
from optgen.errors import OptgenError
from optgen.ir.algorithm import Algorithm

PLAIN_IMPLEMENTATIONS = ("single", "foreach", "fused")
PLAIN_IMPORTS = {
    "copy": "",
    "functools": "",
    "math": "",
    "torch": "",
    "Callable": "collections.abc",
    "Iterable": "collections.abc",
    "Sequence": "collections.abc",
    "SimpleNamespace": "types",
    "Any": "typing",
    "NamedTuple": "typing",
    "Tensor": "torch",
}
"""All that a plain module may import, and from where."""


def plain_code(
    algorithms: Sequence[Algorithm],
    class_names: Sequence[str],
    prefixes: Sequence[str],
    only: Collection[str],
) -> str:
    """A module's definitions, with no imports."""
    if lacking := [name for name in only if name not in PLAIN_IMPLEMENTATIONS]:
        raise OptgenError(
            f"plain code has no `{lacking[0]}` implementation, which needs the support "
            f"code; choose among {', '.join(PLAIN_IMPLEMENTATIONS)}, or leave out --plain"
        )
    chosen = [name for name in PLAIN_IMPLEMENTATIONS if name in only]
    for algorithm in algorithms:
        refuse_uneven_sums(algorithm)
    with limits.deep_recursion():
        specs = [
            Traits(algorithm, chosen, prefix)
            for algorithm, prefix in zip(algorithms, prefixes, strict=True)
        ]
        # The specs of a module share one helper for their totals.
        simple = all(spec.simple_totals for spec in specs)
        for spec in specs:
            spec.simple_totals = simple
        classes = [class_source(*pair) for pair in zip(specs, class_names, strict=True)]
        functions = [step_function(spec, name) for spec in specs for name in chosen]
    code = "\n\n".join([*classes, *functions])
    return "\n\n".join([code, *_helpers(code, specs, chosen)])


def _helpers(code: str, specs: Sequence[Traits], only: Sequence[str]) -> list[str]:
    """The helpers that `code` calls, and those that they call."""
    library = render(
        "plain/helpers.py.jinja",
        only=only,
        complex=any(spec.complex for spec in specs),
        shaped=any(spec.shaped for spec in specs),
        simple_totals=all(spec.simple_totals for spec in specs),
        casts=any(spec.casts for spec in specs),
        broadcasts=any(spec.algorithm.small_slots for spec in specs),
        optional=any(spec.may_lack_tensors for spec in specs),
    )
    lines, sources = library.split("\n"), {}
    for node in ast.parse(library).body:
        assert isinstance(node, ast.FunctionDef | ast.ClassDef)
        start = min(part.lineno for part in [node, *node.decorator_list])
        sources[node.name] = "\n".join(lines[start - 1 : node.end_lineno])
    sources |= borrowed_helpers()
    needed: set[str] = set()
    pending = [code]
    while pending:
        found = runtime_index.global_names(pending.pop()) & sources.keys() - needed
        needed |= found
        pending += [sources[name] for name in found]
    return [source for name, source in sources.items() if name in needed]
