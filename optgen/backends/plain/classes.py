"""The plain class: its constructor, its checkpoints and its `step`."""

import builtins
from typing import Any

from optgen.backends import interface
from optgen.backends.code import python_literal
from optgen.backends.plain.checks import agreement, check_lines
from optgen.backends.plain.documenting import class_docstring
from optgen.backends.plain.functions import method_source
from optgen.backends.plain.numbers import Numbers
from optgen.backends.plain.states import NOT_HALF, Allocation, dtype_of
from optgen.backends.plain.traits import KEYWORDS, Traits, names_read
from optgen.backends.templates import render
from optgen.ir.nodes import TRUE, make

_WIDEST_DISPLAY = 69
"""A longer dict gets a line for each entry."""
_MOST_LINES_IN_STEP = 8
"""A longer allocation gets a method of its own."""


def _without_tensors(argument: str) -> str:
    declaration, equals, default = argument.partition(" = ")
    return declaration.replace("float | Tensor", "float") + equals + default


def _signature(traits: Traits) -> tuple[str, list[str]]:
    full = interface.constructor(traits.algorithm)
    left_out = set(full.keywords) - set(KEYWORDS)
    rest = [a for a in full.arguments[2:] if a.partition(":")[0] not in left_out]
    # Any number may be a tensor, but only a learning rate commonly is.
    rest = [a if a.startswith("lr:") else _without_tensors(a) for a in rest]
    rest = [a.replace(": ImplementationName", ": str") for a in rest]
    return full.self_name, [full.self_name, "params: Iterable[Any]", *rest]


def _hides_a_name(hyperparameter: str) -> bool:
    """Whether the constructor's own code may need this name for something else."""
    needed = hyperparameter in ("torch", "math", "defaults")
    return needed or hasattr(builtins, hyperparameter) or hyperparameter.startswith("_")


def _constructor(traits: Traits) -> dict[str, Any]:
    hypers = [hyper.name for hyper in traits.program.hyperparameters]
    hides = any(map(_hides_a_name, hypers))
    numbers = Numbers(traits, "given" if hides else "", checked=False)
    numbers.options_are_arguments = True
    checks = check_lines(numbers, "arguments")
    shared = {}
    for slot in traits.algorithm.slots:
        if slot.stored.is_mode or slot.shared and slot.init.op == "const":
            shared[slot.stored.key] = python_literal(slot.init.attr)
        elif slot.shared:
            shared[slot.stored.key] = f"float({numbers(slot.init).text})"
    self_name, arguments = _signature(traits)
    *filling, calling = _defaults(traits, hides, shared)
    dropping = [
        line
        for key in traits.program.conventions.optional
        for line in (f"if defaults[{key!r}] is None:", f"    del defaults[{key!r}]")
    ]
    return {
        "self_name": self_name,
        "arguments": arguments,
        "hyperparameters": hypers,
        "hides_names": hides,
        "argument_checks": [*numbers.lines(), *checks],
        "defaults": [*filling, *dropping, calling],
    }


def _display(entries: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key!r}: {code}" for key, code in entries.items()) + "}"


def _defaults(traits: Traits, hides: bool, shared: dict[str, str]) -> list[str]:
    """The lines that fill the groups. Whoever loads them adds the keywords left out."""
    program, maximize = traits.program, {"maximize": "maximize"}
    constants = program.conventions.group_constants
    own = {} if hides else {h.name: h.name for h in program.hyperparameters}
    more = {key: python_literal(value) for key, value in constants.items()} | shared
    start = "given | " if hides else ""
    if "maximize" not in traits.group_keys:
        return [
            f"defaults: dict[str, Any] = {start}{_display(own | more)}",
            "if maximize:",
            '    defaults["maximize"] = True',
            "super().__init__(params, defaults)",
        ]
    if own and not more and len(_display(own)) <= _WIDEST_DISPLAY:
        whole = f"defaults | {_display(maximize)}"
        return [f"defaults = {_display(own)}", f"super().__init__(params, {whole})"]
    # Several entries to a line, where black would give each its own.
    rows: list[dict[str, str]] = [{}]
    for key, code in (own | maximize | more).items():
        room = 53 if len(rows) == 1 else 68
        if rows[-1] and len(_display(rows[-1] | {key: code})) > room:
            rows.append({})
        rows[-1][key] = code
    return [
        f"defaults: dict[str, Any] = {start}{_display(rows[0])}",
        *(f"defaults |= {_display(row)}" for row in rows[1:]),
        "super().__init__(params, defaults)",
    ]


