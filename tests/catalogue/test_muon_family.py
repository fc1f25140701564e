"""MuonAdamW and its relatives against their peers; blocks against matrices of their own."""

import functools
import sys

import pytest
import torch
from omegaconf import OmegaConf

from optgen.errors import SpecError
from tests.catalogue.peers import (
    advance,
    assert_close,
    assert_same_path,
    paired_states,
    peer_class,
    start,
)
from tests.catalogue.test_peer_checkpoints import hand_over
from tests.compiler.helpers import load
from tests.plain.support import plain_class
from tests.support import (
    IMPLEMENTATIONS,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    take_steps,
)

FAMILY = ("MuonAdamW", "NorMuon", "AdaMuon")
WIDE_ROUNDS = {"ns_dtype": "float32"}
"""At least float32, and so float64 here."""
SHAPES = ((6, 5), (7,), (4, 3, 2), (2, 9), (5, 1, 3, 3), (4, 9), (4,))
TABLE = ((3.0, -3.2, 1.2), (2.5, -2.0, 0.5), (1.5, -0.5, 0.0))


def peer_in_float64(name, monkeypatch):
    cls = peer_class(name)
    module = sys.modules[cls.__module__]
    for key, rounds in vars(module).copy().items():
        if key in ("zeropower_via_newtonschulz", "zero_power_via_newton_schulz_5"):
            wide = functools.partial(rounds, dtype=torch.float64)
            monkeypatch.setattr(module, key, wide)
    return cls


@pytest.mark.filterwarnings("ignore:adamw_lr is deprecated")
@pytest.mark.parametrize(
    ("settings", "second"),
    [
        ({}, {"lr": 0.01}),
        ({"adamw_lr": 3e-3, "weight_decay": 0.1, "nesterov": True}, {"lr": 0.01}),
        ({"fallback_lr_scale": 0.3, "adjust_lr_fn": None}, {"use_muon": False}),
        ({"ns_coefficients": "polar_express", "ns_steps": 9}, {"safety_factor": 1.01}),
        ({"ns_coefficients": "original"}, {"adjust_lr_fn": "original"}),
        ({"ns_coefficients": "polar_express_safer", "ns_steps": 8}, {"eps": 9.0}),
        ({"ns_coefficients": TABLE, "adjust_lr_fn": "rms_to_rms"}, {"ns_coefficients": TABLE[0]}),
    ],
)  # fmt: skip
def test_muon_adamw_matches_the_peer(settings, second, monkeypatch):
    peer = peer_in_float64("MuonAdamW", monkeypatch)
    theirs = advance(start(peer, settings, second, SHAPES))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | WIDE_ROUNDS | {"implementation": implementation}
        ours = advance(start(optimizer_class("MuonAdamW"), chosen, second, SHAPES))
        assert_same_path(ours, theirs, implementation)
        for mine, other in paired_states(ours, theirs):
            assert mine.keys() - {"step"} == other.keys() - {"step", "use_muon"}
            for key in mine.keys() - {"step"}:
                assert_close(mine[key], other[key], key)


def with_use_muon(cls, second=False):
    """These peers need the key in each group."""

    def made(groups, **settings):
        groups[0]["use_muon"], groups[1]["use_muon"] = True, second
        return cls(groups, **settings)

    return made


COUPLED = {"weight_decay": 0.1, "adamw_wd": 0.2, "weight_decouple": False}
DECOUPLED = {"weight_decay": 0.1, "adamw_wd": 0.2, "adamw_lr": 0.01, "lr": 0.05}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("NorMuon", {}),
        ("NorMuon", COUPLED | {"update_scale": "match_rms", "nesterov": False, "eps": 0.01}),
        ("NorMuon", DECOUPLED | {"use_adjusted_lr": True, "ns_coeffs": "polar_express"}),
        ("NorMuon", {"beta2": 0.5, "adamw_eps": 0.01, "ns_coeffs": TABLE, "maximize": True}),
        ("AdaMuon", {}),
        ("AdaMuon", COUPLED | {"use_adjusted_lr": False, "eps": 0.01, "maximize": True}),
        ("AdaMuon", DECOUPLED | {"betas": (0.5, 0.7), "ns_coeffs": "quintic", "ns_steps": 6}),
    ],
    ids=str,
)  # fmt: skip
def test_an_adaptive_muon_matches_the_peer(name, settings, monkeypatch):
    shapes = ((6, 5), (4, 3, 2), (4, 9), (4, 9), (7,), (4,))
    peer = with_use_muon(peer_in_float64(name, monkeypatch))
    theirs = advance(start(peer, settings | {"foreach": False}, None, shapes))
    for implementation in IMPLEMENTATIONS:
        chosen = settings | WIDE_ROUNDS | {"implementation": implementation}
        ours = advance(start(optimizer_class(name), chosen, None, shapes))
        assert_same_path(ours, theirs, implementation)
        for mine, other in paired_states(ours, theirs):
            assert mine.keys() - {"step"} == other.keys()
            for key in other:
                assert_close(mine[key], other[key], key)


