"""What a spec needs of its plain class, so that the class holds nothing else."""

import functools
from collections.abc import Iterator, Sequence

from optgen.backends import interface
from optgen.backends.module import reach
from optgen.backends.names import Names
from optgen.backends.plain.loops import LoopLabels
from optgen.backends.plain.tidying import reads, tidied
from optgen.ir.algorithm import SHAPE_FACTS, Algorithm, Slot
from optgen.ir.nodes import Kind, Node, everything, make, postorder, tensor_args
from optgen.ir.statements import Body, Branch
from optgen.language.declarations import State

_LOCALS = """group param params state states stored dtype dims new known shared grads
originals results work batches steps_under_way loss closure defaults self
implementation foreach fused maximize state_dtype given""".split()
_GLOBALS = "torch math copy functools Any Callable Generator Iterable NamedTuple Tensor".split()


def _tests(body: Body) -> Iterator[Node]:
    for step in body:
        if isinstance(step, Branch):
            yield step.test
            yield from _tests(step.then + step.otherwise)


class Traits:
    """`prefix` starts the names of this spec's functions in the module."""

    def __init__(self, algorithm: Algorithm, only: Sequence[str], prefix: str) -> None:
        self.algorithm, self.only, self.prefix = algorithm, only, prefix
        self.program = program = algorithm.program
        conventions, ops = program.conventions, algorithm.ops
        self.body = tidied(algorithm)
        self.loops = LoopLabels(algorithm)
        self.variables_read = reads(self.body)
        self.tests = list(_tests(self.body))
        asserts = everything(r.test for r in algorithm.requirements)
        self.nodes = frozenset([*algorithm.nodes, *asserts])
        self.nullable = interface.nullable(algorithm)
        self.states = [slot for slot in algorithm.slots if not slot.shared]
        self.shared = [slot for slot in algorithm.small_slots if slot.shared]
        self.shaped = algorithm.shaped
        self.casts = "cast" in ops
        self.sparse = conventions.sparse
        own_shapes = any(slot.variable.kind is Kind.SHAPED for slot in self.states)
        self.complex = conventions.complex and not (own_shapes or algorithm.has_matrices)
        self.step = conventions.step or ("tensor" if "step" in ops else None)
        self.uses_step, self.uses_first = "step" in ops, "first" in ops
        self.reach = reach(algorithm)
        self.totals = bool(algorithm.flow.totals)
        self.reduces = self.reach != "element" or self.totals
        self.needs_elements = self.reduces or not ops.isdisjoint(SHAPE_FACTS)
        """Whether a parameter with no elements must be passed over."""
        self.group_keys = (
            *interface.group_keys(algorithm),
            *(slot.stored.key for slot in algorithm.slots if slot.shared),
        )

    def names(self) -> Names:
        """Identifiers for one function. The spec's arguments have the first choice."""
        algorithm, names = self.algorithm, Names(reserved=[*_LOCALS, *_GLOBALS])
        stored = [s.variable for s in algorithm.tensor_slots + algorithm.small_slots]
        for variable in (algorithm.param, algorithm.grad, *stored):
            names.of(variable, variable.attr[0])
        names.of(make("step"), self.program.step)
        for hyper in self.program.hyperparameters:
            names.of(("hyper", hyper.name), hyper.name)
        return names

    @functools.cached_property
    def used_as_numbers(self) -> set[str]:
        """The hyperparameters that are never unpacked, or compared with a string."""
        numbers, others = set(), set()
        for node in self.nodes:
            for arg in node.args:
                if arg.op == "hyper":
                    (numbers if node.op == "number" else others).add(arg.attr[0])
        return numbers - others

    @functools.cached_property
    def number_states(self) -> list[Slot]:
        """Scalar states that no tensor feeds. They stay on the CPU, as `step` does."""
        found = [slot for slot in self.states if slot.variable.kind is Kind.SCALAR]
        while True:
            numbers = {slot.variable for slot in found + self.shared}
            kept = [
                slot
                for slot in found
                if all(
                    node in numbers if node.op == "var" else node.op != "total"
                    for node in self._sources(slot)
                )
                and all(node.kind <= Kind.SCALAR for node in self._sources(slot))
            ]
            if kept == found:
                return found
            found = kept

    def _sources(self, slot: Slot) -> list[Node]:
        return postorder([self.algorithm.results[slot.variable]], tensor_args)

    @functools.cached_property
    def least_dims(self) -> int:
        """The fewest dimensions to which a stack must pad each parameter's values."""
        counts = [2, *(len(slot.sizes.args) for slot in self.states if slot.sizes)]
        for node in self.algorithm.nodes:
            if node.op == "reshape":
                counts.append(len(node.args[1].args))
            elif node.op == "reduce" and isinstance(node.attr[1], int):
                counts.append(-node.attr[1])
        return max(counts)


def declared(slot: Slot) -> State:
    state = slot.stored.declared
    assert isinstance(state, State)
    return state
