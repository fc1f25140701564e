"""KLSOAP against its peer."""

import pytest

from tests.catalogue.peers import advance, assert_same_path, peer_class, start
from tests.support import IMPLEMENTATIONS, optimizer_class

# The eigenvectors of a singular factor are arbitrary, so long sides are capped.
FULL_RANK = ((5, 5), (7,), (3, 9), (8, 4), (4, 2, 2), (5, 5))
ANY = ((6, 3), (7,), (2, 9), (4, 3, 2), (5, 1), (1, 5))


@pytest.mark.filterwarnings("ignore:Learning rate changed")
@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({"max_precond_dim": 6}, FULL_RANK),
        ({"max_precond_dim": 6, "precondition_frequency": 4, "eps": 0.3}, FULL_RANK),
        ({"init_factor": 0.1, "shampoo_beta": 0.7, "betas": (0.5, 0.8)}, ANY),
        ({"init_factor": 1.0, "precondition_1d": True, "weight_decay": 0.0}, ANY),
    ],
    ids=str,
)
def test_kl_soap_matches_the_peer(settings, shapes, monkeypatch):
    monkeypatch.setattr("heavyball.utils.compile_mode", None)
    second = {"lr": 0.02}
    given = {key: x for key, x in settings.items() if key != "init_factor"}
    theirs = start(
        peer_class("KLSOAP"), {"storage_dtype": "float64"} | given, second, shapes
    )
    for group in theirs.param_groups:  # Only its groups take `init_factor`.
        group |= settings
    advance(theirs)
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        ours = advance(start(optimizer_class("KLSOAP"), chosen, second, shapes))
        assert_same_path(ours, theirs, implementation)


def test_the_checkpoint_of_the_peer_is_refused(monkeypatch):
    monkeypatch.setattr("heavyball.utils.compile_mode", None)
    theirs = advance(start(peer_class("KLSOAP"), {}), range(1))
    with pytest.raises(ValueError, match="does not fit KLSOAP"):
        start(optimizer_class("KLSOAP"), {}).load_state_dict(theirs.state_dict())
