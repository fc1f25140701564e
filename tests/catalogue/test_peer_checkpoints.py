"""A checkpoint that passes to or from a peer continues its run, or is refused."""

import copy

import pytest
import torch

from optgen import Peer, SpecError, State, optimizer
from optgen.compiler import build_plain_class
from tests.catalogue.cases import MATRIX_METHODS, SWITCHES
from tests.catalogue.peers import (
    SHAPES,
    advance,
    assert_same_path,
    peer_class,
    start,
)
from tests.support import SPECS, optimizer_class, params_of, required, take_steps

MATRICES = ((6, 5), (7,), (2, 9), (4, 4))
LOW_RANK = {"rank": 2, "update_proj_gap": 4, "scale": 0.25, "projection_type": "std"}
CONTINUED = [
    *((name, switches[-1]) for name, switches in SWITCHES.items()),
    *(
        pytest.param(name, each, marks=pytest.mark.wide)
        for name, switches in SWITCHES.items()
        for each in [{}, *switches[:-1]]
    ),
    ("Yogi", {"maximize": True}),
    ("GaLore", {}),
    ("APOLLO", {"weight_decay": 0.1}),
    ("Shampoo", {"matrix_eps": 1e-3}),
    ("SOAP", {"max_precondition_dim": 1}),
]
REFUSED = [
    *(
        (name, {"caution": True})
        for name in "Lamb Adan Adopt LaProp Mars AdamP SGDP NAdamW SGDW".split()
    ),
    *(
        (name, {"corrected_weight_decay": True})
        for name in "Lamb Adopt LaProp NovoGrad NAdamW SGDW".split()
    ),
    ("AdEMAMix", {"cautious": True}),
    ("AdEMAMix", {"stable_adamw": True}),
    ("Yogi", {"adam_debias": True}),
    ("StableAdamW", {"decouple_lr": True}),
    ("Prodigy", {"slice_p": 2}),
    ("Shampoo", {"momentum": 0.5}),
    ("SOAP", {}),
    ("GaLore", LOW_RANK),
    ("AdafactorBigVision", {"caution": True}),
    ("AdafactorBigVision", {"corrected_weight_decay": True}),
    ("MoMo", {}),
    ("Kron", {}),
    ("BlockedShampoo", {}),
]


def started(cls, name, settings):
    shapes = MATRICES if name in MATRIX_METHODS else SHAPES
    return start(cls, required(name) | settings, shapes=shapes)


def ours(name, settings):
    return started(optimizer_class(name), name, settings | {"implementation": "single"})


def hand_over(source, target, **options):
    for p, q in zip(params_of(target), params_of(source), strict=True):
        p.detach().copy_(q)
    target.load_state_dict(copy.deepcopy(source.state_dict(**options)))
    return target


@pytest.mark.parametrize("name, settings", CONTINUED, ids=str)
def test_the_run_of_a_peer_goes_on(name, settings):
    theirs = advance(started(peer_class(name), name, settings), range(4))
    # The peer's groups hold all its settings but these.
    given = {k: x for k, x in settings.items() if k in ("maximize", "avg_conv_kernel")}
    first = advance(hand_over(theirs, ours(name, given)), range(4, 6))
    second = advance(hand_over(first, ours(name, given)), range(6, 8))
    assert_same_path(second, advance(theirs, range(4, 8)))


@pytest.mark.parametrize("name, settings", REFUSED, ids=str)
def test_a_run_that_we_would_not_follow_is_refused(name, settings):
    theirs = advance(started(peer_class(name), name, settings), range(3))
    target = ours(name, {})
    with pytest.raises(ValueError, match=f"does not fit {name}"):
        target.load_state_dict(theirs.state_dict())
    assert not target.state