def _checks(traits: Traits, when: str) -> list[str]:
    numbers = Numbers(traits, checked=False)
    lines = check_lines(numbers, when)
    return [*numbers.lines(), *lines]


def _batch_key(traits: Traits) -> list[str]:
    """What parameters must agree in, to go through one call."""
    ops = traits.algorithm.ops
    key = ["param.device", "param.dtype"]
    if not traits.reduces:
        key.append("type(param)")
    if traits.shaped or ops & {"shape", "numel"}:
        key.append("param.shape")
    elif "ndim" in ops:
        key.append("param.ndim")
    key += [
        f"param in inputs[{x.key!r}]" for x in traits.algorithm.tensor_inputs.values()
    ]
    if any(map(traits.algorithm.differs_within_a_batch, traits.algorithm.skips)):
        key.append("id(param)")
    if "is_sparse" in ops:
        key.append("param.grad.is_sparse")
    for slot in traits.number_states:
        name = repr(slot.stored.key)
        key.append(
            f"state[{name}].item()"
            if slot.exists is TRUE
            else f"float(state.get({name}, 0))"
        )
    return key


def _group_starts(traits: Traits) -> list[str]:
    """Lines that give a new group the numbers of its own that it was not `given`."""
    numbers, lines = Numbers(traits, "param_group"), []
    for slot in (each for each in traits.shared if each.per_group):
        key = slot.stored.key
        lines += [
            f"if {key!r} not in given:",
            f"    param_group[{key!r}] = {numbers(slot.init).text}",
        ]
    if traits.program.draws:
        lines += [
            'if param_group["seed"] is None:',
            '    param_group["seed"] = _default_seed()',
        ]
    return [*numbers.lines(), *lines]


def _group_aliases(traits: Traits) -> list[str]:
    """Lines that fill in what a new group's own keys imply."""
    marks, meanings = traits.program.conventions.group_aliases or ({}, {})
    lines = []
    for key, meaning in meanings.items():
        implied = (
            {meaning: f"param_group[{key!r}]"}
            if isinstance(meaning, str)
            else {name: python_literal(x) for name, x in meaning.items()}
        )
        lines.append(f"if is_marked and {key!r} in param_group:")
        lines += [f"    param_group.setdefault({k!r}, {x})" for k, x in implied.items()]
    test = f"{python_literal(marks)}.items() <= (self.defaults | param_group).items()"
    return lines and [f"is_marked = {test}", *lines]


def class_source(traits: Traits, class_name: str) -> str:
    algorithm, allocation = traits.algorithm, Allocation(traits)
    is_short = (
        len(allocation.lines) <= _MOST_LINES_IN_STEP and not allocation.has_locals
    )
    counted = ["step"] if traits.step else []
    needed = counted + [s.stored.key for s in traits.states if s.exists is TRUE]
    dtypes = {slot.stored.key: dtype_of(traits, slot) for slot in traits.states}
    methods = [method_source(traits, method) for method in algorithm.methods]
    if keeps_remainder := any(method.moves_in for method in methods):
        dtypes["weight_remainder"] = "torch.float32"
    return render(
        "plain/class.py.jinja",
        traits=traits,
        class_name=class_name,
        name=traits.program.name,
        doc=class_docstring(traits.program, traits.only),
        **_constructor(traits),
        parameter_checks=_checks(traits, "parameter"),
        step_checks=(step_checks := _checks(traits, "step")),
        checks_read=names_read(step_checks),
        t=traits.names().of(make("step"), ""),
        agreement=agreement(traits),
        allocation=allocation.lines,
        allocates_in_step=is_short and not traits.program.conventions.eager_state,
        needed_keys=needed,
        other_keys=[key for key in ("step", *dtypes) if key not in needed],
        own_dtypes={key: dtype for key, dtype in dtypes.items() if dtype},
        only_half=set(dtypes.values()) == {NOT_HALF},
        number_keys=[slot.stored.key for slot in traits.number_states],
        shared_keys=[
            s.stored.key for s in algorithm.slots if s.shared and not s.per_group
        ],
        rows={name: python_literal(row) for name, row in algorithm.rows.items()},
        group_aliases=_group_aliases(traits),
        group_starts=_group_starts(traits),
        batch_key=_batch_key(traits),
        methods=methods,
        keeps_remainder=keeps_remainder,
    )
