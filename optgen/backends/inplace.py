"""The single-tensor and foreach back ends: the spec's statements, done in place.

The parameter and its states never leave their own memory. Any other variable may be
overwritten once it is dead, unless it is borrowed: another name for the gradient, for
a state or for a view.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from optgen.backends.code import Code, fill, function, indented, python_tuple
from optgen.backends.graph import GraphWriter, uses_stack
from optgen.backends.names import Names, describe, is_made_up
from optgen.ir import build
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import ONE, Kind, Node, Type, make, variables, with_args
from optgen.ir.rewrites import rewritten
from optgen.ir.stages import from_kernel
from optgen.ir.statements import Body, Branch, Let, Step, is_total, live_after_each
from optgen.operations import COMMUTATIVE, OPERATIONS

OUTSIDE = frozenset(["<outside>"])
_METHODS = {
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    "add_scaled": "add",
    "square": "mul",
}
_KEYWORDS = {"add_scaled": "alpha=", "addcmul": "value=", "addcdiv": "value="}
_COMPOUND = ("lerp", "add_scaled", "addcmul", "addcdiv", "square", "reciprocal")


class Argument(NamedTuple):
    """A variable, a scalar's code, or a result that only its one user will read."""

    text: str
    role: str


def _prepared(node: Node) -> Node:
    """`node` in the operations that torch has in place, tensor first."""
    if node.kind is Kind.HOST or node.op == "var":
        return node
    if node.kind is Kind.PARAM:
        node = rewritten(node)
        first = node.args[0]
        if first.kind is not Kind.PARAM and node.op in COMMUTATIVE:
            node = with_args(node, node.args[::-1])
        elif first.kind is not Kind.PARAM and node.op == "sub":
            node = make("add", make("neg", node.args[1]), first)
        elif first.kind is not Kind.PARAM and node.op == "div":
            node = build.elementwise("mul", make("reciprocal", node.args[1]), first)
        elif first.kind is not Kind.PARAM and node.op == "where":
            node = with_args(node, (build.convert(first, Kind.PARAM), *node.args[1:]))
    return with_args(node, map(_prepared, node.args))


def _reads(node: Node) -> list[Node]:
    if node.kind is Kind.HOST or node.op == "var":
        return [node] * (node.kind is Kind.PARAM)
    return [variable for arg in node.args for variable in _reads(arg)]


def _is_mask(node: Node) -> bool:
    """Whether `node` computes a condition for each element."""
    return node.kind is Kind.PARAM and node.type is Type.BOOL and node.op != "var"


def _leaves(node: Node) -> list[Node]:
    """The operands of `node`, with those of each mask in the mask's place."""
    return [x for arg in node.args for x in (_leaves(arg) if _is_mask(arg) else [arg])]


def _without_copies(body: Body, live: frozenset[Node]) -> Body:
    """Gives a small value straight to the spec's variable, without one in between."""
    steps: list[Step] = []
    for step, after in zip(body, live_after_each(body, live), strict=True):
        last = steps[-1] if steps else None
        if (
            isinstance(step, Let)
            and isinstance(last, Let)
            and step.value is last.target
        ):
            between = is_made_up(last.target.attr[0]) and last.target not in after
            if between and last.target.kind is step.target.kind is not Kind.PARAM:
                step = Let(step.target, last.value, last.comments + step.comments)
                steps.pop()
        steps.append(step)
    return tuple(steps)


