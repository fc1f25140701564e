"""What goes around the engine's step: the groups' requests, and torch's global modes."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

from .planning import Request
from .rule import Group

_grad = attrgetter("grad")


def requests_of(groups: list[Group]) -> list[Request]:
    requests, position = [], 0
    for group in groups:
        params = group["params"]
        grads = list(map(_grad, params))
        positions: Any = range(position, position + len(params))
        position += len(params)
        if type(None) in map(type, grads):
            kept = [i for i, grad in enumerate(grads) if grad is not None]
            params, grads, positions = (
                [xs[i] for i in kept] for xs in (params, grads, positions)
            )
        requests.append(Request(group, params, grads, positions))
    return requests


def in_turns(requests: list[Request]) -> list[list[Request]]:
    """All groups at once; or one after another, where two of them share a parameter."""
    if len(requests) > 1:
        members = [set(map(id, request.params)) for request in requests]
        if len(set().union(*members)) < sum(map(len, members)):
            return [
                [r if r is turn else Request(r.group, [], [], []) for r in requests]
                for turn in requests
            ]
    return [requests]


@contextlib.contextmanager
def step_modes(differentiable: bool) -> Iterator[None]:
    """Autocast is off, as it would take a step's matrix products down to 16 bits."""
    was_enabled = torch.is_grad_enabled()
    casting = list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
    try:
        torch.set_grad_enabled(differentiable)
        for device_type in casting:
            torch.set_autocast_enabled(device_type, False)
        yield
    finally:
        torch.set_grad_enabled(was_enabled)
        for device_type in casting:
            torch.set_autocast_enabled(device_type, True)
