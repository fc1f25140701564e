"""How the plain class allocates its states, and how its functions get at them."""

from dataclasses import dataclass

from optgen.backends.code import indented
from optgen.backends.plain.expressions import ExpressionWriter
from optgen.backends.plain.numbers import Numbers
from optgen.backends.plain.statements import may_be_view
from optgen.backends.plain.tidying import MAXIMIZE
from optgen.backends.plain.traits import Traits, declared, names_read
from optgen.ir.algorithm import Slot
from optgen.ir.fragility import fragility
from optgen.ir.nodes import FALSE, TRUE, ZERO, Kind, Node, postorder, tensor_args

_REDUCED_DIM = {"row": -1, "column": -2}
NOT_HALF = "torch.float if param.dtype is torch.half else param.dtype"
_FIRST_STEP = {
    "int": "0",
    "tensor": 'torch.zeros((), dtype=torch.float32, device="cpu")',
}


@dataclass(frozen=True)
class Access:
    """A state, as the templates see it."""

    name: str
    key: str
    kind: str
    """"param" or "shaped" for a tensor; "scalar", "number" or "shared" for one value."""
    stored: str
    """Its tensor, in terms of `state` and `param`; None where the state is absent."""
    optional: bool
    changes: bool
    per_group: bool
    aliased: bool
    """Whether another state ends as a view of it, so that it must be read as a copy."""


def viewed(node: Node) -> list[Node]:
    """The variables whose memory `node` may share."""
    nodes = postorder([node], lambda n: tensor_args(n) if may_be_view(n) else ())
    return [n for n in nodes if n.op == "var"]


def _stored(slot: Slot) -> str:
    key = slot.stored.key
    text = f"state[{key!r}]" if slot.exists is TRUE else f"state.get({key!r})"
    if slot.shared or declared(slot).keepdim:
        return text
    return f"_unsqueezed({text}, param, {_REDUCED_DIM[declared(slot).shape]})"


def _only_chooses(node: Node) -> bool:
    nodes = postorder([node], lambda n: tensor_args(n) if may_be_view(n) else ())
    return all(n.op == "where" or not may_be_view(n) for n in nodes)


def accesses(writer: ExpressionWriter) -> list[Access]:
    algorithm, traits = writer.algorithm, writer.traits
    aliased = set()
    for slot in algorithm.small_slots:
        result = algorithm.results[slot.variable]
        harmless = {slot.variable} if _only_chooses(result) else set()
        aliased |= set(viewed(result)) - harmless
    found = []
    for slot in algorithm.tensor_slots + algorithm.small_slots:
        variable = slot.variable
        kind = "number" if slot in traits.number_states else variable.kind.name.lower()
        found.append(
            Access(
                name=writer.variable(variable),
                key=slot.stored.key,
                kind="shared" if slot.shared else kind,
                stored=_stored(slot),
                optional=slot.exists is not TRUE,
                changes=algorithm.results[variable] is not variable,
                per_group=slot.per_group,
                aliased=variable in aliased and variable.kind is not Kind.PARAM,
            )
        )
    return found


def dtype_of(traits: Traits, slot: Slot) -> str | None:
    """The code for a state's dtype, where that may differ from its parameter's."""
    asked, kind = declared(slot).dtype, slot.variable.kind
    if kind is Kind.SCALAR and asked == "float64":
        return "torch.float64"
    if asked == "default":
        default = "torch.promote_types(torch.get_default_dtype(), torch.float32)"
        may_be_complex = traits.complex and kind is Kind.PARAM
        return (
            f"param.dtype if param.is_complex() else {default}"
            if may_be_complex
            else default
        )
    if kind is Kind.SCALAR:
        return "torch.promote_types(param.dtype.to_real(), torch.float32)"
    needs = fragility(traits.algorithm, slot)
    if asked or needs.precise is True:
        return f"torch.promote_types(param.dtype, torch.{asked or 'float32'})"
    wide = [f"group[{needs.precise!r}]"] if needs.precise else []
    wide += ["param.dtype is torch.half"] if "float16" in needs.avoids else []
    # A switch may be on beside float64 or complex weights too.
    wider = (
        "torch.promote_types(param.dtype, torch.float)"
        if needs.precise
        else "torch.float"
    )
    return f"{wider} if {' or '.join(wide)} else param.dtype" if wide else None


