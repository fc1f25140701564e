"""The shipped patches: each against its oracle, and each on every spec."""

import functools
import itertools

import pytest
import torch

import optgen.specs
from optgen.checking.hazards import hazards
from optgen.compiler import PLAIN_IMPLEMENTATIONS, build_plain_class
from optgen.errors import SpecError
from optgen.language.declarations import Patch
from optgen.language.reader import read_spec
from tests.agreement import disagreement
from tests.catalogue.peers import (
    advance,
    assert_same_path,
    load,
    start,
    timm_module,
)
from tests.support import IMPLEMENTATIONS, SPECS, WIDE, required, take_steps

PATCHES = {
    name: value
    for name in optgen.specs.__all__
    if isinstance(value := getattr(optgen.specs, name), Patch)
}
ADAM = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
SECOND_GROUP = {"lr": 0.02}


@functools.cache
def patched(base, patch):
    return SPECS[base].patched(PATCHES[patch])


def classes(spec):
    """Each with its implementations. Plain code joins in the wide run."""
    yield spec.build(), IMPLEMENTATIONS
    if WIDE:
        yield build_plain_class(spec), PLAIN_IMPLEMENTATIONS


def assert_matches(spec, settings, theirs):
    for cls, implementations in classes(spec):
        for name in implementations:
            ours = start(cls, settings | {"implementation": name}, SECOND_GROUP)
            assert_same_path(advance(ours), theirs, name)


@pytest.mark.parametrize("settings", [{}, ADAM | {"amsgrad": True}])
def test_cautious_adamw_matches_timm(settings):
    peer = start(
        load("timm.optim.AdamWLegacy"), settings | {"caution": True}, SECOND_GROUP
    )
    assert_matches(SPECS["CautiousAdamW"], settings, advance(peer))


