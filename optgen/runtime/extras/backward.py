"""Stepping each parameter inside `backward()`, as soon as its gradient is ready."""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor

from ..core.batch import GroupRequest
from ..core.modes import StepModes
from ..core.optimizer import CoreOptimizer
from ..core.torch_private import note_step_for_schedulers


class BackwardSteps:
    """The handle of `optimizer.step_in_backward()`; as a context, it ends with the block."""

    def __init__(self, optimizer: Any) -> None:
        rule = optimizer.rule
        if rule.totals or any(info in rule.small for info in rule.shared):
            raise ValueError(
                f"{rule.name} cannot step inside backward: it has a sum over parameters or "
                "a shared number, so one parameter's step needs every other's gradient"
            )
        self._optimizer = weakref.ref(optimizer)
        self._hooks: list[Any] = []
        self._pauses = 0
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self.active = True
        self.attach()

    def attach(self) -> None:
        """Hooks the optimizer's parameters as they are now."""
        optimizer = self._optimizer()
        self._unhook()
        position = 0
        for index, group in enumerate(
            optimizer.param_groups if optimizer and self.active else ()
        ):
            places: dict[Tensor, list[int]] = {}
            for p in group["params"]:
                places.setdefault(p, []).append(position)
                position += 1
            for p, positions in places.items():
                if p.is_floating_point() or p.is_complex():
                    # A frozen parameter takes no hook, but may be thawed later.
                    frozen = not p.requires_grad
                    hook = functools.partial(self._step, index, positions)
                    self._hooks.append(
                        p.requires_grad_().register_post_accumulate_grad_hook(hook)
                    )
                    p.requires_grad_(not frozen)

    def _step(self, index: int, positions: list[int], p: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or self._pauses or p.grad is None:
            return
        groups, count = optimizer.param_groups, len(positions)
        with self._lock, StepModes(differentiable=False):
            request = GroupRequest(
                groups[index], [p] * count, [p.grad] * count, positions
            )
            optimizer.engine.step(groups, [request], optimizer.state)
        p.grad = None
        note_step_for_schedulers(optimizer)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets gradients accumulate. The next `backward()` after it steps with their sum."""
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


class BackwardOptimizer(CoreOptimizer):
    __steps: BackwardSteps | None = None

    def step_in_backward(self) -> BackwardSteps:
        """From now on, `backward()` steps each parameter and frees its gradient."""
        if not (self.__steps and self.__steps.active):
            self.__steps = BackwardSteps(self)
        return self.__steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.__steps:
            self.__steps.attach()
