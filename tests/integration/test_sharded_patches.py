"""The patches that look beyond one element, on DTensors against whole tensors."""

import functools
import math

import pytest
import torch.distributed as dist

from optgen import specs
from tests.integration.support import (
    LAYOUTS,
    assert_same,
    set_gradients,
    take_steps,
    twin_parameters,
)
from tests.support import IMPLEMENTATIONS


@functools.cache
def patched(decay):
    return specs.AdamW.patched(
        specs.skip_nonfinite,
        specs.clip_global_norm,
        getattr(specs, decay),
        specs.lookahead,
        specs.ema,
    ).build()


def shards_agree(decay, implementation):
    sharded, plain = twin_parameters(LAYOUTS)
    # Adam would all but cancel a wrong norm, were it not for a large eps.
    settings = {"lr": 0.1, "eps": 0.1, "lookahead_k": 2, "ema_decay": 0.7}
    ours, theirs = (
        patched(decay)(
            [{"params": params[::2]}, {"params": params[1::2], "lr": 0.05}],
            implementation=implementation,
            **settings,
        )
        for params in (sharded, plain)
    )
    for step in range(3):
        set_gradients(ours, 50)
        if dist.get_rank() == step % 2:
            sharded[0].grad.to_local()[0, 0] = math.nan
        ours.step()
        for optimizer in (ours, theirs):
            take_steps(optimizer, [step])
    assert_same(sharded, plain)
    for mode in ("eval", "train"):
        for optimizer in (ours, theirs):
            getattr(optimizer, mode)()
        assert_same(sharded, plain, context=mode)


@pytest.mark.one_in(8)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("decay", ["hyperball", "corrected_decay"])
def test_shards_agree_and_all_skip_a_nan_on_one_rank(pair, decay, implementation):
    pair(shards_agree, decay, implementation)
