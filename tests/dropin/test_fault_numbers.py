"""Faults in the arithmetic that hand-written optimizers have had, with the right values."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tests.dropin.cases import (
    TORCH_NAMES,
    WITH_LARGE,
    Pair,
    assert_alike,
    assert_unchanged,
    busy_settings,
    each_implementation,
    fresh,
    snapshot,
    specs_where,
    stands_alone,
    stepped,
    sweep,
)
from tests.support import fed_step, make, params_of, set_gradients, take_steps

TOGETHER = {
    "Adam": dict(amsgrad=True, maximize=True, weight_decay=0.1),
    "RMSprop": dict(centered=True, momentum=0.9, maximize=True, weight_decay=0.1),
}


@each_implementation
@pytest.mark.parametrize("name", TOGETHER)
def test_options_work_together(name, implementation):
    pair = Pair(
        name, implementation, WITH_LARGE, torch.float32, lr=1e-3, **TOGETHER[name]
    )
    pair.step(4)
    pair.check()


@each_implementation
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_decay_comes_before_the_update(name, implementation):
    for p, _ in stepped(name, implementation, 1.0, [1.0], lr=0.5, weight_decay=0.5):
        assert_close(p, torch.full_like(p, 0.25))


@each_implementation
def test_lion_takes_the_sign_of_the_float32_blend(implementation):
    m = torch.linspace(0.5, 2, 70000).bfloat16()
    p = torch.zeros_like(m)
    optimizer = make("Lion", [p], lr=1.0, implementation=implementation)
    optimizer.state[p]["exp_avg"] = m.clone()
    p.grad = (-9 * m.float()).bfloat16()
    optimizer.step()
    blend = 0.9 * m.double() + 0.1 * p.grad.double()
    clear = blend.abs() > 1e-6  # Else float32's own rounding decides.
    assert clear.sum() > 30000
    assert torch.equal(p[clear].double(), -blend[clear].sign())


@sweep(TORCH_NAMES, 1)
def test_each_parameter_counts_its_own_steps_as_in_torch(
    name, implementation, float64_scalars
):
    pair = Pair(name, implementation, [(4, 6), (5, 5), (4, 6)], **busy_settings(name))
    for without in ([0], [0, 1], [], [2], [0, 1, 2], [1], [], []):
        pair.step(without=without)
        pair.check()


@sweep(specs_where(stands_alone))
def test_a_parameter_steps_as_it_would_alone(name, implementation):
    optimizer = fresh(name, implementation, [(4, 6)] * 3, **busy_settings(name))
    twins = copy.deepcopy(params_of(optimizer))
    # Random numbers follow the position, so parameters with no gradient hold its place.
    alone = [
        make(
            name,
            [*copy.deepcopy(twins[:index]), p],
            implementation=implementation,
            **busy_settings(name),
        )
        for index, p in enumerate(twins)
    ]
    for step in range(8):
        set_gradients(optimizer, step)
        for index, (p, twin) in enumerate(
            zip(params_of(optimizer), twins, strict=True)
        ):
            twin.grad = p.grad = p.grad if (step + 1) % (index + 2) else None
        for each in (optimizer, *alone):
            fed_step(each)
    assert_close(snapshot(optimizer), [snapshot(each)[-1] for each in alone])


@sweep(turn=1)
def test_a_step_with_no_gradient_does_nothing(name, implementation):
    optimizer = fresh(name, implementation)
    for _ in range(2):
        optimizer.zero_grad()
        before, entries = snapshot(optimizer), len(optimizer.state)
        groups = copy.deepcopy(optimizer.state_dict()["param_groups"])
        assert optimizer.step() is None
        assert_unchanged(optimizer, before)
        assert len(optimizer.state) == entries
        assert optimizer.state_dict()["param_groups"] == groups
        take_steps(optimizer, range(2))


@each_implementation
@pytest.mark.parametrize("gradients, moment", [([0.0], 0.0), ([0.0, 1.0], 0.1)])
def test_adamw_at_a_rate_of_zero(implementation, gradients, moment):
    for p, state in stepped("AdamW", implementation, 1.0, gradients, lr=0):
        assert p.eq(1).all()
        assert_close(state["exp_avg"], torch.full_like(p, moment))


@sweep(turn=2)
def test_nothing_divides_by_the_rate(name, implementation):
    optimizer = fresh(name, implementation, dtype=torch.float32)
    optimizer.param_groups[0]["lr"] = 0.0
    start = copy.deepcopy(params_of(optimizer))
    for factor in (0, 1):
        set_gradients(optimizer, 0)
        for p in params_of(optimizer):
            p.grad = p.grad * factor
        fed_step(optimizer)
        if not factor:  # With a gradient, Rprop and MADGRAD have a least rate.
            assert_close(params_of(optimizer), start)
        assert all(p.isfinite().all() for p in params_of(optimizer))
        assert_alike(optimizer, optimizer, 0)  # A NaN differs from itself.


@each_implementation
def test_scalars_are_not_computed_in_float32(implementation):
    betas = (0.9, 0.9999)
    for p, state in stepped("AdamW", implementation, 1.0, [100.0], betas=betas):
        assert_close(state["exp_avg_sq"], torch.ones_like(p), rtol=1e-6, atol=0)
    for capturable in (False, True):
        pair = Pair(
            "RAdam", implementation, WITH_LARGE, torch.float32,
            lr=0.1, betas=betas, capturable=capturable,
        )  # fmt: skip
        pair.step(8)
        pair.check()


@each_implementation
@pytest.mark.parametrize("gradient, right", [(0.0, 0.75), (1e-4, 0.25)])
def test_eps_does_not_round_to_zero_in_float16(implementation, gradient, right):
    settings = dict(lr=0.5, weight_decay=0.5, dtype=torch.float16)
    for p, _ in stepped("AdamW", implementation, 1.0, [gradient], **settings):
        assert p.eq(right).all()


@sweep(turn=3)
@pytest.mark.parametrize("size", [0.0, 1e-4])
def test_small_float16_gradients_give_no_nan(name, implementation, size):
    optimizer = fresh(name, implementation, dtype=torch.float16)
    set_gradients(optimizer, 0)
    for p in params_of(optimizer):
        p.grad = p.grad * size
    fed_step(optimizer)
    assert all(p.isfinite().all() for p in params_of(optimizer))
    assert_alike(optimizer, optimizer, 0)


@sweep(specs_where(lambda rule: rule.reach == "element"))
def test_bfloat16_is_rounded_once(name, implementation):
    settings = busy_settings(name) | {"lr": 0.05}
    narrow = fresh(name, implementation, WITH_LARGE, torch.bfloat16, **settings)
    take_steps(narrow, [1])  # A state's first value is rounded too.
    wide = [p.detach().double() for p in params_of(narrow)]
    exact = make(name, wide, implementation="single", **settings)
    exact.load_state_dict(narrow.state_dict())
    set_gradients(narrow, 0)
    for p, q in zip(params_of(narrow), wide, strict=True):
        q.grad = p.grad.double()
    fed_step(narrow)
    fed_step(exact)
    for p, q in zip(params_of(narrow), wide, strict=True):
        # Within float32's error of a tie, either neighbour is the nearest.
        least = (q.bfloat16().double() - q).abs()
        near = (p.double() - q).abs() <= least + 1e-6 * (1 + q.abs())
        if name == "Signum":  # Within that error of 0, either sign is right.
            near |= exact.state[q]["momentum_buffer"].abs() < 1e-7
        assert near.all()


def test_adafactor_takes_each_parameters_own_eps():
    narrow, wide = torch.ones(3, dtype=torch.bfloat16), torch.ones(3)
    narrow.grad, wide.grad = torch.ones_like(narrow), torch.full_like(wide, 1e-4)
    make("Adafactor", [narrow, wide], lr=0.5).step()
    assert_close(wide, torch.full_like(wide, 0.5))


@each_implementation
def test_muon_does_not_normalise_its_own_buffer(implementation):
    settings = dict(momentum=0.5, nesterov=False, dtype=torch.bfloat16, shapes=[(4, 6)])
    for _, state in stepped("Muon", implementation, 1.0, [8.0], **settings):
        assert state["momentum_buffer"].eq(4).all()