@pytest.mark.parametrize(
    "dequantize", [False, pytest.param(True, marks=pytest.mark.wide)]
)
@pytest.mark.parametrize("name", [*SWITCHES, *MATRIX_METHODS])
def test_a_peer_continues_our_run_or_raises(name, dequantize):
    settings = {"matrix_eps": 1e-3} if name == "Shampoo" else {}
    source = advance(ours(name, settings), range(4))
    theirs = started(peer_class(name), name, settings)
    try:
        advance(hand_over(source, theirs, dequantize=dequantize), range(4, 8))
    except (KeyError, TypeError, ValueError, RuntimeError):
        assert not (dequantize and name in ("Lamb", "AdEMAMix", "Yogi"))
    else:
        assert_same_path(advance(source, range(4, 8)), theirs)


@pytest.mark.parametrize("name", ["Lamb", "Yogi"])
def test_a_peer_does_not_restart_the_count_of_plain_code(name):
    source = advance(started(build_plain_class(SPECS[name]), name, {}), range(2))
    theirs = started(peer_class(name), name, {})
    with pytest.raises(TypeError):
        advance(hand_over(source, theirs), range(2, 3))


@pytest.mark.parametrize(
    "name, settings, outside",
    [
        ("PlainRAdam", {"degenerated_to_sgd": False}, ["degenerated_to_sgd"]),
        ("RMSpropTF", {"centered": True, "momentum": 0.9}, []),
    ],
)
def test_the_layout_of_a_peer_that_is_not_installed_goes_on(name, settings, outside):
    """These count in ints, and have only their hyperparameters in their groups."""
    source = advance(ours(name, settings), range(2))
    target = hand_over(source, ours(name, {key: settings[key] for key in outside}))
    saved = copy.deepcopy(source.state_dict())
    for entry in saved["state"].values():
        entry["step"] = int(entry["step"])
    for group in saved["param_groups"]:
        for key in outside:
            del group[key]
    target.load_state_dict(saved)
    assert_same_path(advance(target, range(2, 8)), advance(source, range(2, 8)))


def test_prodigy_continues_from_weights_that_began_at_zero():
    pair = [
        cls([torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)])
        for cls in (peer_class("Prodigy"), optimizer_class("Prodigy"))
    ]
    hand_over(advance(pair[0], range(4)), pair[1])
    weights = [params_of(advance(each, range(4, 8))) for each in pair]
    torch.testing.assert_close(*weights, rtol=1e-9, atol=0)


def test_the_kahan_compensation_of_optimi_carries_on():
    theirs, target = (
        cls([torch.ones(64, dtype=torch.bfloat16)], lr=1e-4, weight_decay=0)
        for cls in (peer_class("StableAdamW"), optimizer_class("StableAdamW"))
    )
    take_steps(theirs, range(4))
    (p,), (q,) = params_of(hand_over(theirs, target)), params_of(theirs)
    assert torch.equal(target.state[p]["compensation"], theirs.state[q]["kahan_comp"])
    for each in (theirs, target):
        take_steps(each, range(4, 8))
    moved = p.float() - 1 + target.state[p]["compensation"]
    wanted = q.float() - 1 + theirs.state[q]["kahan_comp"]
    # The peer rounds to bfloat16 after each operation.
    assert (moved - wanted).norm() < 0.03 * wanted.norm()


def test_a_users_spec_declares_its_peer():
    @optimizer(peer=Peer(in_group={"step": "n"}, names={"m": "velocity"}, flat=("m",)))
    def Heavy(p, g, t, m=State("m"), *, lr=0.1):  # noqa: B008
        m = m + g / t
        p = p - lr * m

    p = torch.zeros(2, 2)
    heavy = Heavy.build()([p], implementation="single")
    groups = [{"params": [0], "lr": 1.0, "n": 3}]
    heavy.load_state_dict(
        {"state": {0: {"velocity": torch.ones(4)}}, "param_groups": groups}
    )
    p.grad = torch.ones(2, 2)
    heavy.step()
    assert torch.equal(p, torch.full((2, 2), -1.25))


@pytest.mark.parametrize(
    "fields",
    [{"flat": "s"}, {"in_group": ("k",)}, {"names": {"a": 1}}, {"only": {"a": []}}],
)
def test_a_malformed_declaration_is_refused(fields):
    with pytest.raises(SpecError, match=next(iter(fields))):
        Peer(**fields)
