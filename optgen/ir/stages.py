"""Cuts a step into stages: the fewest passes over the parameter's elements.

A stage is one elementwise kernel. Its outputs are summands of reductions, or tensors
for torch's matrix operations; what is left, the glue, runs in torch between stages.
Stages recompute what they share, and only the last one writes, so every value is
rounded once and nothing of the parameter's size is kept between passes.
"""

import functools
from dataclasses import dataclass, replace

from optgen.ir.algorithm import Algorithm
from optgen.ir.guards import condition
from optgen.ir.nodes import FALSE, TRUE, Kind, Node, make, postorder, tensor_args
from optgen.ir.rewrites import in_kernels
from optgen.ir.small_values import slow_and_small
from optgen.operations import MATRIX_OPERATIONS, MOVES, OPERATIONS

SEE_THROUGH = ("spread", "whole", "lift")


@dataclass(frozen=True)
class Output:
    """`action` is "store" (`where` is an operand), "keep" (the glue gets it whole), or a
    reduction along `where`."""

    node: Node
    value: Node
    action: str
    where: int | str | None
    need: Node
    """The guard under which it is needed."""
    wanted: Node
    """The condition on switches under which it may be needed."""
    narrow: Node = FALSE
    """The condition under which the glue reads only its cast to bfloat16."""

    @property
    def keeps_bfloat16(self) -> bool:
        """A kernel writes bfloat16 itself, where the glue would always cast to it."""
        return self.narrow is TRUE


@dataclass(frozen=True)
class Stage:
    outputs: tuple[Output, ...]
    needed: Node
    """The condition under which the stage runs at all."""
    nodes: tuple[Node, ...]
    """What the kernel computes, operands first."""
    reads: tuple[int, ...]
    """Indices into `Schedule.operands`."""
    inputs: dict[Node, Node]
    """Tensors from the glue, each with the condition under which it is read."""
    scalars: tuple[Node, ...]
    switches: tuple[Node, ...]
    copies_gradient: bool

    @property
    def draws(self) -> bool:
        return any(node.op == "draw" for node in self.nodes)


@dataclass(frozen=True)
class Schedule:
    operands: dict[Node, Node]
    """The parameter, the gradient, the states and inputs like them, and when each exists."""
    order: tuple[Stage | Node, ...]
    """Stages and glue, in the order in which they run."""
    need: dict[Node, Node]
    switches: tuple[Node, ...]

    @property
    def stages(self) -> list[Stage]:
        return [entry for entry in self.order if isinstance(entry, Stage)]

    @property
    def casts_to_bfloat16(self) -> bool:
        return any(map(_is_cast_to_bfloat16, self.need))


def _is_cast_to_bfloat16(node: Node) -> bool:
    return node.op == "cast" and node.args[1].attr == "bfloat16"


def from_kernel(node: Node) -> bool:
    return node.op in ("reduce", "whole") and node.args[0].kind is Kind.PARAM


def uses_matrices(algorithm: Algorithm, plan: Schedule) -> Node:
    """The hoisted condition under which a step's glue has matrix operations."""
    operations = (*MATRIX_OPERATIONS, "loop", "draw_matrix")
    needs = (guard for node, guard in plan.need.items() if node.op in operations)
    return condition(functools.reduce(algorithm.guards.either, needs, FALSE))


def schedule(algorithm: Algorithm) -> Schedule:
    return _Scheduler(algorithm).schedule()


