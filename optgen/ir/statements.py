"""The IR as statements: the form that in-place code follows line by line."""

from collections.abc import Iterator
from dataclasses import dataclass

from optgen.ir.nodes import Node, variables


@dataclass(frozen=True)
class Origin:
    """The line of the spec that a value comes from, and the guard under which it runs."""

    equation: str
    path: Node
    state: Node | None = None
    """The state of a shape of its own that the value is given to, if any."""


@dataclass(frozen=True)
class Let:
    """Sets a variable. `comments` are the equations that it stands for."""

    target: Node
    value: Node
    comments: tuple[str, ...] = ()
    origin: Origin | None = None


@dataclass(frozen=True)
class Branch:
    """An `if` on a hoisted condition. Other `if`s have become `where`s."""

    test: Node
    then: "Body"
    otherwise: "Body"


@dataclass(frozen=True)
class Note:
    """A value for `inspect`, which counts where `active` and `path` hold."""

    name: str
    """Empty for a loop or a total, whose note marks its place among the equations."""
    equation: str
    value: Node
    active: Node
    path: Node
    rounds: tuple[int, ...] = ()
    """As its `Equation` has them."""


Step = Let | Branch | Note
Body = tuple[Step, ...]


def is_total(step: Step) -> bool:
    """Whether `step` reduces over parameters. It is never dead, as others wait for it."""
    return isinstance(step, Let) and step.value.op == "total"


def live_before(body: Body, live: frozenset[Node]) -> frozenset[Node]:
    """The variables whose values `body`, or what follows it, may still read."""
    for step in reversed(body):
        if isinstance(step, Let):
            live = live - {step.target} | frozenset(variables(step.value))
        elif isinstance(step, Branch):
            live = live_before(step.then, live) | live_before(step.otherwise, live)
    return live


def live_after_each(body: Body, live: frozenset[Node]) -> list[frozenset[Node]]:
    after = []
    for step in reversed(body):
        after.append(live)
        live = live_before((step,), live)
    return after[::-1]


def flattened(body: Body) -> Iterator[Let | Note]:
    """The steps of `body` in order, with both arms of each branch in its place."""
    for step in body:
        if isinstance(step, Branch):
            yield from flattened(step.then + step.otherwise)
        else:
            yield step


def targets(body: Body) -> set[Node]:
    return {step.target for step in flattened(body) if isinstance(step, Let)}
