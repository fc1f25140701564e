"""A function that follows a step's equations on shapes alone; see `runtime/shapes.py`."""

import functools
from collections.abc import Mapping

from optgen.backends.code import Code, function, indented, python_tuple
from optgen.backends.hoisted import HOST_ARGUMENTS, Hoisted
from optgen.backends.names import Names
from optgen.ir import uneven
from optgen.ir.algorithm import Algorithm, Slot
from optgen.ir.guards import condition
from optgen.ir.nodes import TRUE, Kind, Node, everything, tensor_args
from optgen.ir.statements import Origin
from optgen.operations import OPERATIONS

_AXES = {"row": -1, "column": -2}
_METHODS = {x: x for x in ("transpose", "reshape", "leading", "take")} | {
    "eigh": "square"
}
"""The operations that `Shape` has a rule for. The others are run on meta tensors."""
_BROADCAST, _PRODUCT = 3, 6
"""How tightly `&` and `@` bind."""


def _is_sum(node: Node) -> bool:
    return node.op == "reduce" and node.attr[0] in ("sum", "norm")


def _is_choice(node: Node) -> bool:
    """Whether `node` takes one arm for the whole parameter."""
    return node.op == "where" and node.args[0].kind <= Kind.SCALAR


def _broadcast(codes: list[Code]) -> Code:
    operands = [code for code in dict.fromkeys(codes) if code.text != "Shape()"]
    if len(operands) < 2:
        return operands[0] if operands else Code("Shape()")
    return Code(" & ".join(code.within(_BROADCAST) for code in operands), _BROADCAST)


def _may_misfit(algorithm: Algorithm) -> bool:
    """Whether the shapes need a check. Without matrices they always broadcast, but a
    value may not fit the state that it is given to, or a sum may count repeats."""
    if algorithm.has_matrices or any(slot.sizes for slot in algorithm.slots):
        return True
    axes = {slot.variable: _axis(slot) for slot in algorithm.small_slots}
    ones: dict[Node, frozenset[object]] = {}
    """For each shaped value, the dimensions in which it is sure to have size 1."""
    doubtful: set[Node] = set()
    for node in algorithm.nodes:
        operands = [arg for arg in node.args if arg.kind >= Kind.SHAPED]
        reads_doubtful = not doubtful.isdisjoint(operands)
        if reads_doubtful and _is_sum(node):
            return True
        if node.attr == uneven.ARM or reads_doubtful and node.kind >= Kind.SHAPED:
            doubtful.add(node)
        if node.kind is not Kind.SHAPED:
            continue
        known = [ones.get(arg, frozenset()) for arg in operands]
        ones[node] = frozenset((-1, -2)).intersection(*known)
        if node.op == "reduce":
            ones[node] |= {node.attr[1]}
        elif node.op in ("var", "loop"):
            ones[node] = frozenset([axes.get(node)])
        by_tensors = node.op == "where" and not algorithm.only_switches(node.args[0])
        if by_tensors or node.op == "loop":
            doubtful.add(node)
    return any(
        axis and axis not in ones.get(algorithm.literal.value(variable), {axis})
        for variable, axis in axes.items()
    )


def _axis(slot: Slot) -> int | None:
    return _AXES.get(getattr(slot.stored.declared, "shape", ""))


def shape_functions(algorithm: Algorithm, name: str) -> str | None:
    """The check `name`, and what it calls; None for a spec whose shapes always fit."""
    if not algorithm.shaped or not _may_misfit(algorithm):
        return None
    writer, inner = _ShapeWriter(algorithm), f"{name}_of"
    writer.step()
    values = list(writer.host.wanted.values())
    call = f"check_shapes({', '.join([inner, 'at.shape', *values])})"
    arguments = [f"{writer.param}: Shape", *(f"{value}: Value" for value in values)]
    follow = function(inner, arguments, "None", writer.lines)
    check = function(name, HOST_ARGUMENTS, "None", [*writer.host.lines(), call])
    return f"{follow}\n\n{check}"


