"""Clipping, skipping, averaging and lookahead, as a training loop meets them."""

import copy
import functools
import itertools
import math

import pytest
import torch
from torch.optim import swa_utils

import optgen.specs
from optgen.compiler import PLAIN_IMPLEMENTATIONS, build_plain_class
from optgen.optim import Combined
from tests.catalogue.peers import advance, assert_close, assert_same_path, load, start
from tests.support import (
    IMPLEMENTATIONS,
    WIDE,
    params_of,
    random_tensors,
    set_gradients,
    take_steps,
)

ADAM = {"lr": 1e-2, "betas": (0.9, 0.99), "weight_decay": 0.1}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
SECOND_GROUP = {"lr": 0.02}
SHAPES = [(70, 64), (7,), (3, 4, 2), (7,), ()]
ALL_FOUR = ("skip_nonfinite", "clip_global_norm", "lookahead", "ema")
ROUTES = [*IMPLEMENTATIONS, *(f"plain {name}" for name in PLAIN_IMPLEMENTATIONS)]
MEMORY = [
    (torch.bfloat16, {}),
    (torch.bfloat16, {"rounding": "kahan"}),
    (torch.bfloat16, {"rounding": "master"}),
    (torch.bfloat16, {"rounding": "stochastic", "state_dtype": "int8"}),
    (torch.float16, {"rounding": "kahan"}),
    (torch.float32, {"state_dtype": "bfloat16"}),
]


def every_route(test):
    """`make test` takes single, native and plain fused."""
    return pytest.mark.parametrize(
        "route",
        [
            pytest.param(route, marks=[pytest.mark.wide] if index % 3 else [])
            for index, route in enumerate(ROUTES)
        ],
    )(test)


def every_memory_setting(test):
    cases = [(route, *each) for route in IMPLEMENTATIONS for each in MEMORY]
    cases.append(("plain foreach", torch.float32, {}))
    return pytest.mark.one_in(5)(
        pytest.mark.parametrize("route, dtype, memory", cases, ids=str)(test)
    )


@functools.cache
def spec_of(base, patches):
    return getattr(optgen.specs, base).patched(
        *(getattr(optgen.specs, name) for name in patches)
    )


plain_class = functools.cache(lambda *key: build_plain_class(spec_of(*key)))


def patched(base, patches, route):
    plain, _, implementation = route.rpartition(" ")
    cls = plain_class(base, patches) if plain else spec_of(base, patches).build()
    return functools.partial(cls, implementation=implementation)


def all_four(route, dtype=torch.float32, order=ALL_FOUR, **keywords):
    params = random_tensors(SHAPES, dtype=dtype)
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.02}]
    settings = ADAM | {"lookahead_k": 2, "ema_decay": 0.9} | keywords
    return patched("AdamW", order, route)(groups, **settings)


def contents(optimizer):
    """A copy of the weights and of all that a checkpoint holds."""
    saved = optimizer.state_dict()
    states = {index: entry for index, entry in saved["state"].items() if entry}
    return copy.deepcopy(([params_of(optimizer), states], saved["param_groups"]))


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
    assert ours[1] == theirs[1]


def uneven_gradients():
    """Shrinks every third step's gradients, and takes one away from the next."""
    count = itertools.count()

    def edit(params):
        turn = next(count) % 3
        for p in params if turn == 1 else ():
            p.grad *= 0.01
        if turn == 2:
            params[1].grad = None

    return edit


@every_route
@pytest.mark.parametrize("maximize", [False, True])
def test_clipping_matches_torchs_and_leaves_the_gradients_alone(route, maximize):
    settings, edit = SGD | {"maximize": maximize}, uneven_gradients()
    clipped = []

    def edit_and_clip(params):
        edit(params)
        clipped.append(bool(torch.nn.utils.clip_grad_norm_(params, 3.0) > 3.0))

    theirs = start(torch.optim.SGD, settings, SECOND_GROUP)
    advance(theirs, before_step=edit_and_clip)
    assert set(clipped) == {False, True}
    cls = patched("SGD", ("clip_global_norm",), route)
    ours = start(cls, settings | {"max_grad_norm": 3.0}, SECOND_GROUP)
    assert_same_path(advance(ours, before_step=uneven_gradients()), theirs)

    set_gradients(ours, 0)
    grads = [p.grad.clone() for p in params_of(ours)]
    ours.step()
    assert all(map(torch.equal, grads, (p.grad for p in params_of(ours))))


