"""A spec's asserts, as functions that raise."""

from collections.abc import Iterator

from optgen.backends.code import (
    Code,
    function,
    in_f_string,
)
from optgen.backends.hoisted import HOST_ARGUMENTS, HostWriter
from optgen.backends.names import Names
from optgen.ir.algorithm import SHAPE_FACTS, Algorithm, leaves
from optgen.ir.lower_expressions import Requirement
from optgen.ir.nodes import TRUE, Node, postorder


def shown_values(requirement: Requirement) -> list[Node]:
    return [part for part in requirement.message if isinstance(part, Node)]


def when_checked(requirement: Requirement) -> str:
    """The earliest time at which an assert's test and message are known."""
    values = [requirement.test, *shown_values(requirement)]
    inputs = frozenset().union(*map(leaves, values))
    if inputs & {"is_sparse", "mode"}:
        return "step"
    return "parameter" if inputs & (SHAPE_FACTS | {"machine_eps"}) else "arguments"


def check_functions(
    algorithm: Algorithm, prefix: str
) -> Iterator[tuple[str, str, str]]:
    """For each time at which asserts can be made: that time, a name and its function."""
    for when in ("arguments", "parameter", "step"):
        writer = HostWriter(algorithm, Names())
        for requirement in algorithm.requirements:
            if when_checked(requirement) == when and requirement.test is not TRUE:
                _write_check(
                    writer,
                    requirement,
                    "ValueError" if when == "arguments" else "Unsteppable",
                )
        if writer.lines:
            name = f"{prefix}_check_{when}"
            yield when, name, function(name, HOST_ARGUMENTS, "None", writer.lines)


def _write_check(writer: HostWriter, requirement: Requirement, error: str) -> None:
    nodes = postorder([requirement.test])
    shown = {
        node.attr[0]: f"group[{node.attr[0]!r}]" for node in nodes if node.op == "hyper"
    }
    if any(node.op in SHAPE_FACTS for node in nodes):
        shown["shape"] = "tuple(at.shape)"
    message = requirement.message or (
        f"{writer.algorithm.program.name} needs {requirement.text}",
    )
    test, *values = writer.values([requirement.test, *shown_values(requirement)])
    remaining = iter(values)
    pieces = [
        in_f_string(part) if isinstance(part, str) else _field(writer, next(remaining))
        for part in message
    ]
    if shown:
        got = ", ".join(f"{name}={{{code}!r}}" for name, code in shown.items())
        pieces.append(f" (got {got})")
    text = (
        f'f"{"".join(pieces)}"' if values or shown else repr("".join(map(str, message)))
    )
    writer.lines += [f"if violated({test.text}):", f"    raise {error}({text})"]


def _field(writer: HostWriter, value: Code) -> str:
    """Before Python 3.12, an f-string's fields can hold only some expressions."""
    if any(c in value.text for c in '"\\#{}'):
        name = writer.names.fresh("shown")
        writer.lines.append(f"{name} = {value.text}")
        return f"{{{name}}}"
    return f"{{{value.text}}}"
