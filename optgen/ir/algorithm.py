"""A whole spec in IR: all that the back ends see."""

import functools
from dataclasses import astuple, dataclass
from typing import Any

from optgen import limits
from optgen.errors import SpecError, SpecWarning
from optgen.ir import build
from optgen.ir.dataflow import Flow
from optgen.ir.guards import Guards, atoms, condition
from optgen.ir.lower import Lowering
from optgen.ir.lower_expressions import Requirement, is_given
from optgen.ir.narrow_values import with_wide_steps
from optgen.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Node,
    Type,
    everything,
    make,
    postorder,
    tensor_args,
)
from optgen.ir.simplify import simplify
from optgen.ir.sparsity import untouched_rows_stay
from optgen.ir.statements import Body, Branch, Let
from optgen.ir.symmetry import with_symmetry
from optgen.ir.verifier import verify
from optgen.language.declarations import Shared, State
from optgen.language.program import Method, Passed, Program, Stored, assigned
from optgen.language.slips import slips
from optgen.operations import DECOMPOSITIONS, MATRIX_OPERATIONS

SHAPE_FACTS = frozenset(["shape", "ndim", "numel"])
STEP_FACTS = frozenset(
    ["step", "first", "is_sparse", "mode", "grad_factor", "given", "input"]
)


def leaves(node: Node) -> frozenset[str]:
    """The kinds of input on which `node` depends."""
    return frozenset(n.op for n in postorder([node]) if not n.args) - {"const"}


def is_flag(node: Node) -> bool:
    """Whether `node` is a hyperparameter that is a bool or a string by default."""
    return node.op == "hyper" and node.attr[1] in ("bool", "str")


@dataclass(frozen=True)
class Slot:
    """A state or a shared number. `exists` is a guard."""

    stored: Stored
    variable: Node
    exists: Node
    init: Node
    sizes: Node | None

    @property
    def shared(self) -> bool:
        return isinstance(self.stored.declared, Shared)

    @property
    def per_group(self) -> bool:
        return getattr(self.stored.declared, "over", None) == "group"


@dataclass(frozen=True)
class LoweredMethod:
    method: Method
    results: dict[Node, Node]
    modes: dict[str, bool]


