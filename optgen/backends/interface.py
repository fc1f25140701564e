"""What users see of a generated optimizer: its signatures."""

from dataclasses import dataclass
from typing import Any

from optgen.backends.code import python_literal
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import everything, postorder
from optgen.language.declarations import State
from optgen.language.program import REQUIRED, Hyperparameter
from optgen.runtime.core.keywords import KEYWORDS, TORCH_KEYWORDS


def nullable(algorithm: Algorithm) -> tuple[str, ...]:
    """The hyperparameters that may be None, or hold it."""
    nodes = algorithm.nodes + everything(r.test for r in algorithm.requirements)
    tests = [n for n in nodes if n.op == "equals" and n.attr is None]
    tested = {node.attr[0] for node in postorder(tests) if node.op == "hyper"}
    return tuple(
        hyper.name
        for hyper in algorithm.program.hyperparameters
        if hyper.name in tested
        or hyper.default is None
        or isinstance(hyper.default, tuple)
        and None in hyper.default
    )


def _annotation(default: Any) -> str:
    if isinstance(default, tuple):
        return f"tuple[{', '.join(map(_annotation, default)) or '()'}]"
    if default is None or default is REQUIRED:
        return "Any"
    return (
        type(default).__name__ if isinstance(default, bool | str) else "float | Tensor"
    )


def _declaration(hyper: Hyperparameter, algorithm: Algorithm) -> str:
    annotation, optional = _annotation(hyper.default), nullable(algorithm)
    if hyper.name in algorithm.tables and isinstance(hyper.default, tuple):
        annotation = f"Sequence[{_annotation(next(iter(hyper.default), None))}]"
    annotation += " | None" * (
        hyper.name in optional
        and annotation != "Any"
        and not isinstance(hyper.default, tuple)
    )
    return f"{hyper.name}: {annotation}" + (
        "" if hyper.default is REQUIRED else f" = {python_literal(hyper.default)}"
    )


@dataclass(frozen=True)
class Constructor:
    self_name: str
    arguments: list[str]
    keywords: dict[str, str]
    """The common keywords, with their descriptions."""


def constructor(algorithm: Algorithm) -> Constructor:
    program = algorithm.program
    declared = {h.name: _declaration(h, algorithm) for h in program.hyperparameters}
    divides = algorithm.has_matrices and "replica_group" not in declared
    taken = {"process_group": algorithm.totals, "replica_group": divides}
    common = {name: x for name, x in KEYWORDS.items() if taken.get(name, True)}
    declared |= {n: f"{n}: {x.annotation} = {x.default!r}" for n, x in common.items()}
    declared["*"] = "*"
    tail = program.conventions.keywords.split()
    order = [h.name for h in program.hyperparameters if h.name not in tail] + tail
    order += [name for name in ("*", *common) if name not in order]
    # Python has no required argument after one with a default, except by keyword.
    defaults = ["=" in declared[name] for name in order[: order.index("*")]]
    late = [i for i, has in enumerate(defaults) if not has and any(defaults[:i])]
    if late:
        order.insert(late[0], order.pop(order.index("*")))
    self_name = Names(taken=declared).fresh("self")
    return Constructor(
        self_name,
        [self_name, "params: Params", *(declared[name] for name in order)],
        {name: keyword.description for name, keyword in common.items()},
    )


def step_inputs(algorithm: Algorithm) -> dict[str, str]:
    """The keywords of `step`, each with what it takes."""
    return {
        each.key: (
            "one number"
            if each.is_scalar
            else "a tensor for each parameter, in a list or in a dict by parameter"
        )
        for each in algorithm.program.inputs
    }


def group_keys(algorithm: Algorithm) -> tuple[str, ...]:
    return tuple(
        word
        for word in algorithm.program.conventions.keywords.split()
        if word in TORCH_KEYWORDS
    )


@dataclass(frozen=True)
class Functional:
    arguments: list[str]
    grads: str
    states: dict[str, str]
    group: dict[str, str]
    options: str


def functional(algorithm: Algorithm, stores_step: bool) -> Functional:
    hypers = algorithm.program.hyperparameters
    names = Names(taken=["params", *KEYWORDS, *(hyper.name for hyper in hypers)])
    grads, states = names.fresh("grads"), {}
    for slot in algorithm.slots:
        declared = slot.stored.declared
        if isinstance(declared, State):
            plain = declared.key if declared.key.isascii() else slot.stored.name
            states[declared.key] = names.fresh(
                declared.argument or f"{plain}s".replace(".", "_").replace("#", "_")
            )
    if stores_step:
        states["step"] = names.fresh("state_steps")
    arguments = ["params: Sequence[Tensor]", f"{grads}: Sequence[Tensor]"]
    arguments += [f"{name}: list[Any]" for name in states.values()] + ["*"] * bool(
        hypers
    )
    group = {}
    for hyper in hypers:
        parts = [names.fresh(part) for part in hyper.parts]
        arguments += [
            _declaration(hyper, algorithm),
            *(f"{part}: Any = None" for part in parts),
        ]
        group[hyper.name] = (
            f"joined_parts({', '.join([hyper.name, *parts])})" if parts else hyper.name
        )
    options = names.fresh("options")
    return Functional([*arguments, f"**{options}: Any"], grads, states, group, options)
