"""A spec's asserts, as functions that raise."""

import functools
from collections.abc import Iterator

from optgen.backends.code import (
    COMPARISON,
    Code,
    both,
    either,
    function,
    in_f_string,
    negate,
    python_tuple,
)
from optgen.backends.conditions import Conditions
from optgen.backends.hoisted import HOST_ARGUMENTS, HostWriter, scalar_operation
from optgen.backends.interface import nullable
from optgen.backends.names import Names
from optgen.ir import build
from optgen.ir.algorithm import SHAPE_FACTS, Algorithm, leaves
from optgen.ir.build import negated
from optgen.ir.lower_expressions import Requirement
from optgen.ir.nodes import TRUE, Node, const, postorder
from optgen.operations import COMPARISONS

_JOINS = ("logical_and", "logical_or")


def shown_values(requirement: Requirement) -> list[Node]:
    return [part for part in requirement.message if isinstance(part, Node)]


def when_checked(requirement: Requirement) -> str:
    """The earliest time at which an assert's test and message are known."""
    values = [requirement.test, *shown_values(requirement)]
    inputs = frozenset().union(*map(leaves, values))
    if inputs & {"is_sparse", "mode", "given", "input", "step", "first"}:
        return "step"
    return "parameter" if inputs & (SHAPE_FACTS | {"machine_eps"}) else "arguments"


def must_agree(test: Node) -> tuple[Node, ...]:
    """The two sides of `b if a else not b`, which is `a == b`. Nothing for another test."""
    is_pair = test.op == "where" and test.args[2] is negated(test.args[1])
    return test.args[:2] if is_pair else ()


def field(text: str, names: Names, lines: list[str], suffix: str = "") -> str:
    """`text` as an f-string's field, through a variable where Python 3.11 needs one."""
    if any(c in text for c in '"\\#{}:!'):
        name = names.fresh("shown")
        lines.append(f"    {name} = {text}")
        text = name
    return f"{{{text}{suffix}}}"


def check_functions(
    algorithm: Algorithm, prefix: str
) -> Iterator[tuple[str, str, str]]:
    """For each time at which asserts can be made: that time, a name and its function."""
    firsts = {r.test: r for r in algorithm.requirements[::-1] if r.test is not TRUE}
    for when in ("arguments", "parameter", "step"):
        requirements = [
            each
            for each in algorithm.requirements
            if when_checked(each) == when and firsts.get(each.test) is each
        ]
        if requirements:
            writer = _CheckWriter(algorithm, Names())
            if when == "arguments":
                writer = _ArgumentWriter(algorithm, requirements)
            for requirement in requirements:
                writer.check(requirement)
            name = f"{prefix}_check_{when}"
            yield when, name, function(name, HOST_ARGUMENTS, "None", writer.lines)


def _not_shown(requirement: Requirement, writer: HostWriter) -> list[str]:
    """What the test reads and the message does not show, for the message's end."""
    shown = shown_values(requirement)
    nodes = postorder([requirement.test], lambda n: () if n in shown else n.args)
    got = []
    for node in (n for n in nodes if n.op == "hyper" and n not in shown):
        name = node.attr[0]
        value = (
            writer.known[node].text if node in writer.known else writer.from_group(name)
        )
        got.append(f"{name}={{{value}!r}}")
    if any(n.op in SHAPE_FACTS for n in nodes) and all(n.op != "shape" for n in shown):
        got.append("shape={tuple(at.shape)!r}")
    return got


class _CheckWriter(HostWriter):
    """Writes the checks of a step. They read a tensor only if no other test settles them."""

    error = "Unsteppable"

    def check(self, requirement: Requirement) -> None:
        failure = self.failure(requirement.test)
        name, setup = self.algorithm.program.name, list[str]()
        message = requirement.message or (f"{name} needs {requirement.text}",)
        pieces = [
            (
                in_f_string(part)
                if isinstance(part, str)
                else field(self.values([part])[0].text, self.names, setup)
            )
            for part in message
        ]
        if got := _not_shown(requirement, self):
            pieces.append(f" (got {', '.join(got)})")
        text = f'f"{"".join(pieces)}"'
        if not got and not shown_values(requirement):
            text = repr("".join(map(str, message)))
        self.lines += [f"if {failure.text}:", *setup, f"    raise {self.error}({text})"]

    def failure(self, test: Node) -> Code:
        if self.conditions.may_be_tensor(test):
            return Code(f"violated({self.values([test])[0].text})")
        return self._fails(test)

    def _fails(self, test: Node) -> Code:
        if test.op == "logical_or" and test not in self.algorithm.host_names:
            return functools.reduce(both, map(self._fails, test.args))
        if self.conditions.may_be_tensor(test):
            return negate(*self.values([test]))
        if sides := self.values(must_agree(test)):
            return Code(" != ".join(side.within(5) for side in sides), COMPARISON)
        return self.values([negated(test)])[0]


class _ArgumentWriter(_CheckWriter):
    """The constructor may read tensors, so it tests its arguments as they were given.

    A tensor that holds no value counts as true there, and must never fail a check.
    A `not` or a choice could turn that true into a failure, so Python's own `and` and
    `or` are used on tensors only outside of those.
    """

    error = "ValueError"

    def __init__(self, algorithm: Algorithm, requirements: list[Requirement]) -> None:
        super().__init__(algorithm, Names())
        self.conditions = Conditions(algorithm, reads_switches=False)
        shown = [value for each in requirements for value in shown_values(each)]
        nodes = postorder([*(each.test for each in requirements), *shown])
        inner = [arg for n in nodes if n.op not in _JOINS for arg in n.args]
        self._inner = set(postorder([*inner, *shown]))
        self._numbers: set[Node] = set()
        defaults = {h.name: h.default for h in algorithm.program.hyperparameters}
        for node in (n for n in nodes if n.op == "hyper"):
            name, parts = node.attr[0], {node: defaults[node.attr[0]]}
            is_set = name not in nullable(algorithm)
            if is_set and node.attr[2] and name not in algorithm.tables:
                items = enumerate(defaults[name])
                parts = {build.item(node, const(i), None): x for i, x in items}
            for part, default in parts.items():
                self.known[part] = Code(self.name(part))
                if is_set and type(default) in (int, float):
                    self._numbers.add(part)
            target = python_tuple(self.known[part].text for part in parts)[1:-1]
            target = self.name(node) if node in parts else target
            self.lines.append(f"{target} = {self.from_group(name)}")

    def failure(self, test: Node) -> Code:
        return self._fails(test)

    def is_worth_a_name(self, node: Node, uses: int) -> bool:
        if node.op == "item":
            return node in self.algorithm.host_names
        return node.op != "number" and super().is_worth_a_name(node, uses)

    def operation(self, node: Node) -> Code:
        args = [self.known[arg] for arg in node.args]
        if node.op in COMPARISONS and any(arg.op == "const" for arg in node.args):
            for index, arg in enumerate(node.args):
                if arg.op == "number" and arg.args[0] in self._numbers:
                    args[index] = self.known[arg.args[0]]
            return Code(scalar_operation(node, args).text, COMPARISON)
        if node.op not in _JOINS or node in self._inner:
            return super().operation(node)
        return (either if node.op == "logical_or" else both)(*args)