@dataclass(frozen=True, eq=False)
class Algorithm:
    program: Program
    guards: Guards
    param: Node
    grad: Node
    slots: tuple[Slot, ...]
    body: Body
    """The step as statements."""
    flow: Flow
    """The step as a graph."""
    literal: Flow
    """The graph before any pass, with every named value."""
    requirements: tuple[Requirement, ...]
    totals: tuple[tuple[str, str], ...]
    """The operation and the scope of each reduction over parameters. A `skip()` is one
    of them, as it too has its place in the order in which parameters wait."""
    methods: tuple[LoweredMethod, ...]
    host_names: dict[Node, str]
    lowering_warnings: tuple[SpecWarning, ...]
    row_lengths: dict[str, int]
    """For a table, the number of names into which a loop unpacks its rows."""

    @property
    def warnings(self) -> list[SpecWarning]:
        """Each once, in the order of their places."""
        with limits.deep_recursion():
            found = [*slips(self.program), *self.lowering_warnings]
        distinct = {(each.position, each.message): each for each in found}
        return sorted(distinct.values(), key=lambda each: astuple(each.position))

    @property
    def tensor_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.variable.kind is Kind.PARAM]

    @property
    def tensor_inputs(self) -> dict[Node, Passed]:
        passed = (each for each in self.program.inputs if not each.is_scalar)
        return {_input(each): each for each in passed}

    @property
    def operands(self) -> dict[Node, Node]:
        """The variables that have a value for each element, and when each exists."""
        return {
            self.param: TRUE,
            self.grad: TRUE,
            **{slot.variable: slot.exists for slot in self.tensor_slots},
            **{x: self.guards.of(is_given(p)) for x, p in self.tensor_inputs.items()},
        }

    @property
    def small_slots(self) -> list[Slot]:
        """The slots that a step takes and returns as values."""
        return [
            slot for slot in self.slots if Kind.HOST < slot.variable.kind < Kind.PARAM
        ]

    @functools.cached_property
    def results(self) -> dict[Node, Node]:
        stored = [
            self.param,
            *(s.variable for s in self.tensor_slots + self.small_slots),
        ]
        return {variable: self.flow.value(variable) for variable in stored}

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Every node that a step, an allocation or a method may evaluate."""
        roots = [*self.results.values(), *self.literal.totals]
        for note in self.literal.notes:
            roots += [note.value, note.active, note.path]
        for slot in self.slots:
            roots += [slot.exists, slot.init, slot.sizes or TRUE]
        for method in self.methods:
            roots += method.results.values()
        return everything([*roots, *(self.literal.value(v) for v in self.results)])

    @functools.cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes)

    @property
    def shaped(self) -> bool:
        return any(n.kind is Kind.SHAPED for n in [*self.nodes, *self.results])

    @property
    def has_matrices(self) -> bool:
        own_shapes = any(slot.sizes and slot.sizes.op == "tuple" for slot in self.slots)
        operations = [*MATRIX_OPERATIONS, "draw_matrix"]
        return own_shapes or not self.ops.isdisjoint(operations)

    @property
    def reach(self) -> str:
        """How far an element's new value depends on others; see the runtime's `Reach`."""
        if self.has_matrices:
            return "matrix"
        if self.shaped:
            return "axis"
        return "tensor" if "reduce" in self.ops else "element"

    @property
    def needs_stack(self) -> bool:
        """Whether a step has values other than elements and hoisted scalars."""
        own = self.small_slots or self.totals or "stream" in self.ops
        return bool(own) or self.reach != "element"

    @property
    def goes_by_index(self) -> bool:
        """Whether it reads values that are tied to their places in the whole parameter."""
        return "draw" in self.ops or bool(self.tensor_inputs)

    @property
    def skips(self) -> list[Node]:
        return list(filter(self.is_skip, self.flow.totals))

    def is_skip(self, node: Node) -> bool:
        return node.op == "total" and self.totals[node.attr][0] == "skip"

    def differs_within_a_batch(self, value: Node) -> bool:
        shared = {slot.variable for slot in self.slots if slot.shared}
        sources = postorder(value.args, lambda n: () if n.op == "total" else n.args)
        return any(
            n.op in ("var", "step", "stream") and n not in shared for n in sources
        )

    @property
    def tables(self) -> tuple[str, ...]:
        """The hyperparameters that may have any length."""
        tested = everything(each.test for each in self.requirements)
        readers = (n for n in [*self.nodes, *tested] if n.op in ("length", "entry"))
        wholes = postorder(
            (n.args[0] for n in readers),
            lambda n: n.args[1:] if n.op == "where" else (),
        )
        return tuple(node.attr[0] for node in wholes if node.op == "hyper")

    @property
    def rows(self) -> dict[str, Any]:
        """For a table, a row that all of its rows must be like."""
        rows: dict[str, Any] = {x: (0.0,) * n for x, n in self.row_lengths.items()}
        for hyper in self.program.hyperparameters:
            has_rows = isinstance(hyper.default, tuple) and hyper.default
            if has_rows and hyper.name in self.tables:
                rows[hyper.name] = hyper.default[0]
        return rows

    @property
    def least_rank(self) -> int:
        """The fewest dimensions to which a stack must pad each parameter's values."""
        sized = [n.args[-1] for n in self.nodes if _rank_rule(n) == "sizes"]
        sized += [n.args[-1] for n in self.nodes if n.op == "draw_matrix"]
        sized += [slot.sizes for slot in self.slots if slot.sizes]
        return max([2, *(len(sizes.args) for sizes in sized)])

    @property
    def spare_rank(self) -> int:
        """The dimensions that operations may add to those."""
        added: dict[Node, int] = {}
        for node in self.nodes:
            inner = node.attr.results if node.op == "loop" else ()
            most = max((added[x] for x in (*node.args, *inner)), default=0)
            rule = _rank_rule(node)
            added[node] = 0 if rule in ("two", "sizes") else most + (rule == "one more")
        return max(added.values())

    @property
    def decomposes(self) -> bool:
        return not self.ops.isdisjoint(DECOMPOSITIONS)

    @functools.cached_property
    def _deciding(self) -> frozenset[Node]:
        return frozenset(atom for slot in self.slots for atom in atoms(slot.exists))

    @functools.cached_property
    def _sparing_powers(self) -> frozenset[Node]:
        """Tests such as `k == 1` in `x if k == 1 else x**k`. A select computes both arms,
        and a general power takes many times as long as the rest of a step."""
        choices = (n for n in self.nodes if n.op == "where" and n.kind is Kind.PARAM)
        tests = (
            choice.args[0]
            for choice in choices
            if any(x.op == "pow" and x.args[1].op != "const" for x in choice.args[1:])
        )
        sparing = (x for x in tests if x.op in ("eq", "ne") and leaves(x) == {"hyper"})
        return frozenset(atom for x in sparing for atom in atoms(self.guards.of(x)))

    def is_switch(self, atom: Node) -> bool:
        """Whether kernels are specialised on `atom`. No schedule or step changes one."""
        if atom in self._deciding | self._sparing_powers or atom.op in (
            "equals",
            "mode",
            "given",
        ):
            return True
        if atom.op == "truth":
            return is_flag(atom.args[0])
        return _picks_a_case(atom) or (
            atom.type is Type.BOOL
            and atom.kind is Kind.HOST
            and leaves(atom) == {"ndim"}
        )

    def only_switches(self, test: Node) -> bool:
        """Whether the condition `test` is made of switches alone."""
        return test.kind is Kind.HOST and all(
            map(self.is_switch, atoms(self.guards.of(test)))
        )

    def shared_inputs(self, slot: Slot) -> dict[Node, Node]:
        """The hoisted values that go into a shared number, other than through a total.
        Each maps to itself where the shared number uses it, and to 0 elsewhere."""
        result = self.results[slot.variable]
        inputs = {result: TRUE} if result.kind is Kind.HOST else {}
        need = self.guards.needs(
            [(result, TRUE)], lambda n: () if n.op == "total" else tensor_args(n)
        )
        for node, guard in need.items():
            for arg in node.args if node.op != "total" else ():
                if arg.kind is Kind.HOST:
                    inputs[arg] = self.guards.either(inputs.get(arg, FALSE), guard)
        return {
            x: build.where(condition(guard), build.number(x), ZERO)
            for x, guard in inputs.items()
            if "hyper" in leaves(x)
        }

    @functools.cached_property
    def rows_suffice(self) -> Node:
        """The guard under which a sparse gradient's own rows are all there is to step."""
        sparse = self.program.conventions.sparse
        if sparse == "also" and not (self.totals or self.goes_by_index):
            return untouched_rows_stay(self.results, self.grad, self.guards)
        return TRUE if sparse == "only" else FALSE