class Allocation:
    """`lines` add to `state` what it lacks, and to `new` the keys that `first` tests."""

    def __init__(self, traits: Traits) -> None:
        self.traits, self.numbers = traits, Numbers(traits)
        self.numbers.reads_in_place = traits.light
        self._dtypes = {dtype_of(traits, slot) for slot in traits.states} - {None}
        self.has_locals = False
        """Whether `lines` set names, which in `step` could hide its own."""
        always = [f'state["step"] = {_FIRST_STEP[traits.step]}'] if traits.step else []
        sometimes: list[str] = []
        for slot in traits.states:
            key = slot.stored.key
            noted = [f"new += ({key!r},)"] if key in traits.firsts else []
            if slot.exists is TRUE:
                always += [*self._first_value(slot), *noted]
            elif slot.exists is not FALSE:
                # Old checkpoints may hold None for a state that was not kept.
                wanted = self.numbers.guard(slot.exists).within(2)
                sometimes.append(f"if {wanted} and state.get({key!r}) is None:")
                sometimes += indented([*self._first_value(slot), *noted])
        preamble = self.numbers.lines()
        self.has_locals |= bool(preamble) or not self._dtypes <= {NOT_HALF}
        if len(self._dtypes) == 1:
            place = preamble if "state_dtype" in names_read(sometimes) else always
            place.insert(0, f"state_dtype = {next(iter(self._dtypes))}")
        self.lines = ["new: tuple[str, ...] = ()"] if traits.firsts else []
        self.lines += preamble
        self.lines += ["if not state:", *indented(always)] if always else []
        self.lines += sometimes

    def _first_value(self, slot: Slot) -> list[str]:
        traits, init = self.traits, slot.init
        entry, dtype = f"state[{slot.stored.key!r}]", dtype_of(traits, slot)
        dtype = "state_dtype" if dtype and len(self._dtypes) == 1 else dtype
        typed = f", dtype={dtype}" if dtype else ""
        if slot in traits.number_states:
            return [
                f'{entry} = torch.tensor({self.numbers(init).text}{typed}, device="cpu")'
            ]
        if init is traits.algorithm.param:
            return [
                (
                    f"{entry} = param.to({dtype}, copy=True)"
                    if dtype
                    else f"{entry} = param.clone()"
                )
            ]
        if slot.variable.kind is Kind.PARAM:
            lines = [f"{entry} = torch.zeros_like(param{typed})"]
            target = f"_real({entry})" if traits.complex else entry
        else:
            lines = [f"{entry} = param.new_zeros({self._shape(slot)}{typed})"]
            target = entry if declared(slot).keepdim else _stored(slot)
        if init is ZERO:
            return lines
        *setup, value = self._value(init)
        self.has_locals |= bool(setup)
        return [*lines, *setup, f"{target}[...] = {value}"]

    def _shape(self, slot: Slot) -> str:
        state = declared(slot)
        if slot.sizes:
            return self.numbers.sizes(slot.sizes)
        if state.shape == "scalar":
            return "()"
        return f"_reduced_shape(param, {_REDUCED_DIM[state.shape]}, keepdim={state.keepdim})"

    def _value(self, init: Node) -> list[str]:
        """The lines that a first value needs, and then its code."""
        algorithm = self.traits.algorithm
        writer = ExpressionWriter(algorithm, self.numbers.names, self.numbers)
        (code,) = writer.values([init])
        nodes, lines = postorder([init]), []
        if "dtype" in names_read([*writer.lines, code.text]):
            lines.append(
                "dtype = torch.promote_types(param.dtype.to_real(), torch.float32)"
            )
        if any(node.op == "stream" for node in nodes):
            lines.append("positions = _positions(self.param_groups)")
        if any(
            node is algorithm.param or node.op in ("spread", "draw") for node in nodes
        ):
            lines.append(f"[{writer.p}] = _load([param], param)")
        if algorithm.grad in nodes:
            g = writer.variable(algorithm.grad)
            grad = "_dense(param.grad)" if self.traits.sparse else "param.grad"
            if self.traits.program.conventions.eager_state:
                grad = f"torch.zeros_like(param) if param.grad is None else {grad}"
            lines.append(f"[{g}] = _load([{grad}], param)")
            lines.append(f"{g} = -{g} if {self.numbers(MAXIMIZE).text} else {g}")
        return [*lines, *writer.lines, code.text]