@every_route
def test_all_four_match_their_oracles_in_one_loop(route):
    base = start(torch.optim.AdamW, ADAM, SECOND_GROUP)
    theirs = load("pytorch_optimizer.Lookahead")(base, k=3, alpha=0.3)
    model = torch.nn.ParameterList(map(torch.nn.Parameter, params_of(base)))
    average = swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)
    )
    average.update_parameters(model)
    more = {"lookahead_k": 3, "lookahead_alpha": 0.3, "ema_decay": 0.8}
    ours = start(patched("AdamW", ALL_FOUR, route), ADAM | more, SECOND_GROUP)

    def clip(params):
        torch.nn.utils.clip_grad_norm_(params, 1.0)

    def spoil(params):
        params[-1].grad[0] = math.nan

    for step in range(11):
        advance(theirs, [step], before_step=clip)
        average.update_parameters(model)
        if step % 4 == 0:
            advance(ours, [step], scheduled=False, before_step=spoil)
        advance(ours, [step])
    assert_same_path(ours, base)
    ours.eval()
    for p, q in zip(params_of(ours), average.parameters(), strict=True):
        assert_close(p, q)
    ours.train()
    assert_same_path(ours, base)


def assert_bad_steps_leave_no_trace(optimizer, twin):
    for step, bad in enumerate((math.nan, math.inf, -math.inf)):
        before = contents(optimizer)
        set_gradients(optimizer, 50)
        params_of(optimizer)[2 * step].grad.view(-1)[-1] = bad
        optimizer.step()
        assert_same_bits(contents(optimizer), before)
        for each in (optimizer, twin):
            take_steps(each, [step])
        assert_same_bits(contents(optimizer), contents(twin))


def orders():
    """Patches at different places commute, so only those at one place are exchanged."""
    first, second = map(itertools.permutations, (ALL_FOUR[:2], ALL_FOUR[2:]))
    every = [a + b for a, b in itertools.product(first, second)]
    return every if WIDE else [every[0], every[-1]]


@every_route
@pytest.mark.parametrize("order", orders(), ids="-".join)
def test_a_bad_step_leaves_no_trace_in_any_order(route, order):
    assert_bad_steps_leave_no_trace(*(all_four(route, order=order) for _ in range(2)))


@every_memory_setting
def test_a_bad_step_leaves_no_trace_in_little_memory(route, dtype, memory):
    twins = (all_four(route, dtype, **memory) for _ in range(2))
    assert_bad_steps_leave_no_trace(*twins)


@pytest.mark.wide
@every_route
@pytest.mark.parametrize("base", ["Prodigy", "Adafactor", "SOAP", "ASGD", "Lamb"])
def test_a_bad_step_leaves_shared_and_small_states_alone(base, route):
    cls = patched(base, ("skip_nonfinite",), route)
    assert_bad_steps_leave_no_trace(*(cls(random_tensors(SHAPES)) for _ in range(2)))


@every_route
def test_huge_finite_gradients_are_not_skipped(route):
    optimizer = all_four(route)
    for p in params_of(optimizer):
        p.grad = torch.full_like(p, 3e38)
    optimizer.step()
    assert all(optimizer.state[p]["step"] == 1 for p in params_of(optimizer))
    assert all(p.isfinite().all() for p in params_of(optimizer))


