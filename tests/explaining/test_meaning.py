"""What is pruned, and what is printed, steps as the whole spec does in the reference."""

import itertools
import os
from random import Random

import pytest

from optgen.checking.admission import Admission
from optgen.language.reader import read_spec
from optgen.specs import SGD, AdamW, ema, hyperball, lookahead, skip_nonfinite
from tests.compiler.helpers import load
from tests.compiler.random_specs import random_settings, random_spec
from tests.explaining.comparing import (
    assert_print_keeps_the_meaning,
    assert_pruning_keeps_the_meaning,
    choices,
    printed,
    stays_finite,
)
from tests.explaining.tex_reader import SEED
from tests.support import SPECS, WIDE

SHAPES = [(5, 4), (4, 4), (5,), (4, 3, 2)]
SAMPLE = ("RAdam", "SOAP", "Kron", "SGDScheduleFree")
RANDOM = int(os.environ.get("OPTGEN_FUZZ_EXAMPLES", 40 if WIDE else 1))


def assert_keeps_the_meaning(spec, settings, shape, fixed):
    """With nothing fixed, and with the hyperparameters of `fixed`."""
    assert_pruning_keeps_the_meaning(read_spec(spec), settings, fixed, shape)
    for keys in ([], fixed):
        assert_print_keeps_the_meaning(
            spec, settings, printed(spec, settings, keys), shape
        )


def sweep(spec, count):
    program, ran = read_spec(spec), 0
    keys, admission = [h.name for h in program.hyperparameters], Admission(program)
    for turn, settings in enumerate(itertools.islice(choices(program, 2), count)):
        failed = admission.failed(settings)
        shape = next((x for x in (SHAPES[turn % 4], SHAPES[0]) if not failed(x)), None)
        if shape and (not turn or stays_finite(program, settings, shape)):
            fixed = keys[1::2] if turn % 3 == 1 else keys
            assert_keeps_the_meaning(spec, settings, shape, fixed)
            ran += 1
    assert ran


@pytest.mark.parametrize(
    "name",
    [x if x in SAMPLE else pytest.param(x, marks=pytest.mark.wide) for x in SPECS],
)
def test_the_catalogue(name):
    sweep(SPECS[name], None if WIDE else 1)


def test_patches_that_skip_read_old_values_and_add_methods():
    sweep(SGD.patched(skip_nonfinite, hyperball, lookahead, ema, name="All"), 1)


@pytest.mark.parametrize("index", range(RANDOM))
def test_random_specs(index, tmp_path):
    random = Random(index)
    spec = load(tmp_path, random_spec(random, whole_language=index % 3 > 0))
    settings = {h.name: h.default for h in read_spec(spec).hyperparameters}
    settings |= random_settings(random) | {
        "seed": SEED,
        "rho": random.choice([0.6, 0, 1]),
    }
    keys = [h.name for h in read_spec(spec).hyperparameters]
    fixed = random.sample(keys, random.randint(3, len(keys)))
    assert_keeps_the_meaning(spec, settings, random.choice([(3, 4), (2, 3, 2)]), fixed)


TRAPS = {
    "a hyperparameter and the count are assigned": "lr = lr / 2; t = t + 1\n    m = m + g / t",
    "a number fills a state": "m = k\n    m = m + g * sum(m + 1)",
    "zeros give a sum its shape": "m = m + sum(k * g + 1) + sum(1 if g > 0 or k == 0 else 0)",
    "a test is a number": "m = m + (k + (g > 0)) * (t > 2) + (k == 0 and lr)",
    "names that look alike": "m_t, m_0, eta, theta = g, 2 * g, 3, p\n    m = m + m_t * m_0 * eta + theta",
    "a guard against 0 / 0": "m = m + (k * g / k if k != 0 else 0 * g) + g",
    "a loop's last value": "for i in range(3):\n        last = i * g\n    m = m + last * i",
    "a state in a loop": "for _ in range(2):\n        if t > 2:\n            m = m / 2 + g",
    "a helper that is passed a function": "m = twice(tanh, m + g)",
    "a helper that asks about a state": "m = started(m, g) if g > 0 else m / 2",
    "a helper that draws, used twice": "noise = drawn(p)\n    m = m + noise * noise",
    "powers and signs": "m = m - (g - m) - -g + (-2) ** 2 * (g**2) ** 1.5 / (2 * lr) / (lr / 3) + (2 + g**2) ** -1",
    "products of two kinds": "m = tanh((g * m) @ g.T @ (m @ (p.T @ p)) * (g @ p.T @ g) + g)",
}  # fmt: skip
AROUND = """
def twice(function, x):
    return function(function(x))

def started(state, x):
    return x if first(state) else old(state) + x

def drawn(p):
    return Max(randn(shape(p)), 0.1) * 2 + cos(rand(shape(p)))

@optimizer
def Trap(p, g, t, m=State("m"), *, lr=0.1, k=0):
    {}
    p = p - lr * m
"""


@pytest.mark.parametrize("lines", TRAPS.values(), ids=TRAPS)
def test_what_a_careless_simplification_would_change(lines, tmp_path):
    spec = load(tmp_path, AROUND.format(lines))
    assert_keeps_the_meaning(spec, {"lr": 0.1, "k": 0, "seed": SEED}, (3, 4), ["k"])


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("m_{t-1}", "m_t"),
        (r"\frac{m_t}", r"\frac{m_{t-1}}"),
        (r"(1 - \beta_1) \, g_t", r"1 - \beta_1 \, g_t"),
        ("g_t^2", r"g_t \, g_t"),
        (r"\beta_2 = 0.9", r"\beta_2 = 0.8"),
    ],
)
def test_a_misprint_is_found(right, wrong):
    settings = {
        "lr": 0.1,
        "betas": (0.8, 0.9),
        "eps": 0.01,
        "weight_decay": 0.1,
        "amsgrad": False,
    }
    latex = printed(AdamW, settings, [])
    assert_print_keeps_the_meaning(AdamW, settings, latex, (4, 4))
    assert right in latex
    with pytest.raises((AssertionError, KeyError)):
        assert_print_keeps_the_meaning(
            AdamW, settings, latex.replace(right, wrong), (4, 4)
        )
