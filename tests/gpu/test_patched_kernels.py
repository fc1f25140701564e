"""The patches that wrap a step, all in one spec, in Triton's kernels and Inductor's."""

import math

import pytest
import torch

from optgen import specs
from tests.agreement import disagreement
from tests.support import random_tensors, set_gradients

SHAPES = [(65, 40), (7,), (3, 4, 5), ()]
SETTINGS = {"lr": 0.1, "eps": 0.1, "lookahead_k": 2, "ema_decay": 0.7}
WRAPPED = specs.AdamW.patched(
    specs.skip_nonfinite,
    specs.clip_global_norm,
    specs.hyperball,
    specs.lookahead,
    specs.ema,
)
CORRECTED = specs.AdamW.patched(specs.corrected_decay)
pytestmark = pytest.mark.wide


def assert_agree_and_skip(device, **route):
    for spec, settings in ((WRAPPED, SETTINGS), (CORRECTED, {"lr": 0.1})):
        found = disagreement(
            spec, spec.build(), settings, {"": route}, torch.float32, device, SHAPES, 3
        )
        assert found[""].agrees, found
    params = random_tensors(SHAPES, device=device)
    optimizer = WRAPPED.build()(params, **SETTINGS, **route)
    set_gradients(optimizer, 0)
    optimizer.step()
    before = [
        (p.clone(), {k: x.clone() for k, x in optimizer.state[p].items()})
        for p in params
    ]
    params[1].grad[3] = math.nan
    optimizer.step()
    after = [(p, optimizer.state[p]) for p in params]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("capturable", [False, True])
def test_triton(triton_device, capturable):
    assert_agree_and_skip(triton_device, implementation="native", capturable=capturable)


@pytest.mark.inductor
def test_inductor():
    assert_agree_and_skip("cpu", implementation="fused")
