"""The single-tensor, foreach and fused functions, and the spec's own methods."""

from dataclasses import dataclass

from optgen.backends.plain import forms
from optgen.backends.plain.expressions import ExpressionWriter
from optgen.backends.plain.kernels import FusedWriter
from optgen.backends.plain.numbers import Numbers
from optgen.backends.plain.statements import StatementWriter
from optgen.backends.plain.states import Access, accesses, viewed
from optgen.backends.plain.traits import Traits, names_read
from optgen.backends.templates import render
from optgen.ir.algorithm import LoweredMethod
from optgen.ir.nodes import make, postorder


def step_function(traits: Traits, implementation: str) -> str:
    algorithm, lists = traits.algorithm, implementation == "foreach"
    numbers = Numbers(traits)
    fused = FusedWriter(numbers) if implementation == "fused" else None
    writer = fused or StatementWriter(numbers, lists)
    equations = writer.equations()
    states = accesses(writer)
    return render(
        f"plain/{implementation}.py.jinja",
        traits=traits,
        p=writer.p,
        g=writer.variable(algorithm.grad),
        t=numbers(make("step")).text,
        numbers=numbers.lines(),
        numbers_vary=bool(names_read(numbers.lines()) & {"param", "new"}),
        states=states,
        inputs={
            writer.variable(x): each.key for x, each in algorithm.tensor_inputs.items()
        },
        equations=equations,
        reads_gradient=algorithm.grad in traits.variables_read,
        used=names_read([*numbers.lines(), *equations]),
        shaped_like=numbers.shaped_like,
        kernels=fused.kernels if fused else [],
    )


@dataclass(frozen=True)
class MethodSource:
    name: str
    doc: str
    modes: dict[str, bool]
    numbers: list[str]
    t: str | None
    p: str
    states: list[Access]
    lines: list[str]
    uses_dtype: bool
    results: dict[str, str]
    """The new value of each stored tensor that it changes."""
    moves_in: bool
    """Whether it may make a state the weights, which may be narrower."""


def method_source(traits: Traits, method: LoweredMethod) -> MethodSource:
    algorithm, numbers = traits.algorithm, Numbers(traits)
    writer = ExpressionWriter(algorithm, numbers.names, numbers)
    slots = algorithm.tensor_slots + algorithm.small_slots
    states = dict(zip((slot.variable for slot in slots), accesses(writer), strict=True))
    for variable, state in states.items():
        if state.kind in ("number", "shared"):
            writer.forms[variable] = forms.NUMBER
    values = {v: value for v, value in method.results.items() if value is not v}
    results = {}
    for (variable, value), code in zip(
        values.items(), writer.values(list(values.values())), strict=True
    ):
        # All values are computed before any is stored, so none may be another's tensor.
        text = (
            f"{code.within(9)}.clone()"
            if set(viewed(value)) - {variable}
            else code.text
        )
        own = states.get(variable)
        if own and own.optional:
            text = f"None if {own.stored} is None else {text}"
        results[own.stored if own else "param"] = text
    nodes = postorder(values.values())
    return MethodSource(
        name=method.method.name,
        doc=method.method.doc,
        modes=method.modes,
        numbers=numbers.lines(),
        t=numbers(make("step")).text if make("step") in nodes else None,
        p=writer.p,
        states=[state for variable, state in states.items() if variable in nodes],
        lines=writer.lines,
        uses_dtype="dtype" in names_read([*writer.lines, *results.values()]),
        results=results,
        moves_in=any(
            slot.variable in viewed(values.get(algorithm.param, algorithm.param))
            for slot in algorithm.tensor_slots
        ),
    )