@pytest.mark.parametrize(
    ("name", "class_of"),
    [
        ("NorMuon", optimizer_class),
        ("AdaMuon", optimizer_class),
        pytest.param("NorMuon", plain_class, marks=pytest.mark.wide),
    ],
)
def test_a_group_for_adamw_keeps_its_own_keys(name, class_of, monkeypatch):
    own = {"lr": 1e-3, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3}
    peer, shapes = peer_in_float64(name, monkeypatch), ((6, 5), (4, 9), (4, 9), (7,))
    theirs = advance(start(with_use_muon(peer), {"foreach": False}, own, shapes))
    ours = advance(start(with_use_muon(class_of(name)), WIDE_ROUNDS, own, shapes))
    assert_same_path(ours, theirs)


@pytest.mark.parametrize("class_of", [optimizer_class, plain_class])
def test_muon_has_the_key_batch_dims_only_where_it_is_set(class_of):
    matrix, stack = random_tensors([(6, 5), (2, 6, 5)])
    ours = class_of("Muon")([matrix])
    assert ours.defaults.keys() == torch.optim.Muon([matrix]).defaults.keys()
    ours.add_param_group({"params": [stack], "batch_dims": 1})
    stack.copy_(matrix)
    matrix.grad, stack.grad = matrix.clone(), stack.clone()
    ours.step()
    torch.testing.assert_close(stack, matrix.expand_as(stack))


def test_muon_is_inspected_without_the_key_batch_dims():
    (p,) = random_tensors([(6, 5)])
    p.grad = torch.full_like(p, torch.nan)
    (row,) = make("Muon", [p]).inspect().rows
    assert row.nonfinite.kind == "gradient"


