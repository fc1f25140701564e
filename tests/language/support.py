"""The specs of `specs.py`, and runs of them."""

import torch

from optgen import Spec
from optgen.checking.admission import accepted_shapes
from optgen.checking.feeding import made_up_inputs
from tests.language import specs
from tests.support import params_of, random_tensors, set_gradients

OWN = {name: x for name, x in vars(specs).items() if isinstance(x, Spec)}


def started(name, shapes=((3, 4), (5,)), dtype=torch.float64, **keywords):
    cls = OWN[name].build()
    return cls(
        random_tensors(accepted_shapes(cls, {}, shapes), dtype=dtype), **keywords
    )


def take_steps(optimizer, steps):
    for seed in steps:
        set_gradients(optimizer, seed)
        optimizer.step(**made_up_inputs(optimizer))
    return optimizer


def contents(optimizer):
    """A copy of all that a step may change."""
    states = [
        {key: torch.as_tensor(x).clone() for key, x in optimizer.state[p].items()}
        for p in params_of(optimizer)
        if p in optimizer.state
    ]
    return [p.detach().clone() for p in params_of(optimizer)], states


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