@every_memory_setting
def test_a_swap_there_and_back_changes_no_bit(route, dtype, memory):
    optimizer = all_four(route, dtype, **memory)
    take_steps(optimizer, range(3))
    before = contents(optimizer)
    averages = [optimizer.state[p]["ema"].clone() for p in params_of(optimizer)]
    for _ in range(2):
        optimizer.eval()
    spacing = torch.finfo(dtype).eps
    for p, average in zip(params_of(optimizer), averages, strict=True):
        torch.testing.assert_close(p.float(), average, rtol=spacing, atol=1e-7)
    for _ in range(2):
        optimizer.train()
    assert_same_bits(contents(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_plain_code_keeps_the_bits_that_narrow_weights_cannot_hold(dtype):
    plain, full = (all_four(x, dtype) for x in ("plain foreach", "single"))
    take_steps(plain, range(3))
    before = contents(plain)
    for _ in range(2):
        plain.eval()
    for p, saved in zip(params_of(full), params_of(plain), strict=True):
        p.copy_(saved)
    full.load_state_dict(plain.state_dict())
    plain.load_state_dict(full.state_dict())
    for each in (plain, full):
        each.train()
        torch.testing.assert_close(contents(each)[0], before[0], rtol=0, atol=0)


@pytest.mark.parametrize("route", ["single", "plain foreach"])
def test_bits_kept_for_one_weight_are_not_added_to_another(route):
    optimizer = all_four(route, torch.bfloat16)
    take_steps(optimizer, range(3))
    optimizer.eval()
    p = params_of(optimizer)[0].zero_()
    optimizer.train()
    assert not optimizer.state[p]["ema"].any()


@every_memory_setting
def test_an_average_of_narrow_weights_does_not_stall(route, dtype, memory):
    p = torch.ones(4096, dtype=dtype)
    optimizer = patched("AdamW", ALL_FOUR, route)([p], lr=0, lookahead_k=99, **memory)
    take_steps(optimizer, range(1))
    p.fill_(2)
    take_steps(optimizer, range(20))
    moved = optimizer.state[p]["ema"] - 1
    torch.testing.assert_close(moved, torch.full_like(moved, 1 - 0.999**20))


@every_memory_setting
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_checkpoint_resumes_from_either_mode(route, dtype, memory, mode):
    whole, stopped, resumed = (all_four(route, dtype, **memory) for _ in range(3))
    take_steps(whole, range(6))
    take_steps(stopped, range(3))
    getattr(stopped, mode)()
    for p, saved in zip(params_of(resumed), params_of(stopped), strict=True):
        p.copy_(saved)
    resumed.load_state_dict(copy.deepcopy(stopped.state_dict()))
    resumed.train()
    take_steps(resumed, range(3, 6))
    assert_same_bits(contents(resumed), contents(whole))


@every_route
@pytest.mark.parametrize("steps", [0, 2])
def test_a_step_in_eval_mode_is_refused(route, steps):
    optimizer = all_four(route)
    take_steps(optimizer, range(steps))
    optimizer.eval()
    before = contents(optimizer)
    with pytest.raises((ValueError, RuntimeError), match=r"call train\(\) before"):
        take_steps(optimizer, [2])
    assert_same_bits(contents(optimizer), before)


@every_route
def test_a_parameter_without_a_gradient_stands_still_and_is_swapped_too(route):
    optimizer = all_four(route)
    resting, frozen = params_of(optimizer)[1:3]
    origin = frozen.clone()
    for step in range(4):
        set_gradients(optimizer, step)
        frozen.grad = None
        if step == 0:
            optimizer.step()
            weights, average = resting.clone(), optimizer.state[resting]["ema"].clone()
        else:
            resting.grad = None
            optimizer.step()
    assert torch.equal(resting, weights)
    optimizer.eval()
    assert torch.equal(resting, average) and not torch.equal(average, weights)
    assert torch.equal(frozen, origin)


@every_route
def test_a_grad_scaler_changes_nothing(route):
    ours, theirs = all_four(route), all_four(route)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(4):
        set_gradients(ours, step)
        for p in params_of(ours):
            p.grad = scaler.scale(p.grad * (math.inf if step == 1 else 1))
        scaler.step(ours)
        scaler.update()
    take_steps(theirs, [0, 2, 3])
    assert scaler.get_scale() == 512
    torch.testing.assert_close(contents(ours)[0], contents(theirs)[0])


@pytest.mark.parametrize("name", ALL_FOUR[:2])
def test_a_sum_over_the_model_is_refused_where_it_would_see_a_part(name):
    a, b = (x.requires_grad_() for x in random_tensors([(2,), (2,)]))
    optimizer = patched("SGD", (name,), "single")([a])
    with pytest.raises(ValueError, match="whole model"):
        Combined(optimizer, torch.optim.SGD([b]))
    with pytest.raises((ValueError, RuntimeError), match="cannot step inside backward"):
        optimizer.step_in_backward()


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_grad_norm": 0},
        {"ema_decay": 1.5},
        {"lookahead_k": 0},
        {"lookahead_k": 2.5},
        {"lookahead_alpha": -0.1},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        all_four("single", **wrong)
