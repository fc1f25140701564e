"""Stepping each parameter inside `backward()`, as soon as its gradient is ready."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from ..core.batch import GroupRequest
from ..core.modes import StepModes
from ..core.optimizer import CoreOptimizer, Overridable, engine_of
from ..core.torch_private import (
    after_backward,
    as_plain_tensors,
    note_step_for_schedulers,
    version_of,
)
from .backward_checks import check_member, parameters_of, refuse_ddp, warn_of_clipping

Members = Callable[[Any], Sequence[Any]]
"""From an optimizer, those that do its work, ready for a step."""
_HANDLES: "weakref.WeakSet[BackwardSteps]" = weakref.WeakSet()


class _Seat(NamedTuple):
    """Where a parameter is listed."""

    member: int
    group: int
    positions: list[int]


@dataclass
class _Pass:
    """One call of `backward()`, with those of the reentrant checkpoints inside it."""

    members: Sequence[Any]
    stepped: set[Tensor] = field(default_factory=set)


class BackwardSteps:
    """The handle of `optimizer.step_in_backward()`; as a context, it ends with the block."""

    def __init__(self, optimizer: Any, members: Members, accumulate: int) -> None:
        for member in members(optimizer):
            check_member(member)
        self._optimizer, self._members = weakref.ref(optimizer), members
        self.accumulate, self.active = accumulate, True
        self._hooks: list[Any] = []
        self._pauses = self._passes = self._steps = 0
        """The last two count from the last step, and from the last call of `step()`."""
        self._pass: Callable[[], _Pass | None] = lambda: None
        """Autograd owns it, so that a pass that fails is forgotten."""
        self._held: dict[Tensor, tuple[_Seat, weakref.ref[Tensor], int]] = {}
        """For each gradient that is accumulating: its seat, itself and its version."""
        self._checked_loop = False
        self._warned: set[str] = set()
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self.attach()

    @property
    def awaits_step(self) -> bool:
        """Whether `backward()` has stepped since the last call of `step()`. The optimizer
        then asks a GradScaler to call `step()`, so that it can be refused by name."""
        return self.active and self._steps > 0

    def attach(self) -> None:
        """Hooks the optimizer's parameters as they are now."""
        optimizer = self._optimizer()
        self._unhook()
        if optimizer is None or not self.active:
            return
        others = (x._optimizer() for x in _HANDLES if x.active and x is not self)
        if any(parameters_of(x) & parameters_of(optimizer) for x in others if x):
            self._warn_once(
                "another optimizer already steps some of these parameters inside backward, "
                "and frees their gradients before this one sees them; remove() its handle"
            )
        _HANDLES.add(self)
        self._hooks.append(optimizer.register_step_post_hook(self._after_step))
        for p, seat in _seats(self._members(optimizer)):
            with as_plain_tensors():
                # A frozen parameter takes no hook, but may be thawed later.
                frozen = not p.requires_grad
                hook = functools.partial(self._on_gradient, seat)
                self._hooks.append(
                    p.requires_grad_().register_post_accumulate_grad_hook(hook)
                )
                p.requires_grad_(not frozen)

    def _on_gradient(self, seat: _Seat, p: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None:
            self._warn_once(
                "the optimizer that stepped inside backward is gone, so it steps no more; "
                "keep it in a variable, or remove() its handle"
            )
        if optimizer is None or p.grad is None:
            return
        with self._lock:
            self._check_held(p, p.grad)
            current = None if self._pauses else self._current_pass(optimizer)
            if current and self._passes + 1 == self.accumulate:
                self._step(current, seat, p)
                note_step_for_schedulers(optimizer)
            else:
                self._held[p] = seat, weakref.ref(p.grad), version_of(p.grad)

    def _current_pass(self, optimizer: Any) -> _Pass:
        if (current := self._pass()) is None:
            if not self._checked_loop:
                refuse_ddp(optimizer)
                warn_of_clipping()
                self._checked_loop = True
            current = _Pass(self._members(optimizer))
            self._pass = weakref.ref(current)
            after_backward(functools.partial(self._end_pass, current))
        return current

    def _step(self, current: _Pass, seat: _Seat, p: Tensor) -> None:
        member, count = current.members[seat.member], len(seat.positions)
        groups, grads = member.param_groups, [p.grad] * count
        try:
            if p in current.stepped:
                raise RuntimeError(
                    "a parameter got more gradient after its step in this backward(), as "
                    "one that a reentrant checkpoint shares does; pass use_reentrant=False"
                )
            request = GroupRequest(groups[seat.group], [p] * count, grads, seat.positions)  # type: ignore[arg-type]
            with StepModes(differentiable=False):
                engine_of(member).step(groups, [request], member.state)
        except BaseException:
            self._pass = lambda: None  # The traceback keeps it alive.
            raise
        current.stepped.add(p)
        p.grad = None

    def _end_pass(self, current: _Pass) -> None:
        self._pass = lambda: None
        self._passes = (self._passes + 1) % self.accumulate
        if self._passes:
            return
        self._steps += 1
        while self._held:  # These had a gradient in earlier passes only.
            p, (seat, _, _) = self._held.popitem()
            if p.grad is not None and p not in current.stepped:
                self._step(current, seat, p)
        if any(p.grad is not None for p in current.stepped):
            raise RuntimeError(
                "a gradient was written after its parameter's step in backward(). DDP "
                "does that, so each rank has stepped by its own gradient and not by the "
                "average; use `fully_shard`, or an ordinary step"
            )

    def _check_held(self, p: Tensor, grad: Tensor) -> None:
        if (held := self._held.pop(p, None)) and self.accumulate > 1:
            _, before, version = held
            # Autograd adds in place, unless the sum is sparse or is itself recorded.
            replaced = before() is not grad and not (
                grad.is_sparse or grad.requires_grad
            )
            if replaced or before() is grad and version_of(grad) > version + 1:
                self._warn_once(
                    f"a gradient was cleared or changed among the {self.accumulate} "
                    "backward passes of one step; step_in_backward needs no zero_grad()"
                )

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        steps, self._steps, self._passes = self._steps, 0, 0
        self._held.clear()
        if steps and vars(optimizer).pop("found_inf", None) is not None:
            vars(optimizer).pop("grad_scale", None)
            raise RuntimeError(
                "step_in_backward cannot work with a GradScaler: backward() has already "
                "stepped by the scaled gradients"
            )
        if steps > 1:
            self._warn_once(
                "backward() took several steps for one call of step(); if the loop "
                "accumulates gradients, pass their number as step_in_backward(accumulate=)"
            )
        elif steps:
            self._warn_once(
                "backward() had already stepped and freed the gradients before step(), so "
                "clipping, or any other change to them in between, has no effect"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets gradients accumulate for the next step. Passes in it are not counted."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def remove(self) -> None:
        self.active = False
        self._unhook()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _seats(members: Sequence[Any]) -> Iterator[tuple[Tensor, _Seat]]:
    for number, member in enumerate(members):
        position = 0
        for index, group in enumerate(member.param_groups):
            seats: dict[Tensor, _Seat] = {}
            for p in group["params"]:
                if p.is_floating_point() or p.is_complex():
                    seats.setdefault(p, _Seat(number, index, [])).positions.append(
                        position
                    )
                position += 1
            yield from seats.items()


def running_steps(
    steps: BackwardSteps | None, optimizer: Any, members: Members, accumulate: int
) -> BackwardSteps:
    """`steps` if they are still active, or else new ones."""
    if type(accumulate) is not int or accumulate < 1:
        raise ValueError(
            f"accumulate must be a whole number from 1, not {accumulate!r}"
        )
    if not (steps and steps.active):
        return BackwardSteps(optimizer, members, accumulate)
    if steps.accumulate != accumulate:
        raise ValueError(
            f"it already steps inside backward with accumulate={steps.accumulate}; "
            "remove() that handle first"
        )
    return steps


class BackwardOptimizer(CoreOptimizer):
    __steps: BackwardSteps | None = None

    def step_in_backward(self, accumulate: int = 1) -> BackwardSteps:
        """From now on, every `accumulate`-th `backward()` steps each parameter and
        frees its gradient."""
        self.__steps = running_steps(self.__steps, self, lambda x: [x], accumulate)
        return self.__steps

    @Overridable
    def _step_supports_amp_scaling(self) -> bool:
        awaited = bool(self.__steps and self.__steps.awaits_step)
        return awaited or super()._step_supports_amp_scaling

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.__steps:
            self.__steps.attach()
