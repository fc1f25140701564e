"""Scion against its peer, in each norm."""

import pytest
import torch
from pytorch_optimizer.optimizer.scion import LMONorm

from tests.catalogue.peers import (
    advance,
    assert_close,
    assert_same_path,
    paired_states,
    peer_class,
    start,
)
from tests.catalogue.test_muon_family import WIDE_ROUNDS, peer_in_float64
from tests.support import IMPLEMENTATIONS, make, optimizer_class, params_of

MATRICES = ((6, 5), (2, 9), (2, 9))
TENSORS = (*MATRICES, (4, 3, 2), (5, 2, 3, 3))
ANY = (*TENSORS, (7,), ())
DECAY = {"weight_decay": 0.1, "scale": 3.0}


@pytest.mark.parametrize(
    ("norm", "options", "settings", "shapes"),
    [
        ("AUTO", {}, {}, ANY),
        ("NONE", {}, DECAY | {"weight_decouple": False}, ANY),
        ("BIAS", {}, DECAY | {"constraint": True}, ANY),
        ("SPECTRAL", {"max_scale": True, "num_steps": 3}, DECAY, MATRICES),
        ("SPECTRAL", {"normalize": False}, {"momentum": 1.0}, MATRICES),
        ("SPECTRALCONV", {}, {"maximize": True}, TENSORS),
        ("SIGN", {}, {}, TENSORS),
        ("SIGN", {"normalize": False}, {}, MATRICES),
        ("COL", {}, {}, MATRICES),
        ("COL", {"normalized": True, "transpose": True}, {}, MATRICES),
        ("ROW", {"normalized": False}, {}, MATRICES),
        ("ROW", {"transpose": True}, {}, MATRICES),
    ],
    ids=str,
)
def test_scion_matches_the_peer(norm, options, settings, shapes, monkeypatch):
    settings = settings | {"norm_type": LMONorm[norm]}
    peer, second = peer_in_float64("Scion", monkeypatch), {"lr": 0.02}
    theirs = advance(start(peer, settings | {"norm_kwargs": options}, second, shapes))
    names = {"normalize": "normalized", "num_steps": "ns_steps"}
    settings |= WIDE_ROUNDS | {names.get(key, key): x for key, x in options.items()}
    for implementation in IMPLEMENTATIONS:
        chosen = settings | {"implementation": implementation}
        ours = advance(start(optimizer_class("Scion"), chosen, second, shapes))
        assert_same_path(ours, theirs, implementation)
        for mine, other in paired_states(ours, theirs):
            assert mine.keys() == other.keys()
            assert_close(mine["d"], other["d"])


def test_the_checkpoint_of_the_peer_is_not_read_without_its_norm_kwargs():
    settings = {"norm_type": LMONorm.ROW, "norm_kwargs": {"transpose": True}}
    theirs = advance(start(peer_class("Scion"), settings, None, MATRICES), range(1))
    ours = start(optimizer_class("Scion"), {}, None, MATRICES)
    with pytest.raises(ValueError, match="does not fit Scion"):
        ours.load_state_dict(theirs.state_dict())
    assert not any(ours.state[p] for p in params_of(ours))


@pytest.mark.parametrize(
    ("norm_type", "words"),
    [(2, "two dimensions"), (6, "need a matrix"), (8, "norm_type")],
)
def test_a_norm_that_does_not_fit_is_refused(norm_type, words):
    with pytest.raises(ValueError, match=words):
        make("Scion", [torch.ones(4)], norm_type=norm_type)
