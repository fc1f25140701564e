"""How a generated module describes its optimizer to the code that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from torch import Tensor

from .peers import PeerLayout
from .placement import Placement, unsharded
from .scalars import Value
from .storage import Formats
from .terms import Facts, Group, StateInfo, StateShape, Unsteppable
from .uploads import is_capturing

Check = Callable[[Group, Facts], None]


class Reach(StrEnum):
    """How far an element's new value depends on the parameter's other elements."""

    ELEMENT = "element"
    TENSOR = "tensor"
    AXIS = "axis"
    MATRIX = "matrix"


class ShapeUse(StrEnum):
    """What of a parameter's shape the hoisted scalars read."""

    NDIM = "ndim"
    SIZES = "sizes"


class StepCount(StrEnum):
    """How `step` is kept in a parameter's entry."""

    TENSOR = "tensor"
    INT = "int"


class Sparse(StrEnum):
    """Whether sparse gradients are taken beside dense ones, or in their place."""

    ALSO = "also"
    ONLY = "only"


@dataclass(eq=False, kw_only=True)
class Rule:
    name: str
    defaults: Mapping[str, Any]
    """The hyperparameters. One that has no default has `...`."""
    states: tuple[StateInfo, ...]
    layout: Callable[[Group, Facts], tuple[Any, ...]]
    """For each state, whether it exists; or its sizes, where it has its own."""
    scalars: Callable[[Group, Facts], Any]
    trace: Callable[..., Any]
    """The step out of place. It shows a watcher each equation, and returns the new values."""

    implementations: tuple[Any, ...]
    stages: Any
    """The implementation that runs where none of the others can."""
    formats: Formats = field(default_factory=Formats)
    placement: Callable[[Tensor], Placement] = unsharded
    sparse_adapter: Callable[..., Any] | None = None
    dealer: Callable[["Rule", Any], Any] | None = None
    """Makes what divides the matrices among ranks, given the `replica_group`."""
    blockwise: tuple[str | None, ...] = ()
    """The hyperparameters that cut a parameter into blocks which step by themselves."""
    totals: tuple[Any, ...] = ()
    """The reductions over parameters, in the order in which a step reaches them."""

    skips: Callable[..., Any] | None = None
    """The adapter for the spec's `skip()`."""
    skips_singly: bool = False
    """Whether the parameters of a batch could differ in that."""
    inputs: Any = None
    """What `step` takes besides the gradients."""

    check_arguments: Check | None = None
    check_parameter: Check | None = None
    check_step: Check | None = None
    check_shapes: Check | None = None
    shared_inputs: Callable[[Group, Facts], list[Any]] | None = None
    """For each value that goes into a shared number: that number's key, the
    hyperparameters that the value is made of, and the value."""

    nullable: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """The hyperparameters that a group lacks while they are None."""
    tables: tuple[str, ...] = ()
    """The hyperparameters that may have any length."""
    rows: Mapping[str, Any] = field(default_factory=dict)
    """For a table, a row that all of its rows must be like."""
    draws: bool = False
    """Whether it draws random numbers, by the hyperparameter `seed`."""
    group_keys: tuple[str, ...] = ()
    group_constants: Mapping[str, Any] = field(default_factory=dict)
    group_aliases: tuple[Mapping[str, Any], ...] = ()
    """The settings that mark a kind of group, and what its own keys mean there."""
    peer: PeerLayout = field(default_factory=PeerLayout)
    step: StepCount | None = StepCount.TENSOR
    eager_state: bool = False
    sparse: Sparse | None = None
    complex: bool = True
    reach: Reach = Reach.ELEMENT
    shape_use: ShapeUse | None = None
    rank: int = 0
    """The fewest dimensions that a stack of its values needs."""
    spare_rank: int = 0
    """The dimensions that its operations may add."""
    decomposes: bool = False
    multiplies_matrices: bool = False

    def __post_init__(self) -> None:
        self.elementwise = self.reach is Reach.ELEMENT
        self.shaped = self.reach in (Reach.AXIS, Reach.MATRIX)
        self.like_param = [info for info in self.states if info.like_param]
        self.shared = [s for s in self.states if s.shape is StateShape.SHARED]
        self.small = [
            info
            for info in self.states
            if not info.like_param and not isinstance(info.init, bool)
        ]
        """The other states and shared numbers that a step takes and returns."""

    def stack_rank(self, shape: Sequence[int]) -> int:
        """The dimensions of each value in a stack for parameters of this shape."""
        return max(len(shape), self.rank) + self.spare_rank if self.shaped else 0

    def check_groups_agree(self, groups: Sequence[Group]) -> None:
        """A shared number has one value, which each group must compute alike."""
        if self.shared_inputs is None or len(groups) < 2:
            return
        first, *others = (self.shared_inputs(group, Facts()) for group in groups)
        for group, inputs in zip(groups[1:], others, strict=True):
            for (key, names, ours), (_, _, theirs) in zip(first, inputs, strict=True):
                if _differ(ours, theirs):
                    a, b = ({n: each[n] for n in names} for each in (groups[0], group))
                    raise Unsteppable(
                        f"{self.name} has one {key!r} for all groups, so they must agree "
                        f"on what it is made of, but one has {a} and another {b}"
                    )


def _differ(a: Value, b: Value) -> bool:
    """Values on a device are not compared, as to read them would wait for it."""
    if any(isinstance(x, Tensor) and not x.is_cpu for x in (a, b)):
        return False
    return bool(a < b or a > b)


def violated(condition: Value) -> bool:
    """Whether an assert fails. A tensor that cannot be read cannot fail one."""
    if isinstance(condition, Tensor) and (
        condition.is_meta
        or type(condition) is not Tensor
        or is_capturing(condition.device)
    ):
        return False
    return not (condition.all() if isinstance(condition, Tensor) else condition)
