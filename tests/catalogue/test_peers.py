"""Each class against the implementation that it follows."""

import inspect

import pytest
import torch

from tests.catalogue.cases import (
    IN_THEIR_GROUP,
    LEFT_OUT,
    MATRIX_METHODS,
    ONLY_THEIRS,
    OWN_TESTS,
    SWITCHES,
)
from tests.catalogue.peers import (
    advance,
    assert_close,
    assert_same_path,
    paired_states,
    peer_class,
    start,
)
from tests.support import IMPLEMENTATIONS, WIDE, optimizer_class, required

CASES = [
    pytest.param(name, settings, id=f"{name}-{'-'.join(settings) or 'defaults'}")
    for name, switches in SWITCHES.items()
    for settings in [{}, *switches]
]


def second_group(name, settings):
    """The defaults run with equal groups. Prodigy's peer takes only one `lr`."""
    if not settings:
        return {}
    return {"weight_decay": 0.0} | ({} if name == "Prodigy" else {"lr": 0.02})


def assert_same_states(name, ours, theirs):
    groups = [group for group in theirs.param_groups for _ in group["params"]]
    for (mine, other), group in zip(paired_states(ours, theirs), groups, strict=True):
        assert other.keys() - mine.keys() <= ONLY_THEIRS.get(name, set())
        assert mine.keys() - other.keys() <= IN_THEIR_GROUP
        expected = {"step": group.get("k")} | group | other
        for key, value in mine.items():
            assert_close(value, expected[key], key)
            if torch.is_tensor(other.get(key)) and name != "Prodigy":
                assert value.shape == other[key].shape, key


@pytest.mark.parametrize("name, settings", CASES)
def test_parameters_and_states_match_the_peer(name, settings):
    second, scheduled = second_group(name, settings), bool(settings)
    # Each setting is a C build, so CI takes each class's first and last.
    sampled = WIDE or settings in ({}, SWITCHES[name][-1])
    settings = required(name) | settings
    theirs = advance(start(peer_class(name), settings, second), scheduled=scheduled)
    for implementation in IMPLEMENTATIONS:
        if implementation == "native" and not sampled:
            continue
        chosen = settings | {"implementation": implementation}
        ours = advance(
            start(optimizer_class(name), chosen, second), scheduled=scheduled
        )
        assert_same_path(ours, theirs, implementation)
        assert_same_states(name, ours, theirs)
        for key in ("d", "d_max", "d_numerator") if name == "Prodigy" else ():
            for group in ours.param_groups:
                assert_close(group[key], theirs.param_groups[0][key], key)


def test_big_vision_factors_the_dimensions_that_the_peer_does():
    name, settings = "AdafactorBigVision", {"min_dim_size_to_factor": 1}
    shapes = (
        (4, 4),
        (5, 3, 2, 2),
        (2, 3, 3, 3),
        (2, 5, 2, 1, 4),
        (6, 1),
        (1, 1, 3),
        (),
    )
    theirs = advance(start(peer_class(name), settings, shapes=shapes))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        ours = advance(start(optimizer_class(name), chosen, shapes=shapes))
        assert_same_path(ours, theirs, implementation)
        assert_same_states(name, ours, theirs)


@pytest.mark.parametrize("name", [*SWITCHES, *MATRIX_METHODS, *OWN_TESTS])
def test_arguments_have_the_order_and_defaults_of_the_peer(name):
    ours = inspect.signature(optimizer_class(name)).parameters
    arguments = inspect.signature(peer_class(name)).parameters
    theirs = {"rho" if key == "p" else key: x for key, x in arguments.items()}
    assert theirs.keys() - ours.keys() <= LEFT_OUT
    positional = [k for k, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == [key for key in theirs if key in ours][: len(positional)]
    for key in (theirs.keys() & ours.keys()) - {"foreach", *required(name)}:
        assert ours[key].default == theirs[key].default, key
    for key in required(name):
        assert not isinstance(theirs[key].default, int | float)
