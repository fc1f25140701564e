"""The spec's asserts, as `if`s that raise."""

from dataclasses import dataclass

from optgen.backends.checks import field, must_agree, shown_values, when_checked
from optgen.backends.code import in_f_string
from optgen.backends.plain.numbers import Numbers, infix
from optgen.backends.plain.traits import KEYWORDS, Traits
from optgen.ir import build
from optgen.ir.algorithm import SHAPE_FACTS, leaves
from optgen.ir.lower_expressions import Requirement
from optgen.ir.nodes import TRUE, Node, postorder


def check_lines(numbers: Numbers, when: str) -> list[str]:
    """The checks that can be made on the "arguments", of a "parameter" or at a "step"."""
    lines, made = [], {TRUE}
    for requirement in numbers.traits.algorithm.requirements:
        test = requirement.test
        if (
            when_checked(requirement) != when
            or test in made
            or _is_for_full_class(test)
        ):
            continue
        made.add(test)
        error = "RuntimeError" if when == "step" else "ValueError"
        *setup, message = _message(numbers, requirement)
        lines += [
            f"if {_failure(numbers, test)}:",
            *setup,
            f"    raise {error}({message})",
        ]
    return lines


def _is_for_full_class(test: Node) -> bool:
    """Plain code lacks most keywords, and reads a tensor hyperparameter as a number."""
    return any(
        node.op == "is_tensor" or node.op == "option" and node.attr not in KEYWORDS
        for node in postorder([test])
    )


@dataclass(frozen=True)
class Agreement:
    """What every group must compute alike, for each shared number to have one value."""

    lines: list[str]
    values: list[str]
    message: str


def agreement(traits: Traits) -> Agreement | None:
    algorithm, numbers = traits.algorithm, Numbers(traits)
    keys, inputs = [], []
    for slot in (each for each in traits.shared if not each.per_group):
        for value in algorithm.shared_inputs(slot).values():
            keys.append(slot.stored.key)
            inputs.append(value)
    if not inputs:
        return None
    values = [numbers(node).text for node in dict.fromkeys(inputs)]
    names = [node.attr[0] for node in postorder(inputs) if node.op == "hyper"]
    message = (
        f"all groups share {', '.join(dict.fromkeys(keys))}, "
        f"so they must agree on {', '.join(names)}"
    )
    return Agreement(numbers.lines(), values, message)


def _failure(numbers: Numbers, test: Node) -> str:
    if test.op == "logical_or" and test.args[0].op == "logical_not":
        # `not a or b` fails as `a and not b`.
        unmet = build.elementwise("logical_not", test.args[1])
        return infix("logical_and", numbers(test.args[0].args[0]), numbers(unmet)).text
    if sides := must_agree(test):
        a, b = (numbers.boolean(side).within(5) for side in sides)
        return f"{a} != {b}"
    return numbers(build.elementwise("logical_not", test)).text


def _message(numbers: Numbers, requirement: Requirement) -> list[str]:
    """The lines that the message needs, and then its code."""
    setup: list[str] = []

    def shown(node: Node, suffix: str = "") -> str:
        text = numbers(node).text
        text = f"tuple({text})" if node.op == "shape" else text
        return field(text, numbers.names, setup, suffix)

    if requirement.message:
        parts = requirement.message
        if not shown_values(requirement):
            return [repr("".join(map(str, parts)))]
        pieces = [in_f_string(p) if isinstance(p, str) else shown(p) for p in parts]
        return [*setup, f'f"{"".join(pieces)}"']
    got = []
    for node in postorder([requirement.test]):
        if node.op == "hyper":
            name = node.attr[0]
            is_local = numbers(node).text == name
            got.append(f"{{{name}=}}" if is_local else f"{name}={shown(node, '!r')}")
    if leaves(requirement.test) & SHAPE_FACTS:
        got.append("shape {tuple(param.shape)}")
    # The constructor's own test says it best, as it has the arguments' names.
    rule = requirement.text if numbers.group else numbers(requirement.test).text
    if not got:
        return [repr(f"need {rule}")]
    return [*setup, f'f"need {in_f_string(rule)}, got {", ".join(got)}"']
