"""The spec's asserts, as `if`s that raise."""

from optgen.backends.plain.numbers import Numbers
from optgen.ir import build
from optgen.ir.algorithm import SHAPE_FACTS, leaves
from optgen.ir.lower_expressions import Requirement
from optgen.ir.nodes import FALSE, TRUE, Node, postorder, with_args
from optgen.operations import LOGIC

_ESCAPES = {"{": "{{", "}": "}}", '"': '\\"'}


def _values(requirement: Requirement) -> list[Node]:
    return [part for part in requirement.message if isinstance(part, Node)]


def _when(requirement: Requirement) -> str:
    inputs = frozenset().union(*map(leaves, [requirement.test, *_values(requirement)]))
    if inputs & {"is_sparse", "mode"}:
        return "step"
    return "parameter" if inputs & {*SHAPE_FACTS, "machine_eps"} else "arguments"


def _without_options(test: Node, offered: set[str]) -> Node:
    """`test`, where each option that the plain class lacks is off."""
    done: dict[Node, Node] = {}
    for node in postorder([test]):
        args = [done[arg] for arg in node.args]
        if node.op == "option" and node.attr not in offered:
            done[node] = FALSE
        elif node.op in LOGIC:
            done[node] = build.elementwise(node.op, *args)
        else:
            done[node] = build.where(*args) if node.op == "where" else with_args(node, args)
    return done[test]


def check_lines(numbers: Numbers, when: str) -> list[str]:
    """The checks that can be made on the "arguments", of a "parameter" or at a "step"."""
    traits, lines = numbers.traits, []
    offered = {"maximize", "implementation", *traits.only}
    for requirement in traits.algorithm.requirements:
        test = _without_options(requirement.test, offered)
        if _when(requirement) != when or test is TRUE:
            continue
        if test.op == "logical_not":
            fails = numbers(test.args[0]).text
        else:
            fails = f"not {numbers(test).within(4)}"
        error = "RuntimeError" if when == "step" else "ValueError"
        *setup, message = _message(numbers, requirement)
        lines += [f"if {fails}:", *setup, f"    raise {error}({message})"]
    return lines


def _message(numbers: Numbers, requirement: Requirement) -> list[str]:
    """The lines that the message needs, and then its code."""
    setup = []

    def field(node: Node, suffix: str = "") -> str:
        text = numbers(node).text
        text = f"tuple({text})" if node.op == "shape" else text
        # Before Python 3.12, an f-string's fields can hold only some expressions.
        if any(c in text for c in '"\\#{}:!'):
            name = numbers.names.fresh("shown")
            setup.append(f"    {name} = {text}")
            text = name
        return f"{{{text}{suffix}}}"

    parts = requirement.message or (f"need {requirement.text}",)
    pieces = [_escaped(p) if isinstance(p, str) else field(p) for p in parts]
    got = []
    shown = postorder(_values(requirement))
    for node in postorder([requirement.test]):
        if node.op == "hyper" and node not in shown:
            name = node.attr[0]
            is_local = numbers(node).text == name
            got.append(f"{{{name}=}}" if is_local else f"{name}={field(node, '!r')}")
    if leaves(requirement.test) & SHAPE_FACTS and not any(n.op == "shape" for n in shown):
        got.append(f"shape {{tuple({numbers.param}.shape)}}")
    if not got and not shown:
        return [repr("".join(map(str, parts)))]
    ending = f", got {', '.join(got)}" if got else ""
    return [*setup, f'f"{"".join(pieces)}{ending}"']


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(c) or repr(c)[1:-1] for c in text)
