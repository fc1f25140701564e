"""Plain classes against the reference, and bit for bit against the full classes."""

import random
import textwrap

import pytest
import torch

from optgen.compiler import analyse, build_plain_class, plain_source
from optgen.errors import SpecError
from optgen.output.loaded import run_source
from optgen.specs import patches
from tests.compiler.helpers import load
from tests.compiler.random_specs import random_spec
from tests.compiler.test_meaning import CASES, PRELUDE
from tests.configurations import configurations
from tests.plain.own_specs import OWN_SPECS
from tests.plain.support import (
    SHAPES,
    assert_bit_equal,
    disagreements,
    plain_class,
)
from tests.support import SPECS, WIDE, algorithm

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def settings_of(name):
    """Every switch in a wide run; otherwise a combination of half of them."""
    found = configurations(algorithm(name), SPECS[name].build(), 1)
    return found if WIDE else found[-1:]


@pytest.mark.parametrize("name", SPECS)
def test_the_catalogue_agrees_with_the_reference(name):
    more = {} if WIDE else {"steps": 3, "shapes": SHAPES[:5]}
    for settings in settings_of(name):
        for dtype in DTYPES if WIDE else DTYPES[:1]:
            found = disagreements(
                SPECS[name], plain_class(name), settings, dtype, **more
            )
            assert found == {}, (settings, dtype)


@pytest.mark.parametrize("name", SPECS)
def test_the_catalogue_has_the_full_classes_bits(name):
    for settings in settings_of(name):
        for dtype in DTYPES if WIDE else DTYPES[1:3]:
            assert_bit_equal(SPECS[name], plain_class(name), settings, dtype, 3)


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Prodigy", "Adafactor"])
def test_tensors_beyond_a_piece_have_the_full_classes_bits(name):
    shapes = [(300, 300), (7,), (300, 300), (600, 500), (300, 300), (5,)]
    assert_bit_equal(
        SPECS[name], plain_class(name), {}, torch.float32, 2, shapes=shapes
    )


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Rprop", "ASGD", "SGDScheduleFree"])
def test_complex_parameters_have_the_full_classes_bits(name):
    assert_bit_equal(SPECS[name], plain_class(name), {}, torch.complex64)


def assert_right(spec, every_setting, dtype=torch.float64):
    cls = build_plain_class(spec)
    for settings in every_setting:
        found = disagreements(spec, cls, settings, dtype, shapes=SHAPES[:6], steps=3)
        assert found == {}, settings
    return cls


@pytest.mark.parametrize("seed", range(150 if WIDE else 6))
def test_random_specs_agree_with_the_reference(seed, tmp_path):
    chance = random.Random(seed)
    spec = load(tmp_path, random_spec(chance))
    settings = {name: chance.random() < 0.5 for name in ("fast", "slow", "maximize")}
    settings |= {"decay": chance.choice([0.0, 0.1]), "mode": chance.choice("ab")}
    dtype = chance.choice(DTYPES[:2])
    try:
        assert_right(spec, [settings], dtype)
    except SpecError as error:
        # Only what the full class refuses too.
        assert "inside each arm" in str(error)
        found = disagreements(spec, spec.build(), settings, dtype, shapes=SHAPES[:6])
        assert "inside each arm" in found["single"].fault


def test_a_sum_over_arms_of_two_shapes_is_refused(tmp_path):
    text = """
        @optimizer
        def Trial(p, g, t):
            scale = g if norm(g) > 2 else mean(g, dim=-1)
            p = p - g / (1 + norm(2 * scale))
    """
    with pytest.raises(SpecError, match="inside each arm"):
        build_plain_class(load(tmp_path, text))
    assert_right(load(tmp_path, text.replace("2 * scale", "g * scale")), [{}])


@pytest.mark.parametrize("case", CASES)
def test_tricky_equations_agree_with_the_reference(case, tmp_path):
    body = textwrap.indent(textwrap.dedent(CASES[case][0]), "    ")
    assert_right(load(tmp_path, PRELUDE + body), [{}])


@pytest.mark.parametrize("case", OWN_SPECS)
def test_users_specs_agree_with_the_reference_and_the_full_class(case, tmp_path):
    spec = load(tmp_path, OWN_SPECS[case])
    every_setting = configurations(analyse(spec), spec.build(), 0)
    cls = assert_right(spec, every_setting if WIDE else every_setting[:3])
    assert_bit_equal(spec, cls, every_setting[-1], torch.float32)


PATCHES = "cautious grams trust_ratio clip_update agc centralize orthograd".split()


@pytest.mark.parametrize("base", ["NAdam", "SGD", "Muon"] if WIDE else ["NAdam"])
def test_patched_specs_agree_with_the_reference_and_the_full_class(base):
    spec = SPECS[base].patched(*(getattr(patches, name) for name in PATCHES))
    assert_bit_equal(spec, assert_right(spec, [{}]), {}, torch.float32)


def edited(name, old, new):
    source = plain_source([SPECS[name]])
    assert old in source
    return run_source(source.replace(old, new), name)


def test_a_wrong_line_fails_in_its_own_implementation():
    cls = edited(
        "AdamW", "torch._foreach_mul_(v, beta2)", "torch._foreach_mul_(v, beta1)"
    )
    assert list(disagreements(SPECS["AdamW"], cls, {}, steps=2)) == ["foreach"]


def test_another_rounding_fails_only_the_comparison_of_bits():
    cls = edited(
        "AdamW", "m.lerp_(g, 1 - beta1)", "m.mul_(beta1).add_(g * (1 - beta1))"
    )
    assert disagreements(SPECS["AdamW"], cls, {}, torch.float32, steps=2) == {}
    with pytest.raises(AssertionError, match="not equal"):
        assert_bit_equal(SPECS["AdamW"], cls, {}, torch.float32)
