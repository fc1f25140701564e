"""Whatever users do to torch's optimizer between steps has the same effect on ours."""

import copy
import random

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.dropin.cases import (
    TORCH_NAMES,
    Pair,
    assert_alike,
    assert_unchanged,
    busy_settings,
    each_implementation,
    fresh,
    snapshot,
    sweep,
)
from tests.dropin.edits import EDITS
from tests.support import (
    IMPLEMENTATIONS,
    WIDE,
    make,
    params_of,
    random_tensors,
    set_gradients,
    take_steps,
)

SHAPES = [(4, 6), (7,), (5, 5), (4, 6)]


@each_implementation
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_acts_as_on_torchs(edit, implementation):
    pair = Pair("AdamW", implementation, SHAPES, lr=0.1)
    pair.step(3)
    for optimizer in pair:
        EDITS[edit](optimizer, params_of(optimizer)[0])
    pair.step(2)
    pair.check()


@sweep(turn=3)
def test_no_cache_outlives_an_edit(name, implementation):
    optimizer = fresh(name, implementation, SHAPES, lr=1e-3)
    take_steps(optimizer, range(2))
    edits = random.Random(name).sample(list(EDITS.values()), len(EDITS) if WIDE else 5)
    for step, edit in enumerate(edits, 1):
        edit(optimizer, params_of(optimizer)[0])
        new = copy.deepcopy(optimizer)  # It has no cache.
        for each in (optimizer, new):
            take_steps(each, [2 * step])
        assert_alike(optimizer, new, 1e-12)
        take_steps(optimizer, [2 * step + 1])


@each_implementation
def test_a_model_cast_in_mid_run(implementation):
    pair = Pair("AdamW", implementation, SHAPES, torch.float32)
    pair.step(2)
    for p in params_of(pair.ours):
        p.grad, p.data = None, p.data.double()
    pair.step(2)
    pair.check()


@each_implementation
@pytest.mark.parametrize(
    "state, message",
    [
        (torch.zeros(3), r"'exp_avg' has shape \(3,\)"),
        (torch.zeros(4, 6, device="meta"), "'exp_avg' is on meta"),
        (torch.zeros(4, 6, dtype=torch.int64), "'exp_avg' is torch.int64"),
        ("zeros", "'exp_avg' is a str"),
    ],
)
def test_a_state_that_does_not_fit_stops_the_whole_step(implementation, state, message):
    optimizer = fresh("AdamW", implementation, SHAPES)
    take_steps(optimizer, range(2))
    before, entry = snapshot(optimizer), optimizer.state[params_of(optimizer)[-1]]
    kept, entry["exp_avg"] = entry["exp_avg"], state
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    entry["exp_avg"] = kept
    assert_unchanged(optimizer, before)


class BesideTorch(RuleBasedStateMachine):
    """Does the same things to ours and to torch's."""

    # Muon's bfloat16 errors would add up, and hide those that are looked for here.
    @initialize(
        name=st.sampled_from([name for name in TORCH_NAMES if name != "Muon"]),
        implementation=st.sampled_from(IMPLEMENTATIONS),
        busy=st.booleans(),
    )
    def start(self, name, implementation, busy):
        self.settings = busy_settings(name) if busy else {}
        self.pair = Pair(name, implementation, SHAPES, **self.settings)
        self.pair.step(2)

    @rule(without=st.sets(st.integers(0, 3), max_size=4), times=st.integers(1, 2))
    def step(self, without, times):
        self.pair.step(times, without)

    @rule(edit=st.sampled_from(list(EDITS)), index=st.integers(0, 3))
    def edit(self, edit, index):
        for optimizer in self.pair:
            EDITS[edit](optimizer, params_of(optimizer)[index])
        self.pair.step(2)

    @rule(factor=st.sampled_from([0.5, 2.0]), as_tensor=st.booleans())
    def schedule(self, factor, as_tensor):
        for optimizer in self.pair:
            rate = float(optimizer.param_groups[-1]["lr"]) * factor
            optimizer.param_groups[-1]["lr"] = torch.tensor(rate) if as_tensor else rate
        self.pair.step()

    @precondition(lambda self: self.pair.name == "SGD")
    @rule(momentum=st.sampled_from([0, 0.9]))
    def turn_momentum(self, momentum):
        for optimizer in self.pair:
            optimizer.param_groups[0].update(momentum=momentum, nesterov=False)
        self.pair.step()

    @rule(rate=st.sampled_from([0.01, 0.1]))
    def add_a_group(self, rate):
        for optimizer in self.pair:
            params = random_tensors([(3, 2)], dtype=torch.float64)
            optimizer.add_param_group({"params": params, "lr": rate})

    @rule()
    def step_on_zeroed_gradients(self):
        for optimizer in self.pair:
            set_gradients(optimizer, 0)
            optimizer.zero_grad(set_to_none=False)
            optimizer.step(closure=lambda: None)

    @rule()
    def exchange_checkpoints(self):
        saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in self.pair]
        for optimizer, other in zip(self.pair, reversed(saved), strict=True):
            optimizer.load_state_dict(other)

    @rule(implementation=st.sampled_from(IMPLEMENTATIONS))
    def resume_in(self, implementation):
        old = self.pair.ours
        # torch's constructor refuses a parameter in two groups, which an edit can make.
        groups = [{"params": [torch.zeros(2, 2)]} for _ in old.param_groups]
        self.pair.ours = make(
            self.pair.name, groups, implementation=implementation, **self.settings
        )
        for group, source in zip(
            self.pair.ours.param_groups, old.param_groups, strict=True
        ):
            group["params"] = list(source["params"])
        self.pair.ours.load_state_dict(old.state_dict())

    @rule()
    def deep_copy(self):
        self.pair.ours = copy.deepcopy(self.pair.ours)

    @invariant()
    def agrees(self):
        self.pair.check()


def test_random_sequences_beside_torch(float64_scalars):
    limits = settings(
        max_examples=400 if WIDE else 40,
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(BesideTorch), settings=limits)
