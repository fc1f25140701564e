"""`@patch` and `.patched(...)`: placement, names and messages."""

import inspect

import pytest
import torch
from sympy import Max, Min

from optgen import State, patch
from optgen.checking.reference import Reference
from optgen.errors import SpecError
from optgen.language.reader import read_spec
from optgen.specs import MADGRAD, SGD, AdamW, cautious, clip_update, grams
from tests.support import SPECS, required

AtModuleLevel = AdamW.patched(grams)
BESIDE_THE_UPDATE = {
    "weight_decay": 0.0,
    "lambd": 0.0,
    "temperature": 0.0,
    "silent_sgd_phase": False,
}
"""Settings that turn off whatever else moves the weights, or holds them still."""


@patch(after="update")
def doubled(update):
    update = 2 * update


@patch(after="update")
def clamped(update, *, bound=1.0):
    update = Max(Min(update, bound), -bound)


@patch(after="update")
def zeroed(update):
    update = 0 * update


@patch(after="g")
def smoothed(g, average=State("smooth_grad"), *, smoothing=0.5):
    average = smoothing * average + (1 - smoothing) * g
    g = average


@patch(after="update")
def with_its_own_p(update):
    p = update
    update = p


@patch(after="update")
def clashing_hyperparameter(update, *, eps=1e-3):
    update = update + eps


@patch(after="update")
def clashing_state(update, m=State("other")):
    update = update + m


@patch(after="update")
def clashing_key(update, other=State("exp_avg")):
    update = update + other


@patch(after="direction")
def misplaced(g):
    g = 2 * g


@patch(after="update")
def misspelt(updat):
    updat = 2 * updat


def one_step(spec, **settings):
    p = torch.zeros(2)
    p.grad = torch.tensor([0.25, -4.0])
    optimizer = spec.build()([p], lr=1.0, implementation="single", **settings)
    optimizer.step()
    return (-p).tolist(), optimizer.state[p]


def message_of(spec):
    with pytest.raises(SpecError) as caught:
        spec.build()
    return str(caught.value)


def test_patches_run_in_order_whether_listed_or_chained():
    assert one_step(SGD.patched(doubled, clamped))[0] == [0.5, -1.0]
    assert one_step(SGD.patched(doubled).patched(clamped))[0] == [0.5, -1.0]
    assert one_step(SGD.patched(clamped, doubled))[0] == [0.5, -2.0]
    assert one_step(SGD)[0] == [0.25, -4.0]


def test_a_patch_adds_states_and_hyperparameters():
    spec = SGD.patched(doubled, smoothed)
    step, state = one_step(spec, smoothing=0.75)
    assert step == [0.125, -2.0]
    assert state["smooth_grad"].tolist() == [0.0625, -1.0]
    assert inspect.signature(spec.build()).parameters["smoothing"].default == 0.5


def test_the_other_names_of_a_patch_are_its_own():
    assert one_step(SGD.patched(with_its_own_p))[0] == [0.25, -4.0]


def test_a_variant_is_named_after_its_variable_or_by_name():
    local = AdamW.patched(cautious).patched(clip_update)
    given = AdamW.patched(grams, name="Chosen")
    assert (local.name, AtModuleLevel.name) == ("local", "AtModuleLevel")
    assert given.build().__name__ == "Chosen"
    unnamed = AdamW.patched(grams).name
    assert unnamed == "GramsAdamW"


@pytest.mark.parametrize(
    "wrong, words",
    [
        (clashing_hyperparameter, "`eps` clashes with a name of the base"),
        (clashing_state, "`m` clashes with a name of the base"),
        (misplaced, "goes after `direction`, which the base does not set"),
        (misspelt, "the base has no `updat`"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_mistake_gets_its_position_and_the_names_of_the_base(wrong, words):
    message = message_of(AdamW.patched(wrong))
    assert words in message
    assert "test_patching.py:" in message
    listed = message.partition("AdamW has: ")[2].splitlines()[0].split(", ")
    assert {"p", "g", "t", "m", "v", "lr", "eps", "update"} <= set(listed)


def test_a_state_key_of_the_base_is_refused():
    assert "'exp_avg' is taken" in message_of(AdamW.patched(clashing_key))


def test_a_spec_without_an_update_gives_its_reason():
    assert "`cautious` does not fit MADGRAD: it has no `update`" in message_of(
        MADGRAD.patched(cautious)
    )


@pytest.mark.parametrize(
    "name", [n for n, s in SPECS.items() if "update" not in s.conventions.unpatchable]
)
def test_update_is_all_that_a_spec_steps_against(name):
    inputs = read_spec(SPECS[name]).inputs

    def moves(spec):
        p = torch.ones(4, 4, dtype=torch.float64)
        reference = Reference(spec, [p], **required(name))
        group = reference.param_groups[0]
        group |= {key: off for key, off in BESIDE_THE_UPDATE.items() if key in group}
        if spec.conventions.methods:
            reference.call("train")
        for _ in range(3):
            p.grad = torch.randn_like(p)
            reference.step(
                **{x.key: 1.0 if x.is_scalar else [p.grad.abs()] for x in inputs}
            )
        return bool((p != 1).any())

    assert moves(SPECS[name])
    assert not moves(SPECS[name].patched(zeroed, name="Zeroed"))