def _rank_rule(node: Node) -> str | None:
    return MATRIX_OPERATIONS[node.op].rank if node.op in MATRIX_OPERATIONS else None


def lower(program: Program) -> Algorithm:
    """The IR of `program`, or a `SpecError` that points at its mistake."""
    with limits.deep_recursion():
        try:
            return _lower(program)
        except SpecError as error:
            raise error.at(program.position) from None


def _input(passed: Passed) -> Node:
    if passed.is_scalar:
        return make("input", attr=passed.key)
    return make("var", attr=(passed.name, 0), kind=Kind.PARAM)


def _inputs(program: Program) -> dict[str, Node]:
    inputs = {program.step: make("step")}
    for name in (program.param, program.grad):
        inputs[name] = make("var", attr=(name, 0), kind=Kind.PARAM)
    for hyper in program.hyperparameters:
        default = hyper.default
        length = len(default) if isinstance(default, tuple) else None
        inputs[hyper.name] = make(
            "hyper", attr=(hyper.name, type(default).__name__, length), type=Type.RAW
        )
    for state in program.stored:
        shape = state.declared.shape if isinstance(state.declared, State) else "scalar"
        kind = (
            Kind.PARAM
            if shape is None
            else Kind.SCALAR if shape == "scalar" else Kind.SHAPED
        )
        variable = make("var", attr=(state.name, 0), kind=kind)
        inputs[state.name] = (
            make("mode", attr=state.key, type=Type.BOOL) if state.is_mode else variable
        )
    return inputs | {each.name: _input(each) for each in program.inputs}


def _picks_a_case(atom: Node) -> bool:
    """As `kind == 2` does, for a hyperparameter whose default is a whole number too."""
    if atom.op not in ("eq", "ne") or atom.args[0].op != "number":
        return False
    (hyper,), case = atom.args[0].args, atom.args[1]
    is_whole = hyper.op == "hyper" and hyper.attr[1] == "int"
    return is_whole and case.op == "const" and case.attr != 0 and case.attr % 1 == 0


def _lower(program: Program) -> Algorithm:
    inputs, guards = _inputs(program), Guards()
    param, grad = inputs[program.param], inputs[program.grad]
    lowering = Lowering(program, inputs, guards)
    factor = make("grad_factor")
    scale = Let(
        grad,
        build.elementwise("mul", factor, grad),
        ("maximize, and a GradScaler's scale",),
    )
    lowering.body.append(Branch(build.elementwise("ne", factor, ONE), (scale,), ()))
    lowering.run_whole(program.body)
    slots = tuple(_slot(state, lowering) for state in program.stored)
    outputs = frozenset([param, *(slot.variable for slot in slots)])
    body = with_symmetry(with_wide_steps(simplify(tuple(lowering.body), outputs)))
    algorithm = Algorithm(
        program,
        guards,
        param,
        grad,
        slots,
        body,
        Flow().run(body),
        Flow().run(tuple(lowering.body)),
        tuple(lowering.requirements),
        tuple(lowering.totals),
        tuple(_method(method, lowering) for method in program.methods),
        lowering.host_names,
        tuple(lowering.warnings),
        lowering.row_lengths,
    )
    _validate(algorithm, lowering)
    verify(algorithm.nodes)
    return algorithm


