"""Random specs. OPTGEN_FUZZ_EXAMPLES and OPTGEN_FUZZ_COMPILED make the run long, and
OPTGEN_FUZZ_SEED another one."""

import os
from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from optgen.compiler import module_source
from optgen.errors import OptgenError
from optgen.optim._runtime.fused import torch_private
from tests.compiler.helpers import assert_agrees, load
from tests.compiler.random_specs import mutated, random_settings, random_spec
from tests.support import WIDE

EXAMPLES = int(os.environ.get("OPTGEN_FUZZ_EXAMPLES", 8))
COMPILED = int(os.environ.get("OPTGEN_FUZZ_COMPILED", 3 if WIDE else 1))
SEED = int(os.environ.get("OPTGEN_FUZZ_SEED", 0))
RANDOMS = st.randoms(use_true_random=True)
SETTINGS = RANDOMS.map(random_settings)
TEXTS = RANDOMS.map(
    lambda random: random_spec(random, whole_language=random.random() < 0.6)
)
SHAPES = [(3, 4), (5,), (), (3, 4), (2, 3, 2)]


def agrees_or_is_refused(spec, chosen, dtype):
    """The language refuses a sum over arms of two shapes, where tensors choose."""
    refusal = "do this operation inside each arm"
    return assert_agrees(spec, [chosen], dtype, refusal, shapes=SHAPES, steps=3)


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@seed(SEED)
@examples(EXAMPLES)
@given(TEXTS, SETTINGS, st.sampled_from([torch.float64, torch.float32]))
def test_every_back_end_agrees_with_the_reference(tmp_path, text, chosen, dtype):
    agrees_or_is_refused(load(tmp_path, text), chosen, dtype)


@pytest.mark.inductor
@pytest.mark.parametrize("index", range(COMPILED))
def test_fused_agrees_with_the_reference_when_inductor_compiles_it(tmp_path, index):
    random = Random(f"{SEED} {index}")
    # Each reduction is one more kernel to compile, so the short run has none.
    text = random_spec(
        random, elementwise=index % 10 < 3, whole_language=index % 2 == 1
    )
    print(text)
    chosen = random_settings(random)
    dtype = random.choice([torch.float32, torch.float32, torch.float64])
    with mock.patch.object(
        torch_private, "_inductor_options", wraps=torch_private._inductor_options
    ) as inductor:
        ran = agrees_or_is_refused(load(tmp_path, text), chosen, dtype)
    assert inductor.called or not ran


@seed(SEED)
@examples(6 * EXAMPLES)
@given(
    RANDOMS.map(
        lambda random: mutated(
            random_spec(random, whole_language=random.random() < 0.5), random
        )
    )
)
def test_a_mutated_spec_compiles_or_is_refused_with_a_position(tmp_path, text):
    try:
        source = module_source([load(tmp_path, text)], "trial")
    except OptgenError as error:
        assert "defines no optimizer" in str(error) or error.position, error
    else:
        compile(source, "<generated>", "exec")