class _ShapeWriter:
    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.names = algorithm, Names()
        self.host = Hoisted(algorithm, self.names)
        self.param = self.names.fresh(algorithm.program.param)
        self.lines: list[str] = []
        self.known: dict[Node, Code] = {}
        self.carried: dict[Node, list[str]] = {}
        self.origin = Origin("", TRUE)

    def step(self) -> None:
        algorithm, flow = self.algorithm, self.algorithm.literal
        for slot in algorithm.small_slots:
            if slot.sizes:
                self._name(slot.variable, f"Shape.of({self.host(slot.sizes).text})")
            elif _axis(slot):
                reduced = f"{self.param}.reduced({_axis(slot)}, {self.param})"
                self._name(slot.variable, reduced)
        self.states = dict(self.known)
        results = [flow.value(variable) for variable in algorithm.results]
        self._equations(flow.origins, [*results, *flow.totals])

    def _equations(
        self, origins: Mapping[Node, list[Origin]], results: list[Node]
    ) -> None:
        live, guards = set(everything(results)), self.algorithm.guards
        for node, found in origins.items():
            if node in live and node.kind > Kind.HOST:
                path = functools.reduce(guards.either, (each.path for each in found))
                self.origin = Origin(found[0].equation, path)
                self._define(node)
            for origin in found if node in live else ():
                if origin.state in self.states:
                    self.origin = origin
                    state = self.states[origin.state].text
                    self._require(f"{self._shape(node).within(9)}.into({state})")

    def _define(self, node: Node) -> None:
        if node in self.known:
            return
        if node.op == "loop":
            self._loop(node)
            return
        code = self._shape(node)
        if not code.text.isidentifier() and node.kind is Kind.SHAPED:
            code = self._name(node, self._checked(code.within(9)))
        self.known[node] = code

    def _name(self, node: Node, text: str) -> Code:
        hints = self.host.writer.hints
        hint = node.attr[0] if node.op == "var" else hints.get(node, "shape")
        self.known[node] = Code(self.names.fresh(hint))
        self.lines.append(f"{self.known[node].text} = {text}")
        return self.known[node]

    def _checked(self, text: str) -> str:
        arguments = [repr(self.origin.equation)]
        if self.origin.path is not TRUE:
            arguments.append(self.host(condition(self.origin.path)).text)
        return f"{text}.check({', '.join(arguments)})"

    def _require(self, text: str) -> None:
        self.lines.append(self._checked(text))

    def _shape(self, node: Node) -> Code:
        if node in self.known:
            return self.known[node]
        if node.kind is Kind.SHAPED:
            return self._shaped(node)
        if node.kind is Kind.PARAM and _is_choice(node):
            return self._choice(node)
        codes = {arg: self._shape(arg) for arg in tensor_args(node)}
        for arg, code in codes.items():
            if arg.kind < Kind.SHAPED or code.text == self.param:
                continue
            if node.op == "spread":
                self._require(f"{code.within(9)}.into({self.param})")
            elif _is_sum(node):
                self._require(f"{code.within(9)}.certain()")
            elif not code.text.isidentifier() and node.kind is Kind.SCALAR:
                self._require(code.within(9))
        code = Code("Shape()")
        if node.kind is Kind.PARAM:
            # It has the parameter's shape, unless it is made only of arms that may not.
            parts = [code for arg, code in codes.items() if arg.kind >= Kind.SHAPED]
            is_whole = node.op in ("var", "spread", "draw") and node.attr != uneven.ARM
            code = Code(self.param)
            if not is_whole and code not in parts:
                code = _broadcast(parts)
        if node in self.algorithm.literal.names:
            self.known[node] = code
        return code

    def _shaped(self, node: Node) -> Code:
        if node.op == "result" and node.args[0].op == "loop":
            return Code(self.carried[node.args[0]][node.attr])
        if _is_choice(node):
            return self._choice(node)
        codes = [self._shape(arg) for arg in tensor_args(node)]
        if node.op in OPERATIONS:
            return _broadcast(codes)
        if node.op == "matmul":
            left, right = codes[0].within(_PRODUCT), codes[1].within(_PRODUCT + 1)
            return Code(f"{left} @ {right}", _PRODUCT)
        if node.op in ("lift", "whole", "cast", "argsort", "qr", "svd", "fit", "tuple"):
            return codes[-1] if codes else Code("Shape()")
        sizes = [self.host(arg).text for arg in node.args if arg.kind is Kind.HOST]
        if node.op in ("eye", "draw_matrix"):
            return Code(
                f"Shape.of({python_tuple(sizes * 2) if node.op == 'eye' else sizes[0]})"
            )
        first = codes[0].within(9)
        if node.op == "reduce":
            first += ".certain()" if _is_sum(node) else ""
            dim = f"int({sizes[0]})" if sizes else repr(node.attr[1])
            return Code(f"{first}.reduced({dim}, {self.param})")
        if node.op == "result":
            return Code(f"{first}.factor({node.args[0].op!r}, {node.attr})")
        arguments = ", ".join([*(code.text for code in codes[1:]), *sizes])
        if node.op in _METHODS:
            return Code(f"{first}.{_METHODS[node.op]}({arguments})")
        return Code(f"shape_through({node.op}, {codes[0].text}, {arguments})")

    def _choice(self, node: Node) -> Code:
        test = node.args[0]
        self._shape(test)
        chosen, other = map(self._shape, node.args[1:])
        if node.kind is Kind.PARAM:  # A number in one arm is counted once as it is.
            chosen, other = (
                Code(self.param) if x.text == "Shape()" else x for x in (chosen, other)
            )
        if chosen == other:
            self.known[node] = chosen
            return chosen
        arguments = [
            self.host(test).text if test.kind is Kind.HOST else "None",
            chosen.text,
            *(["repeats_numbers=False"] if node.attr else []),
        ]
        text = f"{other.within(9)}.unless({', '.join(arguments)})"
        return self._name(node, self._checked(text) if test.kind > Kind.HOST else text)

    def _loop(self, node: Node) -> None:
        loop, origin, outer = node.attr, self.origin, self.lines
        firsts = [self._shape(arg) for arg in node.args[1:]]
        names = self.carried[node] = [
            self.names.fresh(x.attr[0]) if x.kind > Kind.SCALAR else "Shape()"
            for x in loop.carried
        ]
        varying = [i for i, name in enumerate(names) if name.isidentifier()]
        outer += [f"{names[i]} = {firsts[i].text}" for i in varying]
        before, self.lines = dict(self.known), []
        self.known |= zip(loop.carried, map(Code, names), strict=True)
        self.known |= zip(loop.free, firsts[len(names) :], strict=True)
        self._equations(loop.origins, list(loop.results))
        results = [self._shape(result).text for result in loop.results]
        rounds = f"int({self.host(node.args[0]).text})"
        if origin.path is not TRUE:
            rounds = (
                f"0 if {self.host(condition(origin.path)).text} is False else {rounds}"
            )
        if varying:
            sides = (python_tuple(x[i] for i in varying) for x in (names, results))
            self.lines.append(" = ".join(sides))
        body = self.lines or ["pass"]
        self.lines = [*outer, f"for _ in range({rounds}):", *indented(body)]
        self.known = before | {node: Code("Shape()")}
