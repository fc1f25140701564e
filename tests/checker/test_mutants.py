"""A seeded sample of `make mutants`."""

import random

import pytest

from tests.checker.helpers import checker_for, is_caught
from tests.checker.mutants import candidates, compiles
from tests.checker.survivors import differs, reason
from tests.support import SPECS

CHANCE = random.Random(0)
SAMPLE = ["AdamW", "Prodigy", "SOAP", *CHANCE.sample(sorted(SPECS), 5)]


@pytest.mark.parametrize("name", dict.fromkeys(SAMPLE))
@pytest.mark.one_in(3)
def test_a_planted_error_is_caught_or_changes_nothing(name):
    checker = checker_for(name)
    mutants = list(candidates(checker.program))
    sample = list(filter(compiles, random.Random(name).sample(mutants, 8)))
    assert sample
    for mutant in sample:
        if not is_caught(name, mutant.program, "single"):
            assert reason(mutant) and not differs(checker, mutant), mutant.text


def test_the_comparison_of_survivors_notices_a_small_change():
    checker = checker_for("AdamW")
    mutant = next(m for m in candidates(checker.program) if "1.02 * eps" in m.text)
    assert differs(checker, mutant) and not reason(mutant)


@pytest.mark.parametrize(
    "name, planted",
    [
        # Only the default betas reach this arm, and the default eps hides the error.
        ("AdaBelief", "(sqrt(s) + 1.02 * eps)"),
        ("GaLore", "rows >= columns - 1"),
        ("PlainRAdam", "n >= 5 + 1 or degenerated_to_sgd"),
        ("Yogi", "/ sign("),
    ],
)
@pytest.mark.one_in(2)
def test_an_error_that_needs_a_case_of_its_own_is_caught(name, planted):
    mutants = [m for m in candidates(checker_for(name).program) if planted in m.text]
    assert mutants
    assert all(is_caught(name, mutant.program, "single") for mutant in mutants)
