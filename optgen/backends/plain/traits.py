"""What a spec needs of its plain class, so that the class holds nothing else."""

import functools
from collections.abc import Iterator, Sequence

from optgen import runtime_index
from optgen.backends import interface
from optgen.backends.code import function
from optgen.backends.names import Names
from optgen.backends.plain.ranges import Ranges
from optgen.backends.plain.tidying import reads, tidied
from optgen.backends.plain.variables import name_hints, namesakes, spec_names
from optgen.ir.algorithm import SHAPE_FACTS, Algorithm, Slot
from optgen.ir.nodes import (
    TRUE,
    Kind,
    Node,
    Type,
    everything,
    make,
    postorder,
    tensor_args,
)
from optgen.ir.statements import Body, Branch, Let
from optgen.language.declarations import State

KEYWORDS = ("maximize", "foreach", "fused", "implementation")
"""The common keywords that a plain class takes."""
_LOCALS = """group param params state states stored keys dtype dims new shared grads
originals results defaults self implementation foreach fused maximize state_dtype given
entries ready inputs positions skipped before""".split()
_GLOBALS = "torch math copy functools Any Callable Iterable NamedTuple Sequence SimpleNamespace Tensor".split()


def _values(body: Body) -> Iterator[Node]:
    """The tests and the right-hand sides."""
    for step in body:
        if isinstance(step, Branch):
            yield step.test
            yield from _values(step.then + step.otherwise)
        elif isinstance(step, Let):
            yield step.value


class Traits:
    """`prefix` starts the names of this spec's functions in the module."""

    def __init__(self, algorithm: Algorithm, only: Sequence[str], prefix: str) -> None:
        self.algorithm, self.only, self.prefix = algorithm, only, prefix
        self.program = program = algorithm.program
        conventions, ops = program.conventions, algorithm.ops
        self.body = tidied(algorithm)
        self._operations = everything(_values(self.body))
        self.namesakes = namesakes(self.body, frozenset(algorithm.results))
        self.hints = name_hints(self.body)
        self.named = spec_names(algorithm)
        self.ranges = Ranges(algorithm)
        self.unchecked_ranges = Ranges(algorithm, checked=False)
        self.variables_read = reads(self.body)
        self.tests = [
            node
            for node in _values(self.body)
            if node.kind is Kind.HOST and node.type is Type.BOOL
        ]
        asserts = everything(r.test for r in algorithm.requirements)
        self.nodes = frozenset([*algorithm.nodes, *asserts])
        self.nullable = interface.nullable(algorithm)
        self.states = [slot for slot in algorithm.slots if not slot.shared]
        self.shared = [slot for slot in algorithm.small_slots if slot.shared]
        self.shaped = algorithm.shaped
        self.casts = "cast" in ops
        self.sparse = conventions.sparse
        own_shapes = any(slot.variable.kind is Kind.SHAPED for slot in self.states)
        self.complex = conventions.complex and not (
            own_shapes or algorithm.has_matrices
        )
        self.step = conventions.step or ("tensor" if "step" in ops else None)
        self.uses_step = "step" in ops
        self.firsts = {node.attr for node in algorithm.nodes if node.op == "first"}
        """The keys of the states about which the spec asks `first`."""
        self.reach = algorithm.reach
        sites = [x for x in algorithm.flow.totals if x not in algorithm.skips]
        self.totals = bool(sites)
        kinds = {algorithm.totals[site.attr] for site in sites}
        wanted = {
            "inputs": program.inputs,
            "positions": "stream" in ops,
            "skipped": algorithm.skips,
        }
        self.extras = [name for name, is_wanted in wanted.items() if is_wanted]
        """Further locals of `step`, which its functions take."""
        self.may_lack_tensors = bool(algorithm.tensor_inputs) or any(
            slot.exists is not TRUE for slot in self.states
        )
        in_step = len(sites) == 1 or all(site.args[1] is TRUE for site in sites)
        self.simple_totals = in_step and kinds <= {
            ("sum", "optimizer"),
            ("sum", "model"),
        }
        """Whether all parameters that wait at once wait for one sum."""
        self.reduces = self.reach != "element" or self.totals or "draw" in ops
        self.needs_elements = self.reduces or not ops.isdisjoint(SHAPE_FACTS)
        """Whether a parameter with no elements must be passed over."""
        may_keep_nothing = all(slot.exists is not TRUE for slot in self.states)
        heavy = self.reduces or self.extras or self.step or self.sparse == "only"
        self.light = may_keep_nothing and not (heavy or algorithm.small_slots)
        """Whether a step may be so few operations that a call for each parameter shows."""
        self.group_keys = (
            *interface.group_keys(algorithm),
            *(slot.stored.key for slot in algorithm.slots if slot.shared),
        )

    def names(self) -> Names:
        """Identifiers for one function. The spec's arguments have the first choice."""
        algorithm, names = self.algorithm, Names(reserved=[*_LOCALS, *_GLOBALS])
        stored = [s.variable for s in algorithm.tensor_slots + algorithm.small_slots]
        for variable in (
            algorithm.param,
            algorithm.grad,
            *stored,
            *algorithm.tensor_inputs,
        ):
            names.of(variable, variable.attr[0])
        names.of(make("step"), self.program.step)
        for hyper in self.program.hyperparameters:
            names.of(("hyper", hyper.name), hyper.name)
        return names

    def is_read_once(self, hyperparameter: str) -> bool:
        """Whether one short equation is all that reads it, so that it needs no name."""
        readers = [
            node
            for node in self._operations
            for arg in node.args
            if arg.op == "number" and arg.args[0].op == "hyper"
            if arg.args[0].attr[0] == hyperparameter
        ]
        plain = hyperparameter not in self.nullable
        return (
            plain and not self.light and [node.kind for node in readers] == [Kind.PARAM]
        )

    @functools.cached_property
    def used_as_numbers(self) -> set[str]:
        """The hyperparameters that are never unpacked, or compared with a string."""
        numbers: set[str] = set()
        others: set[str] = set()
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
            kept = [slot for slot in found if self._follows_from(slot, numbers)]
            if kept == found:
                return found
            found = kept

    def _follows_from(self, slot: Slot, numbers: set[Node]) -> bool:
        sources = postorder([self.algorithm.results[slot.variable]], tensor_args)
        return all(
            node in numbers if node.op == "var" else node.op not in ("total", "stream")
            for node in sources
        ) and all(node.kind <= Kind.SCALAR for node in sources)

    @functools.cached_property
    def least_dims(self) -> int:
        """The fewest dimensions to which a stack must pad each parameter's values."""
        dims = (n.attr[1] for n in self.algorithm.nodes if n.op == "reduce")
        return max(
            [self.algorithm.least_rank, *(-dim for dim in dims if isinstance(dim, int))]
        )


def declared(slot: Slot) -> State:
    state = slot.stored.declared
    assert isinstance(state, State)
    return state


def names_read(lines: list[str]) -> frozenset[str]:
    """The names that `lines` read and do not set."""
    return runtime_index.global_names(function("_", [], "None", lines))
