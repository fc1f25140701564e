"""How a generated module describes its optimizer to the code that runs it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .scalars import Value
from .stacks import Dim

Group = dict[str, Any]
Entry = dict[str, Any]
"""One parameter's part of `optimizer.state`."""
Steps = Generator[Any, Any, Any]
"""Code that yields where it needs a value from other parameters or other ranks."""


class Facts(NamedTuple):
    """What hoisted scalars may depend on, besides the hyperparameters."""

    step: Value = 1.0
    shape: torch.Size = torch.Size()
    dtype: torch.dtype = torch.float32
    new: frozenset[str] = frozenset()
    """The keys of the states that were allocated for this step."""
    sparse: bool = False
    grad_factor: Value = 1.0


@dataclass(frozen=True)
class StateInfo:
    """`shape` is "param", "scalar", "row", "column", "own" or "shared"."""

    key: str
    shape: str = "param"
    init: Any = 0.0
    """A constant, or a function of the parameter, its gradient, the group and `Facts`."""
    dtype: str | None = None
    keepdim: bool = True
    exact: bool = False
    optional: bool = False
    """Whether hyperparameters decide if it exists."""


class Output(NamedTuple):
    """One result of a kernel, which is made only where the switch `wanted` is on.

    `action` is "store" (in the operand `where`), "keep" (for a cast to the dtype
    `where`, if any), or a reduction along `where`.
    """

    action: str
    where: Dim = None
    wanted: int | None = None


@dataclass(frozen=True, eq=False)
class Stage:
    """One pass over the elements. Operands are the parameter, its gradient, and then
    the states of its shape."""

    index: int
    function: Callable[..., tuple[Tensor, ...]]
    reads: tuple[int, ...]
    outputs: tuple[Output, ...]
    switches: tuple[int, ...] = ()


@dataclass(eq=False)
class Rule:
    name: str
    defaults: Mapping[str, Any]
    """The hyperparameters. One that has no default has `...`."""
    states: tuple[StateInfo, ...]
    layout: Callable[[Group, Facts], tuple[Any, ...]]
    """For each state, whether it exists; or its sizes, where it has its own."""
    scalars: Callable[[Group, Facts], Any]
    staged: Callable[..., Steps]
    stages: tuple[Stage, ...]
    trace: Callable[..., Any]
    implementations: tuple[Any, ...]
    checks: Mapping[str, Callable[[Group, Facts], None]] = field(default_factory=dict)
    """Asserts, by when they can be made: "arguments", "parameter" or "step". Under
    "shapes" is the check that matrices and states fit each other."""
    shared_inputs: Callable[[Group, Facts], list[Any]] | None = None
    """For each value that goes into a shared number: that number's key, the
    hyperparameters that the value is made of, and the value."""
    nullable: tuple[str, ...] = ()
    group_keys: tuple[str, ...] = ()
    group_constants: Mapping[str, Any] = field(default_factory=dict)
    step: str | None = "tensor"
    eager_state: bool = False
    sparse: str | None = None
    complex: bool = True
    reach: str = "element"
    """How far a value may depend on others: "element", "tensor", "axis" or "matrix"."""
    facts: str | None = None
    """What of a parameter's shape the scalars need: None, "ndim" or "shape"."""
    rank: int = 0
    """The fewest dimensions that a stack of its values needs."""
    decomposes: bool = False
    totals: tuple[tuple[str, str], ...] = ()
    """The operation and scope of each reduction over parameters."""

    def __post_init__(self) -> None:
        self.shaped = self.reach in ("axis", "matrix")
        self.like_param = [s for s in self.states if s.shape == "param"]
        self.small = [s for s in self.states if s.shape != "param" and not _is_mode(s)]
        self.shared = [s for s in self.states if s.shape == "shared"]

    def check(self, when: str, group: Group, facts: Facts) -> None:
        if when in self.checks:
            self.checks[when](group, facts)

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


class Unsteppable(ValueError, RuntimeError):
    """A failed assert on a parameter or a gradient. torch's classes raise either kind."""


def _is_mode(state: StateInfo) -> bool:
    return isinstance(state.init, bool)


def violated(condition: Value) -> bool:
    """Whether an assert fails. A tensor that holds no value cannot fail one."""
    if isinstance(condition, Tensor) and (
        condition.is_meta or type(condition) is not Tensor
    ):
        return False
    return not condition