@pytest.mark.parametrize(
    "patch, oracle, common, ours, theirs",
    [
        ("grams", "pytorch_optimizer.Grams", {}, {}, {}),
        (
            "trust_ratio",
            "timm.optim.Lamb",
            {"weight_decay": 0},
            {},
            {"always_adapt": True, "max_grad_norm": None},
        ),
        (
            "clip_update",
            "timm.optim.AdamWLegacy",
            {"betas": (0.0, 0.99)},
            {"update_threshold": 0.9},
            {"clipping_threshold": 0.9},
        ),
        (
            "cautious_weight_decay",
            "heavyball.AdamW",
            {"eps": 1e-30},
            {},
            {"cautious_weight_decay": True, "storage_dtype": "float64"},
        ),
        (
            "corrected_decay",
            "timm.optim.AdamWLegacy",
            {},
            {},
            {"corrected_weight_decay": True},
        ),
        (
            "hyperball",
            "heavyball.HyperBallAdamW",
            # That class keeps no momentum, whatever its first beta.
            {"eps": 1e-30, "betas": (0.0, 0.99)},
            {},
            {"storage_dtype": "float64"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_patch_on_the_update_matches_its_oracle(patch, oracle, common, ours, theirs):
    peer = advance(start(load(oracle), ADAM | common | theirs, SECOND_GROUP))
    assert_matches(patched("AdamW", patch), ADAM | common | ours, peer)


def clip_units(params):
    timm_module("utils.agc").adaptive_clip_grad(params, clip_factor=1.4)


def centralize_units(params):
    for p in params:
        load("pytorch_optimizer.centralize_gradient")(p.grad)


def orthogonalize(params):
    load("pytorch_optimizer.OrthoGrad")(torch.optim.SGD(params, lr=0)).step()


@pytest.mark.parametrize(
    "patch, oracle, ours",
    [
        ("agc", clip_units, {"agc_clip": 1.4}),
        ("centralize", centralize_units, {}),
        ("orthograd", orthogonalize, {}),
    ],
    ids=["agc", "centralize", "orthograd"],
)
def test_a_patch_on_the_gradient_matches_its_oracle_and_precedes_decay(
    patch, oracle, ours
):
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    peer = advance(start(torch.optim.SGD, settings, SECOND_GROUP), before_step=oracle)
    assert_matches(patched("SGD", patch), settings | ours, peer)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_orthograd_does_not_scale_rounding_error_up(dtype):
    params = [torch.randn(size, dtype=dtype) for size in [1] * 20 + [5] * 20]
    origins = [p.clone() for p in params]
    for p in params:
        p.grad = 0.3 * p
    patched("SGD", "orthograd").build()(params, lr=1.0).step()
    assert all(map(torch.equal, params, origins))


@pytest.mark.parametrize("patch", ["ema", "lookahead", "hyperball"])
def test_a_patch_starts_from_the_weights_before_the_first_step(patch):
    """Adagrad allocates its own states in the constructor."""
    p, kept = torch.ones(2, 2), {"ema": "ema", "lookahead": "slow_params"}
    cls = patched("Adagrad", patch).build()
    optimizer = cls([p], lr=0.0, implementation="single")
    p.grad = p.fill_(5).clone()
    optimizer.step()
    assert (p == 5).all()
    assert patch not in kept or (optimizer.state[p][kept[patch]] == 5).all()


@pytest.mark.parametrize("rounding", ["nearest", "master"])
def test_hyperball_holds_narrow_weights_to_their_first_norm(rounding):
    p = torch.randn(64, 64).bfloat16()
    origin = p.float()
    cls = patched("AdamW", "hyperball").build()
    optimizer = cls([p], lr=0.05, rounding=rounding, implementation="foreach")
    take_steps(optimizer, range(20))
    assert (p - origin).norm() > 0.2 * origin.norm()
    torch.testing.assert_close(p.float().norm(), origin.norm(), rtol=2**-9, atol=0)


def test_corrected_decay_keeps_its_peak_rate_through_a_checkpoint():
    p, cls = torch.ones(1), patched("SGD", "corrected_decay").build()
    saved = cls([p], lr=0.5, weight_decay=1.0)
    saved.param_groups[0]["lr"] = 0.25
    resumed = cls([p], lr=0.25, implementation="single")
    resumed.load_state_dict(saved.state_dict())
    p.grad = torch.zeros(1)
    resumed.step()
    assert p.item() == 1 - 0.25**2 / 0.5


def test_two_patches_cannot_both_take_over_the_decay():
    with pytest.raises(SpecError, match="`corrected_decay` has replaced already"):
        patched("AdamW", "corrected_decay").patched(PATCHES["hyperball"]).build()


@pytest.mark.parametrize("name", ["ema", "lookahead"])
def test_hyperball_is_refused_after_a_patch_whose_weights_it_would_discard(name):
    with pytest.raises(SpecError, match=f"`{name}` works on; give `hyperball` first"):
        read_spec(patched("AdamW", name).patched(PATCHES["hyperball"]))
    allowed = SPECS["AdamW"].patched(
        *(PATCHES[each] for each in ("cautious", "hyperball", name))
    )
    assert "init_norm" in [state.key for state in read_spec(allowed).stored]


@pytest.mark.parametrize("patch", PATCHES)
def test_no_ordinary_input_gives_nan(patch):
    assert list(hazards(patched("AdamW", patch).build(), [{}])) == []


def refusal(base, patch):
    try:
        read_spec(patched(base, patch))
    except SpecError as error:
        return str(error)
    return None


@pytest.mark.parametrize("base", SPECS)
@pytest.mark.one_in(2)
def test_every_patch_fits_or_says_why_not(base):
    spec = SPECS[base]
    arguments = {h.name for h in read_spec(spec).hyperparameters}
    for name, patch in PATCHES.items():
        touched = (name, patch.after, *patch.replaces)
        reasons = [spec.conventions.unpatchable.get(each) for each in touched]
        if name in [p.name for p in spec.patches]:
            reasons.append("clashes with a name of the base")
        if not arguments >= set(patch.replaces):
            reasons.append(f"base has no `{patch.replaces[0]}`")
        reason, message = next(filter(None, reasons), None), refusal(base, name)
        assert (reason in (message or "")) if reason else message is None, (
            name,
            message,
        )


def pairs():
    """In CI every patch meets one base or more, and each third base one patch."""
    if WIDE:
        return list(itertools.product(SPECS, PATCHES))
    return list(zip(list(SPECS)[::3], itertools.cycle(PATCHES)))


@pytest.mark.parametrize("base, patch", [p for p in pairs() if not refusal(*p)])
@pytest.mark.one_in(2)
def test_a_patched_spec_agrees_with_the_reference_or_is_refused(base, patch):
    spec, settings = patched(base, patch), required(base)
    if spec.conventions.sparse == "only" and patch in ("agc", "centralize"):
        with pytest.raises(
            SpecError, match="sees only the rows that a gradient touches"
        ):
            spec.build()
        return
    if any(h.name == "weight_decay" for h in read_spec(spec).hyperparameters):
        settings = settings | {"weight_decay": 0.1}
    if patch == "lookahead":
        settings = settings | {"lookahead_k": 2}
    shapes = ((6, 6), (7,), (3, 4, 2), (), (5, 5))
    for cls, implementations in classes(spec):
        variants = {name: {"implementation": name} for name in implementations}
        found = disagreement(spec, cls, settings, variants, shapes=shapes, steps=3)
        assert all(finding.agrees for finding in found.values()), found