def _slot(state: Stored, step: Lowering) -> Slot:
    variable = step.inputs[state.name]
    start = Lowering(step.program, step.inputs, step.guards)
    start.default_key = ZERO
    try:
        flow = Flow()
        init = start.value(state.init)
        init = init if state.is_mode else build.number(init)
        sizes = None if state.sizes is None else start.value(state.sizes)
        init = flow.run(tuple(start.body)).value(init)
    except SpecError as error:
        raise error.at(state.position) from None
    if sizes is not None and (
        sizes.op not in ("tuple", "reduced_shape")
        or sizes.kind > Kind.HOST
        or not sizes.args
    ):
        raise SpecError("`shape` must give a tuple of sizes", state.position)
    if any(node.op in ("reduce", "total") for node in postorder([init])):
        message = (
            f"`init` cannot reduce; write `if first({state.name}):` in the equations"
        )
        raise SpecError(message, state.position)
    shared = isinstance(state.declared, Shared)
    if init.kind > variable.kind or shared and not leaves(init) <= {"hyper"}:
        raise SpecError(
            f"`{state.name}` cannot start from a value of this shape", state.position
        )
    exists = step.guards.possible(
        step.uses[state.name], lambda atom: leaves(atom).isdisjoint(STEP_FACTS)
    )
    return Slot(state, variable, TRUE if shared else exists, init, sizes)


def _method(method: Method, step: Lowering) -> LoweredMethod:
    lowering = Lowering(step.program, step.inputs, step.guards)
    lowering.run_whole(method.body)
    flow = Flow().run(tuple(lowering.body))
    results, modes = {}, {}
    for name in assigned(method.body):
        before, after = step.inputs.get(name), lowering.env.get(name)
        if before is None or after is None or before.op == "hyper":
            continue
        if before.op == "mode" and after.op == "const":
            modes[before.attr] = after.attr
        elif before.kind is Kind.PARAM:
            results[before] = flow.value(before)
        else:
            message = f"a method may set a mode to a constant, and tensors shaped like the parameter; not `{name}` like this"
            raise SpecError(message, lowering.position)
    crossing = any(
        n.op in ("reduce", "total", "stream") or n.kind is Kind.SHAPED
        for n in postorder(results.values())
    )
    if crossing or lowering.requirements or lowering.totals:
        raise SpecError("a method holds elementwise equations only", lowering.position)
    return LoweredMethod(method, results, modes)


def _validate(algorithm: Algorithm, lowering: Lowering) -> None:
    program = algorithm.program
    for requirement in algorithm.requirements:
        if requirement.written and leaves(requirement.test) & {"step", "first"}:
            raise SpecError(
                "an assert cannot depend on the step count", requirement.position
            )
    if algorithm.ops & {"option", "is_tensor"}:
        raise SpecError(
            "`option` and `is_tensor` are for asserts, and cannot change the equations"
        )
    if lowering.forward_dims and algorithm.has_matrices:
        message = "beside matrix operations, count this dimension from the end: -1, -2"
        raise SpecError(message, lowering.forward_dims[0])
    if program.conventions.sparse == "only" and algorithm.shaped:
        raise SpecError(
            f"{program.name} sees only the rows that a gradient touches, so it can "
            "have no reduction along a dimension and no matrix operation"
        )
    if program.conventions.sparse == "only" and algorithm.goes_by_index:
        raise SpecError(
            f"{program.name} sees only the rows that a gradient touches, so it can have "
            "no random numbers and no input in the parameter's shape"
        )
    for slot in algorithm.slots:
        name, position = slot.stored.name, slot.stored.position
        if slot.stored.is_mode and lowering.env[name] is not slot.variable:
            raise SpecError(f"only a method may set the mode `{name}`", position)
        if slot.shared and not slot.stored.is_mode:
            _validate_shared(algorithm, slot)


def _validate_shared(algorithm: Algorithm, slot: Slot) -> None:
    """It must come out the same from each of the parameters that share it."""
    steady = {
        other.variable
        for other in algorithm.slots
        if other.shared and (slot.per_group or not other.per_group)
    }
    sources = postorder(
        [algorithm.results[slot.variable]], lambda n: () if n.op == "total" else n.args
    )
    own = SHAPE_FACTS | {"step", "first", "var", "machine_eps", "stream"}
    for node in sources:
        of_group = node.op == "total" and algorithm.totals[node.attr][1] == "group"
        if of_group and not slot.per_group or node.op in own and node not in steady:
            scope = "`over`" if slot.per_group else '`over="optimizer"`'
            message = (
                f"`{slot.stored.name}` is shared, so it may depend only on hyperparameters, "
                f"shared numbers and reductions with {scope}"
            )
            raise SpecError(message, slot.stored.position)