class _Scheduler:
    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.guards = algorithm, algorithm.guards
        self.exists = algorithm.operands
        results = algorithm.results
        self.stores = {v: results[v] for v in self.exists if results.get(v, v) is not v}
        self.small = [results[slot.variable] for slot in algorithm.small_slots]
        self.totals = algorithm.flow.totals
        self.need = self.guards.needs(
            [(value, self.exists[variable]) for variable, value in self.stores.items()]
            + [(results[slot.variable], slot.exists) for slot in algorithm.small_slots]
            + [(total, self.guards.of(total.args[1])) for total in self.totals]
        )
        tests = (node.args[0] for node in self.need if node.op == "where")
        self.written = {self.guards.of(x): x for x in tests if self._is_switch(x)}
        self.glue: set[Node] = set()
        self._uncast: dict[Node, Node] = {}
        stored = list(self.stores.values())
        self._add_glue(self.small + self.totals, stored)
        if not algorithm.has_matrices:
            self._add_glue(slow_and_small(self.need, self.glue), [])

    def _inlines(self, node: Node) -> bool:
        """Whether a kernel computes `node` itself, rather than take it from the glue."""
        if node.kind is Kind.SHAPED:
            return (
                node.op in SEE_THROUGH
                or node.op in OPERATIONS
                and node not in self.glue
            )
        return node.kind is Kind.PARAM

    def _kernel_args(self, node: Node) -> list[Node]:
        return tensor_args(in_kernels(node)) if self._inlines(node) else []

    def _add_glue(self, outside_kernels: list[Node], stored: list[Node]) -> None:
        pending = [(node, False) for node in outside_kernels]
        pending += [(node, True) for node in stored]
        seen = set()
        while pending:
            node, in_kernel = entry = pending.pop()
            if entry in seen or node.kind is Kind.HOST:
                continue
            seen.add(entry)
            cheap = node.kind is Kind.SHAPED and node.op in (*OPERATIONS, *SEE_THROUGH)
            if not (in_kernel and (cheap or node.kind is Kind.PARAM)):
                self.glue.add(node)
                in_kernel = from_kernel(node)
            pending += [(arg, in_kernel) for arg in tensor_args(node)]

    def _taken(self, values: list[Node]) -> list[Node]:
        """The glue that a kernel for `values` takes."""
        nodes = postorder(values, self._kernel_args)
        return [n for n in nodes if n.kind > Kind.HOST and not self._inlines(n)]

    def schedule(self) -> Schedule:
        waits: dict[Node, list[Node]] = {}

        def waits_for(node: Node) -> list[Node]:
            if node not in waits:
                waits[node] = (
                    self._taken([node.args[0]])
                    if from_kernel(node)
                    else tensor_args(node)
                )
                # Totals keep their order, so that all implementations wait at the same one.
                if node.op == "total":
                    waits[node] += self.totals[: self.totals.index(node)][-1:]
            return waits[node]

        roots = [*self.totals, *self._taken(list(self.stores.values())), *self.small]
        glue = postorder([root for root in roots if root.kind > Kind.HOST], waits_for)
        # A reduction runs as late as possible, to share a pass that is needed anyway.
        lead = dict.fromkeys(glue, 0)
        for node in reversed(glue):
            for arg in waits[node]:
                lead[arg] = max(lead[arg], lead[node] + from_kernel(node))
        order: list[Stage | Node] = []
        for level in range(max(lead.values(), default=0), -1, -1):
            nodes = [node for node in glue if lead[node] == level]
            if made := [self._for_glue(node) for node in nodes if from_kernel(node)]:
                order.append(self._stage(made))
            order += [node for node in nodes if not from_kernel(node)]
        operands = list(self.exists)
        stores = [
            self._output(v, value, "store", operands.index(v), self.exists[v])
            for v, value in self.stores.items()
        ]
        order += [self._stage(stores)] if stores else []
        exists = {variable: condition(guard) for variable, guard in self.exists.items()}
        switches = (
            s for entry in order if isinstance(entry, Stage) for s in entry.switches
        )
        return Schedule(exists, tuple(order), self.need, tuple(dict.fromkeys(switches)))

    def _output(
        self, node: Node, value: Node, action: str, where: int | str | None, need: Node
    ) -> Output:
        wanted = self._switch(self.guards.possible(need, self.algorithm.is_switch))
        return Output(node, value, action, where, need, wanted)

    def _for_glue(self, node: Node) -> Output:
        action, where = node.attr or ("keep", None)
        output = self._output(node, node.args[0], action, where, self.need[node])
        if action == "keep" and (uncast := self._read_uncast(node)) is not output.need:
            return replace(output, narrow=condition(self.guards.negate(uncast)))
        return output

    def _read_uncast(self, node: Node) -> Node:
        """The guard under which more of `node` is read than bfloat16 holds."""
        if node in self.small or node in self.stores.values():
            return self.need[node]
        if node not in self._uncast:
            users = (user for user in self.need if node in tensor_args(user))
            guards = (self._read_by(user, node) for user in users)
            self._uncast[node] = functools.reduce(self.guards.either, guards, FALSE)
        return self._uncast[node]

    def _read_by(self, user: Node, node: Node) -> Node:
        if _is_cast_to_bfloat16(user):
            return FALSE
        if user.op == "where" and user.args[0].kind is Kind.HOST:
            arms = (TRUE if node is arm else FALSE for arm in user.args[1:])
            chosen = self.guards.choose(self.guards.of(user.args[0]), *arms)
            return self.guards.both(self._read_uncast(user), chosen)
        return self._read_uncast(user) if user.op in MOVES else self.need[user]

    def _stage(self, outputs: list[Output]) -> Stage:
        needed = functools.reduce(self.guards.either, (x.need for x in outputs))
        # Not by `_kernel_args`, which may skip an arm, and so what is needed under it.
        need = self.guards.needs(
            [(x.value, x.need) for x in outputs],
            lambda node: tensor_args(node) if self._inlines(node) else [],
        )
        nodes = postorder([output.value for output in outputs], self._kernel_args)
        computed = [node for node in nodes if self._inlines(node)]
        operands = list(self.exists)
        reads = sorted(operands.index(node) for node in computed if node.op == "var")
        switches = [output.wanted for output in outputs]
        switches += [self._switch(self.exists[operands[index]]) for index in reads]
        scalars = []
        for node in map(in_kernels, computed):
            for index, arg in enumerate(node.args):
                if node.op == "where" and index == 0 and self._is_switch(arg):
                    switches.append(arg)
                elif arg.kind <= Kind.SCALAR and not is_literal(arg):
                    scalars.append(arg)
        return Stage(
            tuple(outputs),
            condition(needed),
            tuple(node for node in computed if node.op != "var"),
            tuple(reads),
            {
                n: condition(need[n])
                for n in nodes
                if n.kind is Kind.SHAPED and not self._inlines(n)
            },
            tuple(dict.fromkeys(scalars)),
            tuple(dict.fromkeys(s for s in switches if s is not TRUE)),
            len(outputs) == 1 and self._is_the_gradient(outputs[0]),
        )

    def _is_the_gradient(self, output: Output) -> bool:
        scaled = make("mul", make("grad_factor"), self.algorithm.grad)
        is_kept = output.action == "keep" and not output.keeps_bfloat16
        return is_kept and in_kernels(output.value) is scaled

    def _switch(self, guard: Node) -> Node:
        """The spec's own test for `guard`, if it has one, so that the two are one switch."""
        return self.written.get(guard, condition(guard)) if guard.args else guard

    def _is_switch(self, test: Node) -> bool:
        return test.op != "const" and self.algorithm.only_switches(test)


def is_literal(node: Node) -> bool:
    """Whether `node` is a number that code can hold as it is, in any precision."""
    return (
        node.op == "const"
        and isinstance(node.attr, float)
        and (node.attr == 0 or 1e-37 < abs(node.attr) < 1e37)
    )