@pytest.mark.parametrize("name", FAMILY[1:])
def test_the_run_of_an_adaptive_peer_goes_on_only_without_adamw(name, monkeypatch):
    peer, shapes = peer_in_float64(name, monkeypatch), ((6, 5), (4, 9), (4, 3, 2))
    ours = start(optimizer_class(name), WIDE_ROUNDS, None, shapes)
    mixed = advance(start(with_use_muon(peer), {}, None, shapes), range(1))
    with pytest.raises(ValueError, match="use_muon=False"):
        ours.load_state_dict(mixed.state_dict())
    theirs = start(with_use_muon(peer, True), {"foreach": False}, None, shapes)
    advance(theirs, range(2))
    hand_over(theirs, ours)
    for group in ours.param_groups:
        group |= WIDE_ROUNDS
    assert_same_path(advance(ours, range(2, 4)), advance(theirs, range(2, 4)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("shape", "keys", "heights"),
    [
        ((12, 5), {"split": 3}, [4] * 3),
        ((17, 3, 2), {"split": (9, 4, 4)}, [9, 4, 4]),
        ((3, 7, 4), {"batch_dims": 1}, [7] * 3),
        ((2, 2, 11, 6), {"batch_dims": 2, "split": (4, 7)}, [4, 7] * 4),
    ],
)
@pytest.mark.parametrize("name", FAMILY)
def test_each_block_steps_as_a_matrix_would(name, shape, keys, heights, implementation):
    def cut(x):
        return [y.clone() for y in x.reshape(sum(heights), -1).split(heights)]

    settings = WIDE_ROUNDS | {"implementation": implementation, "weight_decay": 0.1}
    wholes = random_tensors([shape] * 2, dtype=torch.float64)
    parts = [part for whole in wholes for part in cut(whole)]
    together = make(name, [{"params": wholes, **keys}], **settings)
    apart = make(name, parts, **settings)
    for step in range(3):
        take_steps(together, [step])
        grads = (grad for whole in wholes for grad in cut(whole.grad))
        for part, grad in zip(parts, grads, strict=True):
            part.grad = grad
        apart.step()
    assert_close(torch.stack(wholes), torch.cat(parts))


@pytest.mark.parametrize("steps", range(7))
def test_the_gram_form_is_the_same_polynomial(steps):
    cls = optimizer_class("MuonAdamW")
    settings = WIDE_ROUNDS | {"ns_steps": steps, "ns_coefficients": "polar_express"}
    runs = [start(cls, settings | {"ns_gram": x}, None, SHAPES) for x in (True, False)]
    assert_same_path(*(advance(run, range(2)) for run in runs))


@pytest.mark.parametrize(
    "settings",
    [{}, {"ns_dtype": "float16"}, {"ns_dtype": "float16", "ns_gram": True}],
    ids=str,
)
def test_narrow_rounds_stay_near_wide_ones(settings):
    def update(**keywords):
        p = torch.zeros(16, 64)
        p.grad = 1e6 * random_tensors([p.shape])[0]  # Beyond the range of float16.
        make("MuonAdamW", [p], lr=1.0, **keywords).step()
        return p

    narrow, wide = update(**settings), update(**WIDE_ROUNDS)
    assert 1e-5 < (narrow - wide).norm() / wide.norm() < 0.05


def test_a_scheduler_scales_the_adamw_part():
    ours, theirs = (random_tensors([(5,)], dtype=torch.float64) for _ in range(2))
    for optimizer in (
        make("MuonAdamW", ours, lr=0.02, adamw_lr=1e-3, weight_decay=0.1),
        torch.optim.AdamW(theirs, 1e-3, (0.9, 0.95), eps=1e-7, weight_decay=0.1),
    ):
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
        for step in range(4):
            take_steps(optimizer, [step])
            warm_up.step()
    assert_close(*ours, *theirs)


@pytest.mark.parametrize("coefficients", [TABLE, TABLE[0]])
def test_a_configuration_file_may_give_lists(coefficients):
    settings = {"ns_coefficients": coefficients, "split": (5, 4), "betas": (0.8, 0.9)}
    configured = OmegaConf.create(settings)
    results = []
    for keywords in (settings, dict(configured), OmegaConf.to_container(configured)):
        optimizer = make("MuonAdamW", random_tensors([(9, 6), (9,)]), **keywords)
        take_steps(optimizer, range(2))
        results.append(params_of(optimizer))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ns_coefficients": "polar"}, "polar_express"),
        ({"ns_coefficients": (3.0, -4.0)}, "such rows"),
        ({"ns_coefficients": (TABLE[0], (1.5, -0.5))}, "such rows"),
        ({"ns_coefficients": ()}, "such rows"),
        ({"ns_coefficients": 3.0}, "such rows"),
        ({"ns_gram": True}, "unstable in bfloat16"),
        ({"adamw_lr": 1e-3, "lr": 0.0}, "start above 0"),
        ({"use_muon": True, "batch_dims": 1}, "needs matrices"),
    ],
)
def test_bad_settings_are_refused_by_the_constructor(settings, words):
    with pytest.raises(ValueError, match=words):
        make("MuonAdamW", [torch.ones(8, 4)], **settings)


@pytest.mark.parametrize("split", [3, 0, 1.6, (4, 3), (8, 0), ()], ids=str)
def test_a_split_that_does_not_fit_changes_nothing(split):
    p = torch.ones(8, 4)
    optimizer = make("MuonAdamW", [p])
    optimizer.param_groups[0]["split"] = split
    with pytest.raises((ValueError, RuntimeError), match="rows do not make"):
        take_steps(optimizer, [0])
    assert (p == 1).all() and not optimizer.state[p]


@pytest.mark.parametrize(
    "aliases", [({},), ({"kind": 1}, {}), ({}, {"rate": "speed"}), ({}, {"rate": 1})]
)
def test_group_aliases_name_hyperparameters(aliases, tmp_path):
    text = f"""
    @optimizer(group_aliases={aliases})
    def Trial(p, g, t, *, lr=0.1):
        p = p - lr * g
    """
    with pytest.raises(SpecError, match="`group_aliases` takes two dicts"):
        load(tmp_path, text).build()


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        '"quintic", 4, dtype="float32", gram=True',
        '(1.5, -0.5, 0.0), 9, dtype="float16"',
    ],
)
def test_a_spec_may_call_newton_schulz_with_constants(arguments, tmp_path):
    text = f"""
    from optgen.specs.orthogonalization import newton_schulz

    @optimizer
    def Trial(p, g, t):
        p = newton_schulz(g, False, {arguments})
    """
    p, p.grad = random_tensors([(4, 12)] * 2)
    load(tmp_path, text).build()([p], implementation="foreach").step()
    left, _, right = torch.linalg.svd(p.grad, full_matrices=False)
    assert torch.linalg.matrix_norm(p - left @ right, 2) < 0.4
