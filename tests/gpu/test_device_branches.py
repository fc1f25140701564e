"""The values from the runtime's branches for other devices, taken with CPU tensors."""

import contextlib
import math
import random

import pytest
import torch

from optgen import amax, amin, mean, optimizer
from tests.agreement import disagreement
from tests.compiler.helpers import load
from tests.compiler.random_specs import random_settings, random_spec
from tests.compiler.test_fuzz import agrees_or_is_refused
from tests.gpu.support import (
    CONVERTING_SETTINGS,
    Waits,
    assert_same,
    busy_settings,
    replace_in_runtime,
    sampled,
)
from tests.support import (
    SPECS,
    make,
    random_tensors,
    required,
    set_gradients,
)

SHAPES = [(4, 6)] * 4 + [(7,), (3, 2, 2), (5,), (), (9, 4), (2, 3), (30, 20), (20, 13)]


@contextlib.contextmanager
def not_on_the_cpu(piece=256):
    """Pieces are so small that tensors both share one and are cut."""
    never = property(lambda self: False, lambda self, value: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", never, raising=False)
        sizes = dict.fromkeys(["CPU_PIECE", "COPIED_PIECE", "ROUNDED_PIECE"], piece)
        replace_in_runtime(patch, on_cpu=lambda device: False, **sizes)
        yield


def assert_agrees(spec, settings, implementations, shapes=SHAPES, **case):
    cls = spec.build()
    variants = {
        (implementation, capturable): {
            "implementation": implementation,
            "capturable": capturable,
        }
        for implementation in implementations
        for capturable in {False, not cls.rule.decomposes}
    }
    with not_on_the_cpu():
        found = disagreement(
            spec, cls, settings, variants, shapes=shapes, steps=3, **case
        )
    assert {key: each for key, each in found.items() if not each.agrees} == {}


@pytest.mark.parametrize(
    "name", sampled("CautiousAdamW", "NAdam", "Adafactor", "Lars", "Prodigy")
)
def test_they_agree_with_the_reference(name):
    assert_agrees(SPECS[name], busy_settings(name), ["foreach", "fused"])


@pytest.mark.parametrize("name", sampled("Lamb"))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_agree_by_default_and_in_16_bits(name, dtype):
    assert_agrees(SPECS[name], required(name), ["foreach", "single"], dtype=dtype)


@optimizer
def WholeExtremes(p, g, t, *, lr=0.1):
    """Reductions that a gap between tensors would spoil, whatever it held."""
    spread = amax(-9 - g**2) * amin(9 + p**2) + mean(1 if g > 0 else 2)
    p = p - lr * spread


@pytest.mark.parametrize(
    "spec, settings",
    [(WholeExtremes, {}), (Waits, {}), (Waits, {"holds": "an old value"})],
)
def test_a_users_spec_agrees(spec, settings):
    assert_agrees(spec, settings, ["foreach"], SHAPES + [(40, 50)])


def stepped(name, setting, **keywords):
    """Three steps. The third tensor misses the first, and if capturable an overflow
    voids a fourth."""
    dtype, memory = CONVERTING_SETTINGS[setting]
    shapes = [(70, 61), (4099,), (3, 5), (5, 4, 3, 3), (2, 4099), (130, 129), (), (0,)]
    params = random_tensors(shapes, dtype=dtype)
    params[3] = params[3].contiguous(memory_format=torch.channels_last)
    optimizer = make(name, params, rounding_seed=5, **memory, **keywords)
    for step in range(3 + keywords["capturable"]):
        set_gradients(optimizer, step)
        params[0].grad[0, :2] = torch.tensor([math.inf, math.nan])
        params[3].grad = torch.empty_like(params[3]).copy_(params[3].grad)
        if step == 0:
            params[2].grad = None
        if step == 3:
            optimizer.grad_scale, optimizer.found_inf = torch.ones(2)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    "name", ["AdamW", pytest.param("NAdam", marks=pytest.mark.wide)]
)
@pytest.mark.parametrize("setting", CONVERTING_SETTINGS)
@pytest.mark.parametrize("capturable", [False, True])
def test_rounding_and_codes_have_the_cpus_bits(name, setting, capturable):
    keywords = {"implementation": "foreach", "capturable": capturable}
    usual = stepped(name, setting, **keywords)
    with not_on_the_cpu(piece=40 * 256):
        assert_same(stepped(name, setting, **keywords), usual, rtol=0, atol=0)


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(60))
def test_random_specs_agree(seed, tmp_path):
    chance = random.Random(seed)
    spec = load(tmp_path, random_spec(chance))
    with not_on_the_cpu(piece=8 if seed % 2 else 256):
        agrees_or_is_refused(spec, random_settings(chance), torch.float64)