class InPlaceWriter(GraphWriter):
    def __init__(
        self,
        algorithm: Algorithm,
        host: Callable[[Node], Code],
        lists: bool,
        identifiers: Names | None = None,
    ) -> None:
        super().__init__(algorithm, identifiers or Names(), host)
        self.lists = lists
        self.tensors = list(algorithm.operands)
        self.small = [slot.variable for slot in algorithm.small_slots]
        names = [self.variable(node) for node in self.tensors + self.small]
        self.homes = {names[0], *names[2 : len(self.tensors)]}
        self.borrowed = {names[1]: OUTSIDE}
        self.declared = set(names)
        self.temporaries: list[str] = []
        self.holding: set[str] = set()
        """The local names that may keep a tensor like the parameter alive."""
        self.target = ""
        self.live: set[str] = set()
        self.unread: Counter[str] = Counter()
        self.busy: set[str] = set()

    def function(self, name: str, scalars_class: str) -> str:
        algorithm = self.algorithm
        self.name_targets(algorithm.body)
        self._body(
            algorithm.body, frozenset([self.tensors[0], *self.tensors[2:], *self.small])
        )
        self.stacked = algorithm.needs_stack or uses_stack(self.lines)
        tensor, stack = ("Tensors", "Stack") if self.lists else ("Tensor", "Alone")
        arguments = [f"s: {scalars_class}"]
        if self.stacked:
            arguments.append(f"stack: {stack}")
        arguments += [f"{self.variable(node)}: {tensor}" for node in self.tensors]
        arguments += [f"{self.variable(node)}: Value" for node in self.small]
        if algorithm.totals and not algorithm.flow.totals:
            self.lines.append("yield from ()")
        if self.small:
            self.lines.append(f"return {python_tuple(map(self.variable, self.small))}")
        returns = (
            "Steps"
            if algorithm.totals
            else "tuple[Value, ...]" if self.small else "None"
        )
        return function(name, arguments, returns, self.lines)

    def name_targets(self, body: Body) -> None:
        """Names the targets in order, so that no name depends on the order of a set."""
        for step in body:
            if isinstance(step, Let):
                hint = step.target.attr[0]
                # A choice's value differs between its arms, and these others are too long.
                keeps = hint.startswith(("choice#", "single#", "loop#", "total#"))
                if is_made_up(hint) and not keeps:
                    self.names.of(step.target, self._described(step.value, hint))
                self.variable(step.target)
            elif isinstance(step, Branch):
                self.name_targets(step.then + step.otherwise)

    def _body(self, body: Body, live: frozenset[Node]) -> None:
        body = _without_copies(body, live)
        for step, after in zip(body, live_after_each(body, live), strict=True):
            if isinstance(step, Branch):
                self._branch(step, after)
            elif isinstance(step, Let):
                self.lines += [f"# {comment}" for comment in step.comments]
                self._let(step, after)

    def _described(self, node: Node, otherwise: str) -> str:
        named = {variable: self.variable(variable) for variable in variables(node)}
        return describe(node, self.algorithm.host_names | named, otherwise)

    def _branch(self, branch: Branch, live: frozenset[Node]) -> None:
        outer, before = self.lines, self.borrowed
        arms, merged = [], dict[str, frozenset[str]]()
        for body in (branch.then, branch.otherwise):
            self.lines, self.borrowed = [], dict(before)
            self._body(body, live)
            arms.append(self.lines)
            for name, roots in self.borrowed.items():
                merged[name] = merged.get(name, roots) | roots
        self.lines, self.borrowed = outer, merged
        then, otherwise = arms
        test = branch.test
        if not then:
            test, then, otherwise = build.negated(test), otherwise, []
        self.lines += [f"if {self.holds(test).text}:", *indented(then)] if then else []
        self.lines += ["else:", *indented(otherwise)] if otherwise else []

    def _bind(self, name: str, text: str, kind: Kind = Kind.PARAM) -> None:
        # A scalar may be a float in one branch and a tensor in the other.
        note = ": Value" if kind < Kind.PARAM else ": Tensors" * self.lists
        note *= name not in self.declared
        self.declared.add(name)
        self.holding |= {name} if kind is Kind.PARAM else set()
        self.lines.append(f"{name}{note} = {text}")

    def _let(self, let: Let, live: frozenset[Node]) -> None:
        value, target = _prepared(let.value), self.variable(let.target)
        self.target, self.busy, self.known = target, set(), {}
        self.live = {
            self.variable(node) for node in live if node.kind is Kind.PARAM
        } - {target}
        self.unread = Counter(map(self.variable, _reads(value)))
        if let.target.kind < Kind.PARAM:
            self.target = ""
            text = (
                self._crossing(value) if from_kernel(value) else self.code(value)
            ).text
            if is_total(let):
                self._release()
            if let.target in live:
                self._bind(target, text, let.target.kind)
            else:
                self.lines.append(text)
            return
        for name in sorted(self.live) if target in self.homes else ():
            if target in self.borrowed.get(name, ()):
                self._bind(
                    name,
                    f"[x.clone() for x in {name}]" if self.lists else f"{name}.clone()",
                )
                del self.borrowed[name]
        result = self._tensor(value)
        if target in self.homes:
            if result.text != target:
                self.lines.append(self._call("copy_", [target, result.text]))
            return
        owned = self._writable(result, 1)
        if result.text != target:
            self._bind(target, result.text)
        roots = (
            self.borrowed.get(result.text, frozenset()) | {result.text}
            if result.role == "variable"
            else OUTSIDE
        )
        self.borrowed.pop(target, None)
        if not owned:
            self.borrowed[target] = roots

    def _release(self) -> None:
        """Frees dead tensors, as every parameter waits at a total at the same time.

        It assigns to their names, because `del` would fail on one that no arm has set.
        """
        if dead := sorted(self.holding - self.live):
            self.lines += [
                "# Frees what is no longer needed, before the wait for other parameters.",
                " = ".join([*dead, self.variable(self.tensors[0])]),
            ]

    def operation(self, node: Node) -> Code:
        if not from_kernel(node):
            return super().operation(node)
        # On a line of its own, as its operand may be overwritten by the next.
        hint = self._described(node, node.attr[0] if node.attr else "matrix")
        text, name = self._crossing(node).text, self.names.fresh(hint)
        self._bind(name, text, node.kind)
        self.known[node] = Code(name)
        return self.known[node]

    def _crossing(self, node: Node) -> Code:
        """A reduction of a tensor like the parameter, or a copy for matrix operations."""
        operand = self._tensor(node.args[0])
        self._consume([operand])
        self.known[node.args[0]] = Code(operand.text)
        code = super().operation(node)
        del self.known[node.args[0]]
        return code

    def _writable(self, operand: Argument, reads: int) -> bool:
        """Whether an operation that reads `operand` so many times may overwrite it."""
        name = operand.text
        if operand.role != "variable":
            return operand.role == "result"
        dead = name == self.target or name not in self.live and name not in self.homes
        lent = any(
            name in roots and (other in self.live or self.unread[other])
            for other, roots in self.borrowed.items()
        )
        return (
            dead
            and not lent
            and name not in self.borrowed
            and self.unread[name] == reads
        )

    def _consume(self, operands: list[Argument]) -> None:
        for operand in operands:
            if operand.role == "variable":
                self.unread[operand.text] -= 1
            else:
                self.busy.discard(operand.text)

    def _new_result(self, text: str, role: str = "result") -> Argument:
        name = self.target
        if not name or name in self.homes or name in self.busy or self.unread[name]:
            name = next((t for t in self.temporaries if t not in self.busy), "")
        if not name:
            self.temporaries.append(name := self.names.fresh("tmp"))
        self.busy.add(name)
        self._bind(name, text)
        return Argument(name, role)

    def _operand(self, node: Node) -> Argument:
        if node.kind is Kind.PARAM:
            return self._tensor(node)
        text = self.code(node).text
        return Argument(
            text if node.kind is Kind.HOST else f"stack.scalars({text})", "scalar"
        )

    def _operands(self, nodes: list[Node]) -> list[Argument]:
        """Computes the operands that read the target last, so they may overwrite it."""

        def lateness(index: int) -> tuple[bool, int]:
            return self.target in map(self.variable, _reads(nodes[index])), -index

        found = {
            index: self._operand(nodes[index])
            for index in sorted(range(len(nodes)), key=lateness)
        }
        return [found[index] for index in range(len(nodes))]

    def _tensor(self, node: Node) -> Argument:
        if node.op == "var":
            return Argument(self.variable(node), "variable")
        if node.op == "spread":
            return self._new_result(super().operation(node).text, "view")
        if node.op == "draw":
            return self._new_result(super().operation(node).text)
        in_place = node.op in _COMPOUND or OPERATIONS[node.op].foreach
        if not in_place or node.args[0].kind is not Kind.PARAM:
            return self._by_tensor(node)
        operands = self._operands(list(node.args))
        reads = Counter(operand.text for operand in operands)
        candidates = range(2 if node.op in COMMUTATIVE else 1)
        free = [
            i
            for i in candidates
            if self._writable(operands[i], reads[operands[i].text])
        ]
        if free and (free == [1] or operands[free[-1]].text == self.target):
            operands[0], operands[free[-1]] = operands[free[-1]], operands[0]
        self._consume(operands)
        arguments = [operand.text for operand in operands] * (
            2 if node.op == "square" else 1
        )
        if self.lists and node.op in ("mul", "div"):
            arguments[1] = arguments[1].replace("stack.scalars(", "stack.factor(", 1)
        if node.op in _KEYWORDS:
            arguments[-1:] = (
                [] if node.args[-1] is ONE else [_KEYWORDS[node.op] + arguments[-1]]
            )
        method = _METHODS.get(node.op, node.op)
        if not free:
            return self._new_result(self._call(method, arguments))
        self.lines.append(self._call(f"{method}_", arguments))
        self.busy.add(arguments[0])
        return Argument(arguments[0], "result")

    def _call(self, method: str, arguments: list[str]) -> str:
        if self.lists:
            return f"torch._foreach_{method}({', '.join(arguments)})"
        return f"{arguments[0]}.{method}({', '.join(arguments[1:])})"

    def _by_tensor(self, node: Node) -> Argument:
        """An operation that has no `_foreach` form, with the conditions inside it."""
        leaves = _leaves(node)
        operands = self._operands(leaves)
        self._consume(operands)
        passed = list(
            dict.fromkeys(
                o.text
                for o, n in zip(operands, leaves, strict=True)
                if n.kind > Kind.HOST
            )
        )
        inside = {
            text: (
                text
                if text.isidentifier() or not self.lists
                else self.names.of(("lambda", index), "scalar")
            )
            for index, text in enumerate(passed)
        }
        texts = iter(inside.get(operand.text, operand.text) for operand in operands)

        def written(inner: Node) -> Code:
            args = [
                written(x) if _is_mask(x) else Code(next(texts)) for x in inner.args
            ]
            if inner.op == "where" and Kind.PARAM not in (
                arm.kind for arm in inner.args[1:]
            ):
                return fill("where({0}, {1}, {2}, stack.dtype)", args)
            return fill(OPERATIONS[inner.op].tensor, args)

        text = written(node).text
        if self.lists:
            text = f"each(lambda {', '.join(inside.values())}: {text}, {', '.join(passed)})"
        return self._new_result(text)
