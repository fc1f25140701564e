"""The arithmetic of one stage, for any of the kernel languages."""

from collections.abc import Callable
from dataclasses import dataclass

from optgen.backends.code import LONGEST_INLINE, Code, constant, fill, use_counts
from optgen.backends.hoisted import HostWriter
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Kind, Node, Type
from optgen.ir.rewrites import in_kernels
from optgen.ir.stages import SEE_THROUGH, Schedule, Stage
from optgen.operations import OPERATIONS, Operation


@dataclass(frozen=True)
class Dialect:
    column: Callable[[Operation], str]
    switch: str
    """A choice on a switch, which is made when the kernel is built."""
    draws: tuple[str, str]
    """A uniform number and a normal one, from a stream's three words."""
    tensor: str = "{0}"
    """A scalar as a value for each element."""
    literal: Callable[[Node], Code] = constant
    reserved: tuple[str, ...] = ()


class Kernel:
    """Names for what a stage takes, and `statements` that lead to its `results`."""

    def __init__(
        self, algorithm: Algorithm, schedule: Schedule, stage: Stage, dialect: Dialect
    ) -> None:
        self.stage, self.dialect = stage, dialect
        self.names = names = Names(kernel=True, taken=dialect.reserved)
        assigned = {*algorithm.literal.names, *algorithm.flow.names}
        host = HostWriter(algorithm, names)
        variables = list(schedule.operands)
        self.operands = [names.fresh(variable.attr[0]) for variable in variables]

        def named(node: Node) -> str:
            if node.kind is Kind.HOST:
                return names.fresh(host.hint(node))
            otherwise = node.attr[0] if node.op == "var" else node.op
            return names.fresh(host.hints.get(node, otherwise))

        self.switches = {node: named(node) for node in stage.switches}
        self.inputs = {node: named(node) for node in stage.inputs}
        self.scalars = {node: named(node) for node in stage.scalars}
        self._known = dict(zip(variables, map(Code, self.operands), strict=True))
        for node, name in (self.inputs | self.scalars).items():
            self._known[node] = (
                Code(f"{name} != 0", 0) if node.type is Type.BOOL else Code(name)
            )
        self.statements: list[tuple[str, Type, str]] = []
        values = [output.value for output in stage.outputs]
        uses = use_counts(stage.nodes, values * 2, lambda n: in_kernels(n).args)
        for node in stage.nodes:
            code = self._operation(in_kernels(node))
            worth_a_name = (
                uses[node] > 1 or node in assigned or len(code.text) > LONGEST_INLINE
            )
            if worth_a_name and not code.text.isidentifier():
                name = named(node)
                self.statements.append((name, node.type, code.text))
                code = Code(name)
            self._known[node] = code
        self.results = [self._known[value].text for value in values]

    def _code(self, node: Node) -> Code:
        return self._known[node] if node in self._known else self.dialect.literal(node)

    def _as_tensor(self, node: Node) -> Code:
        if node.kind > Kind.SCALAR or self.dialect.tensor == "{0}":
            return self._code(node)
        return fill(self.dialect.tensor, [self._code(node)])

    def _operation(self, node: Node) -> Code:
        if node.op in SEE_THROUGH:
            return self._as_tensor(node.args[0])
        if node.op == "draw":
            return fill(self.dialect.draws[node.attr], list(map(self._code, node.args)))
        template = self.dialect.column(OPERATIONS[node.op])
        if node.op != "where":
            return fill(template, [self._code(arg) for arg in node.args])
        test, *arms = node.args
        if test in self.switches:
            return fill(
                self.dialect.switch,
                [Code(self.switches[test]), *map(self._as_tensor, arms)],
            )
        return fill(template, [self._code(test), *map(self._as_tensor, arms)])
