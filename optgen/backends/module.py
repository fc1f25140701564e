"""Puts the back ends' code for one optimizer together."""

from collections.abc import Callable, Collection
from typing import Any

from optgen import limits
from optgen.backends import describing, interface
from optgen.backends.checks import check_functions
from optgen.backends.code import python_literal
from optgen.backends.docstrings import class_docstring
from optgen.backends.fused import glue_function, stage_function, stage_record
from optgen.backends.hoisted import Hoisted
from optgen.backends.inplace import InPlaceWriter
from optgen.backends.names import Names
from optgen.backends.native import native_sources
from optgen.backends.shapes import shape_functions
from optgen.backends.templates import render
from optgen.ir.algorithm import Algorithm
from optgen.ir.guards import condition
from optgen.ir.nodes import Kind, Node
from optgen.ir.stages import schedule
from optgen.language.program import REQUIRED


class _Parts:
    """What the back ends of one optimizer share, and the definitions that they add."""

    def __init__(self, algorithm: Algorithm, stem: str) -> None:
        self.algorithm, self.prefix = algorithm, f"_{stem}"
        self.scalars_class = f"_{stem.title().replace('_', '')}Scalars"
        self.schedule = schedule(algorithm)
        self.host = Hoisted(algorithm, Names(), "s.")
        self.definitions: list[str] = []

    def in_place(self, name: str) -> str:
        writer = InPlaceWriter(self.algorithm, self.host, lists=name == "foreach")
        self.definitions.append(
            writer.function(f"{self.prefix}_{name}", self.scalars_class)
        )
        return f"InPlace({name!r}, {self.prefix}_{name})"

    def text(self, language: str, source: str) -> str:
        name = f"{self.prefix}_{language}".upper()
        self.definitions.append(f'{name} = """\n{source}"""')
        return f"{language}={name}"


def _native(parts: _Parts) -> str:
    sources = native_sources(parts.algorithm, parts.schedule).items()
    return f"Native({', '.join(parts.text(*source) for source in sources)})"


BACK_ENDS: dict[str, Callable[[_Parts], str]] = {
    "single": lambda parts: parts.in_place("single"),
    "foreach": lambda parts: parts.in_place("foreach"),
    "fused": lambda parts: "Fused()",
    "native": _native,
}
"""Each adds its definitions, and returns the runtime object that runs them."""


def reach(algorithm: Algorithm) -> str:
    if algorithm.has_matrices:
        return "matrix"
    return (
        "axis"
        if algorithm.shaped
        else "tensor" if "reduce" in algorithm.ops else "element"
    )


def _traits(algorithm: Algorithm) -> dict[str, Any]:
    """The fields of the runtime's `Rule` that differ from their defaults."""
    conventions, ops = algorithm.program.conventions, algorithm.ops
    own_shapes = any(slot.variable.kind is Kind.SHAPED for slot in algorithm.slots)
    ranks = [len(n.args[1].args) for n in algorithm.nodes if n.op == "reshape"]
    ranks += [len(slot.sizes.args) for slot in algorithm.slots if slot.sizes]
    by_shape = algorithm.shaped or not ops.isdisjoint(["shape", "numel"])
    traits = {
        "nullable": (interface.nullable(algorithm), ()),
        "group_keys": (interface.group_keys(algorithm), ()),
        "group_constants": (dict(conventions.group_constants), {}),
        "step": (conventions.step or ("tensor" if "step" in ops else None), "tensor"),
        "eager_state": (conventions.eager_state, False),
        "sparse": (conventions.sparse, None),
        "complex": (
            conventions.complex and not own_shapes and not algorithm.has_matrices,
            True,
        ),
        "reach": (reach(algorithm), "element"),
        "facts": ("shape" if by_shape else "ndim" if "ndim" in ops else None, None),
        "rank": (max([2, *ranks]) if algorithm.shaped else 0, 0),
        "decomposes": (algorithm.decomposes, False),
        "totals": (algorithm.totals, ()),
    }
    return {
        name: value for name, (value, default) in traits.items() if value != default
    }


def optimizer_source(
    algorithm: Algorithm, stem: str, class_name: str, only: Collection[str]
) -> str:
    """One optimizer's definitions, with no imports. `stem` names its functional form."""
    with limits.deep_recursion():
        return _source(algorithm, stem, class_name, only)


def _source(
    algorithm: Algorithm, stem: str, class_name: str, only: Collection[str]
) -> str:
    parts, program = _Parts(algorithm, stem), algorithm.program
    prefix, plan = parts.prefix, parts.schedule
    implementations = [
        back_end(parts) for name, back_end in BACK_ENDS.items() if name in only
    ]
    stages = {
        f"{prefix}_stage_{index}": stage for index, stage in enumerate(plan.stages)
    }
    glue = glue_function(
        algorithm,
        plan,
        parts.host,
        f"{prefix}_staged",
        parts.scalars_class,
        f"{prefix.upper()}_STAGES",
    )
    extras: dict[str, list[Node] | Node] = {"switches": list(plan.switches)}
    if program.conventions.sparse:
        extras["rows_suffice"] = condition(algorithm.rows_suffice)
    starts = {
        slot: f"{prefix}_start_{i}"
        for i, slot in enumerate(algorithm.slots)
        if slot.init.op != "const"
    }
    checks = list(check_functions(algorithm, prefix))
    if shapes := shape_functions(algorithm, f"{prefix}_check_shapes"):
        checks.append(("shapes", f"{prefix}_check_shapes", shapes))
    shared_inputs = describing.shared_inputs_function(
        algorithm, f"{prefix}_shared_inputs"
    )
    methods = {
        f"{prefix}_method_{index}": method
        for index, method in enumerate(algorithm.methods)
    }
    traits = _traits(algorithm)
    return render(
        "optimizer.py.jinja",
        name=program.name,
        class_name=class_name,
        stem=stem,
        prefix=prefix,
        scalars=parts.host.record(parts.scalars_class, f"{prefix}_scalars", extras),
        definitions=parts.definitions,
        stage_functions=[
            stage_function(algorithm, plan, stage, name)
            for name, stage in stages.items()
        ],
        stage_records=[
            stage_record(plan, stage, name) for name, stage in stages.items()
        ],
        glue=glue,
        descriptions=[
            describing.layout_function(algorithm, f"{prefix}_layout"),
            *(
                describing.start_function(algorithm, slot, name)
                for slot, name in starts.items()
            ),
            *(source for _, _, source in checks),
            *(
                describing.method_function(algorithm, method, name)
                for name, method in methods.items()
            ),
            *filter(None, [shared_inputs]),
            describing.trace_function(algorithm, f"{prefix}_trace"),
        ],
        defaults=python_literal(
            {
                h.name: ... if h.default is REQUIRED else h.default
                for h in program.hyperparameters
            }
        ),
        states=[
            describing.state_record(algorithm, slot, starts.get(slot))
            for slot in algorithm.slots
        ],
        implementations=implementations,
        checks={when: name for when, name, _ in checks},
        has_shared_inputs=shared_inputs is not None,
        traits=traits,
        doc=class_docstring(algorithm),
        hyperparameters=[hyper.name for hyper in program.hyperparameters],
        constructor=interface.constructor(algorithm),
        methods=methods,
        functional=interface.functional(
            algorithm, traits.get("step", "tensor") is not None
        ),
    )
