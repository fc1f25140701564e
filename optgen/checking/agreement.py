"""Steps an optimizer through a recorded case.

Before each call, a generated optimizer gets the reference's values, rounded as it stores
them, so an error is that of one step. A foreign one gets only the parameters.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from optgen.checking.cases import give_gradients
from optgen.checking.judging import Finding, Judge, Outcome
from optgen.checking.recording import SHARED, Call, Key, Recording
from optgen.checking.reference import shared_place
from optgen.checking.signs import Factors, singular_vectors

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
Make = Callable[[list[Any]], Any]
"""Gives an optimizer for parameters, or for groups of them."""


class Failure(Exception):
    """An optimizer has raised, or has broken a rule that needs no tolerance."""


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if dtype is torch.float64 else torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Stepper:
    def __init__(
        self,
        recording: Recording,
        make: Make,
        device: str,
        mode: AbstractContextManager[Any],
    ) -> None:
        self.recording, self.mode = recording, mode
        start = recording.calls[0].before
        self.params = [
            start[index, ""].to(device, recording.dtype, copy=True).requires_grad_()
            for index in range(len(recording.params))
        ]
        with mode:
            self.optimizer = make(recording.case.grouped(list(self.params)))
        self.groups = getattr(self.optimizer, "param_groups", [])
        self.rates = [group.get("lr") for group in self.groups]

    def _sharing(self, name: str) -> tuple[str, list[dict[str, Any]]]:
        """A shared number's key, and the groups that have it."""
        key, number = shared_place(name)
        return key, self.groups if number is None else self.groups[number : number + 1]

    def _held(self, key: Key) -> Any:
        index, name = key
        if index == SHARED:
            name, groups = self._sharing(name)
            return groups[-1].get(name) if groups else None
        p, states = self.params[index], getattr(self.optimizer, "state", {})
        return states.get(p, {}).get(name) if name else p

    @torch.no_grad()
    def _prepare(self, call: Call) -> None:
        for key, value in call.before.items():
            held = self._held(key) if self.recording.lockstep or not key[1] else None
            if held is None:
                continue
            if key[1] == "step":
                self.optimizer.state[self.params[key[0]]]["step"] += call.jump
            elif isinstance(held, Tensor):
                held.copy_(value.reshape(held.shape))
            else:
                name, groups = self._sharing(key[1])
                for group in groups:
                    group[name] = bool(value) if type(held) is bool else float(value)

    def _given(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [x.to(p, copy=True) for x, p in zip(value, self.params, strict=True)]

    def run(self, call: Call) -> Outcome:
        case = self.recording.case
        # First values are the optimizer's to get right.
        if call is not self.recording.calls[0]:
            self._prepare(call)
        case.schedule(self.groups, self.rates, call.index)
        if not call.method:
            give_gradients(self.params, call.grads, case.data.sparse)
        watch: AbstractContextManager[list[Factors]] = (
            singular_vectors() if self.recording.has_svd else nullcontext([])
        )
        inputs = {key: self._given(x) for key, x in call.inputs.items()}
        with self.mode, watch as factors:
            getattr(self.optimizer, call.method or "step")(**inputs)
        for key, given in inputs.items():
            if isinstance(given, list) and not all(
                map(torch.equal, given, self._given(call.inputs[key]))
            ):
                raise Failure(f"it overwrites the input {key!r} {call}")
        tensors = {
            key: torch.as_tensor(held).detach().to("cpu", torch.float64, copy=True)
            for key in call.after
            if isinstance(held := self._held(key), Tensor | float | int)
        }
        changed_gradient = any(
            not p.grad.to_dense().allclose(grad.to(p), 0, 0, equal_nan=True)
            for p, grad in zip(self.params, call.grads, strict=False)
            if grad is not None and p.grad is not None
        )
        outcome = Outcome(tensors, factors, changed_gradient)
        if self.recording.lockstep:
            self._check_rules(call, outcome)
        return outcome

    def _check_rules(self, call: Call, outcome: Outcome) -> None:
        if outcome.changed_gradient:
            raise Failure(f"it overwrites a gradient {call}")
        keys = {state.key for state in self.recording.reference.states}
        for index, p in enumerate(self.params):
            held = keys.intersection(self.optimizer.state.get(p, ()))
            spare = [key for key in held if (index, key) not in call.after]
            if spare and (index, "step") in call.after:
                raise Failure(
                    f"it keeps a state {spare[0]!r} that is not called for, {call}"
                )
        for key, count in outcome.tensors.items():
            if key[1] == "step" and count != call.after[key]:
                raise Failure(
                    f"a step count is {count:g}, not {call.after[key]:g}, {call}"
                )


def outcomes(
    recording: Recording,
    make: Make,
    device: str = "cpu",
    mode: AbstractContextManager[Any] | None = None,
) -> Iterator[Outcome]:
    """What each call gives. `mode` is around all of the optimizer's own code."""
    when = "in its constructor"
    try:
        with _default_dtype(recording.dtype):
            stepper = _Stepper(recording, make, device, mode or nullcontext())
        for call in recording.calls:
            when = str(call)
            with _default_dtype(recording.dtype):
                outcome = stepper.run(call)
            yield outcome
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"it raises {type(error).__name__} {when}: {error}") from error


def hold(
    judge: Judge,
    make: Make,
    finding: Finding,
    device: str = "cpu",
    mode: AbstractContextManager[Any] | None = None,
    precision: torch.dtype | None = None,
) -> None:
    """Adds one case to `finding`, unless that has a fault already."""
    if finding.agrees:
        try:
            judge.judge(
                outcomes(judge.recording, make, device, mode), finding, precision
            )
        except Failure as failure:
            finding.fail(f"{failure}, with {judge.recording.case.description}")
