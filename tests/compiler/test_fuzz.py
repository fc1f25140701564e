"""Random specs. OPTGEN_FUZZ_EXAMPLES makes the run long, and OPTGEN_FUZZ_SEED another one."""

import os

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from optgen.compiler import module_source
from optgen.errors import OptgenError
from tests.compiler.helpers import assert_agrees, load
from tests.compiler.random_specs import mutated, random_spec

EXAMPLES = int(os.environ.get("OPTGEN_FUZZ_EXAMPLES", 8))
SEED = int(os.environ.get("OPTGEN_FUZZ_SEED", 0))
RANDOMS = st.randoms(use_true_random=True)
SETTINGS = st.fixed_dictionaries(
    {
        "fast": st.booleans(),
        "slow": st.booleans(),
        "maximize": st.booleans(),
        "decay": st.sampled_from([0.0, 0.1]),
        "mode": st.sampled_from("ab"),
    }
)


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@seed(SEED)
@examples(EXAMPLES)
@given(
    RANDOMS.map(random_spec), SETTINGS, st.sampled_from([torch.float64, torch.float32])
)
def test_every_back_end_agrees_with_the_reference(tmp_path, text, chosen, dtype):
    shapes = [(3, 4), (5,), (), (3, 4), (2, 3, 2)]
    assert_agrees(load(tmp_path, text), [chosen], dtype, shapes=shapes, steps=3)


@seed(SEED)
@examples(6 * EXAMPLES)
@given(RANDOMS.map(lambda random: mutated(random_spec(random), random)))
def test_a_mutated_spec_compiles_or_is_refused_with_a_position(tmp_path, text):
    try:
        source = module_source([load(tmp_path, text)], "trial", "optgen.runtime")
    except OptgenError as error:
        assert "defines no optimizer" in str(error) or error.position, error
    else:
        compile(source, "<generated>", "exec")
