"""No format ruins a run: the sweep, the states that it widens, and verify's warning."""

import copy
import itertools
from typing import get_args

import pytest
import torch
from sympy import Abs, Max, sign, sqrt

from optgen import State, optimizer
from optgen.checking.precision import Format, Gradients, Trial, recorded, shortfalls
from optgen.checking.search import Request
from optgen.checking.verification import verify
from optgen.compiler import analyse, build_plain_class
from optgen.runtime.core.keywords import Rounding
from tests.support import (
    IMPLEMENTATIONS,
    SPECS,
    make,
    optimizer_class,
    random_tensors,
    required,
    take_steps,
)

F32, BF16, F16, INT8 = torch.float32, torch.bfloat16, torch.float16, torch.int8
FORMATS = [
    Format(*each)
    for each in itertools.product(
        (F32, BF16, F16), get_args(Rounding), (None, F32, BF16, F16, INT8)
    )
]
CENTERED = {"centered": True, "alpha": 0.9}
VARIANTS = [
    ("AdamW", {"amsgrad": True}),
    ("APOLLO", {"rank": 4}),
    ("GaLore", {"rank": 4}),
    ("Lars", {"momentum": 0.9, "weight_decay": 0.01}),
    ("MADGRAD", {"momentum": 0}),
    ("Mars", {"mars_type": "lion"}),
    ("RMSprop", CENTERED),
    ("RMSprop", {"momentum": 0.9}),
    ("RMSpropTF", CENTERED | {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9}),
    ("SGDP", {"momentum": 0.9}),
    ("SGDW", {"momentum": 0.9}),
    ("Shampoo", {"momentum": 0.9}),
    ("AdamWScheduleFree", {"lr": 1e-5}),
    ("AdaMuon", {"betas": (0.9, 0.999999)}),
    (
        "BlockedShampoo",
        {"start_preconditioning_step": 1, "preconditioning_compute_steps": 10},
    ),
    ("BlockedShampoo", {"decoupled_learning_rate": False, "lr": 1e-4}),
    ("AdEMAMix", {"betas": (0.9, 0.999, 0.99)}),
    ("APOLLO", {"rank": 4, "eps": 1e-12, "disable_nl": True}),
    ("Kron", {"precond_lr": 0.5}),
    ("LaProp", {"lr": 5e-7}),
    ("RMSpropTF", {"centered": True, "alpha": 0.5}),
    ("SophiaH", {"rho": 10.0, "lr": 1e-3}),
    ("Yogi", {"eps": 1e-8, "initial_accumulator": 0}),
]
"""Settings that bring other states, use them in another way, or ask more of them."""
NEEDS = [
    ("AdamW", {}, Format(F16), "exp_avg_sq", F16),
    ("AdamW", {}, Format(F32, "nearest", F16), "exp_avg", F16),
    ("Adagrad", {}, Format(F16, "kahan"), "sum", F16),
    ("Lion", {}, Format(BF16, "kahan", F16), "exp_avg", F16),
    ("RMSprop", CENTERED, Format(F32, "nearest", INT8), "square_avg", INT8),
    ("RMSprop", CENTERED, Format(BF16), "grad_avg", BF16),
    ("Rprop", {}, Format(BF16, "kahan", INT8), "step_size", INT8),
    ("SGDScheduleFree", {}, Format(BF16, "kahan"), "z", BF16),
]
"""Some states that are widened, and the dtype that each would have had."""


def trial_of(name, settings, **options):
    return Trial(optimizer_class(name), required(name) | settings, **options)


def harsh_gradients():
    """The same network's, under a summed loss, far from the loss, and in adapters."""
    _, start, steps = recorded()
    table, branch, _, head = range(4)
    kinds = {
        "huge gradients": (start[head], 3e3 * steps[:, head]),
        "vanishing gradients": (start[branch], 1e-2 * steps[:, branch]),
        "tiny gradients of weights from 0": (0 * start[branch], steps[:, branch]),
        "rare rows of weights from 0": (0 * start[table], 1e-2 * steps[:, table]),
    }
    starts, grads = zip(*kinds.values(), strict=True)
    return Gradients(list(kinds), torch.stack(starts), torch.stack(grads, 1))


def trials_of(name):
    """The whole sweep of one spec."""
    for settings in [{}, *(each for spec, each in VARIANTS if spec == name)]:
        for gradients in (recorded(), harsh_gradients()):
            yield trial_of(name, settings, gradients=gradients)


def faults(trial, formats):
    return {form: found for form in formats if (found := list(trial.faults(form)))}


@pytest.mark.wide
@pytest.mark.parametrize("name", SPECS)
def test_every_format_follows_float32(name):
    for trial in trials_of(name):
        assert faults(trial, FORMATS) == {}, trial.settings


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:state_dtype puts")
@pytest.mark.parametrize("name", SPECS)
def test_every_widened_state_needs_it(name):
    """Each dtype that a state is kept from breaks a criterion somewhere in the sweep."""
    needed = {}
    for trial, dtype, weights in itertools.product(
        trials_of(name), (F16, BF16, INT8), (Format(BF16, "kahan"), Format(F32))
    ):
        compensated, kept = weights.rounding == "kahan", trial.storages(weights)
        for info in trial.cls.rule.states:
            widened = not info.bears(
                dtype, {"centered": False} | trial.settings, compensated
            )
            form = weights._replace(state_dtype={info.key: dtype})
            if widened and info.key in kept and not needed.get((info.key, dtype)):
                if trial.storages(form)[info.key].dtype is dtype:
                    needed[info.key, dtype] = bool(list(trial.faults(form)))
    assert [each for each, need in needed.items() if not need] == []


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Prodigy"])
def test_a_sample_of_formats_follows_float32(name):
    compact = [Format(BF16, rounding, INT8) for rounding in get_args(Rounding)[2:]]
    assert faults(trial_of(name, {}), [Format(F16), *compact]) == {}


@pytest.mark.filterwarnings("ignore:state_dtype puts")
@pytest.mark.parametrize("name, settings, form, key, dtype", NEEDS, ids=str)
def test_a_widened_state_needs_it(name, settings, form, key, dtype):
    trial = trial_of(name, settings)
    assert faults(trial, [form]) == {}
    assert list(trial.faults(form._replace(state_dtype={key: dtype})))


def dtypes(cls, form, **settings):
    _, *states = Trial(cls, settings).storages(form).items()
    return {key: storage.dtype for key, storage in states}


@pytest.mark.parametrize(
    "name, form, keys, dtype",
    [
        ("AdamW", Format(BF16), "exp_avg exp_avg_sq", BF16),
        ("AdamW", Format(BF16, "kahan"), "exp_avg exp_avg_sq", BF16),
        ("AdamW", Format(F16, "kahan", INT8), "exp_avg exp_avg_sq", INT8),
        ("ASGD", Format(BF16, "kahan"), "ax", BF16),
        ("SGD", Format(F16, "kahan"), "momentum_buffer", F16),
        ("CAME", Format(BF16, "kahan", INT8), "exp_avg", INT8),
        ("Prodigy", Format(BF16, "kahan", INT8), "exp_avg", INT8),
        ("Prodigy", Format(BF16, "kahan"), "p0", BF16),
        ("RMSprop", Format(F32, "nearest", INT8), "square_avg", INT8),
        ("Muon", Format(BF16), "momentum_buffer", BF16),
        ("Mars", Format(F16), "last_grad", F16),
        ("NovoGrad", Format(F16), "exp_avg", F16),
    ],
    ids=str,
)
def test_the_other_states_stay_narrow(name, form, keys, dtype):
    settings = {"momentum": 0.9} if name == "SGD" else required(name)
    found = dtypes(optimizer_class(name), form, **settings)
    assert {found[key] for key in keys.split()} == {dtype}


@optimizer
def Own(
    p, g, t,
    mean=State("mean"), power=State("power"), slow=State("slow"), peak=State("peak"),
    speed=State("speed"), *, lr=1e-3,
):  # fmt: skip
    mean = 0.9 * mean + 0.1 * g
    power = 0.9 * power + 0.1 * g**2
    peak = Max(0.9 * peak, Abs(g))
    speed = 0.9 * speed + g / (sqrt(Max(power - mean**2, 0)) + peak + 1e-8)
    p = p - lr * speed
    slow = slow + 0.5 * (p - slow)
    if t % 5 == 0:
        p = slow


@pytest.mark.parametrize(
    "form, wide",
    [
        (Format(BF16), {"mean", "power"}),
        (Format(F16), {"mean", "power", "peak"}),
        (Format(BF16, "kahan"), {"mean", "power", "slow"}),
        (Format(F32, "nearest", INT8), {"mean", "power", "slow"}),
    ],
    ids=lambda x: str(sorted(x) if isinstance(x, set) else x),
)
def test_a_users_states_are_found_from_the_equations(form, wide):
    found = dtypes(Own.build(), form)
    assert {key for key, dtype in found.items() if dtype is F32} == wide


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype, state_dtype", [(F16, None), (F32, F16)], ids=str)
def test_adamw_takes_no_great_step_in_float16(dtype, state_dtype, implementation):
    p = torch.zeros(4096, dtype=dtype)
    adamw = make("AdamW", [p], state_dtype=state_dtype, implementation=implementation)
    for _ in range(30):
        before, p.grad = p.clone(), (1e-3 * torch.randn(4096)).to(dtype)
        adamw.step()
        assert (p - before).abs().max() <= 7.3e-3


@pytest.mark.filterwarnings("ignore:state_dtype puts")
def test_a_dict_is_obeyed_with_a_warning():
    (p,) = random_tensors([(8,)])
    adamw = make("AdamW", [p], state_dtype={"exp_avg_sq": F16})
    with pytest.warns(UserWarning, match="puts 'exp_avg_sq' in torch.float16"):
        take_steps(adamw, range(1))
    assert adamw.state[p]["exp_avg_sq"].dtype is F16


@pytest.mark.parametrize("plain", [False, True], ids=["full", "plain"])
@pytest.mark.parametrize(
    "name, settings, dtype, key",
    [("AdamW", {}, F16, "exp_avg_sq"), ("RMSprop", CENTERED, BF16, "square_avg")],
)
def test_a_narrow_checkpoint_is_widened_and_stays_so(name, settings, dtype, key, plain):
    cls = build_plain_class(SPECS[name]) if plain else optimizer_class(name)
    (p,) = random_tensors([(8,)], dtype=dtype)
    old, new, resumed = (
        c([p], **settings) for c in (getattr(torch.optim, name), cls, cls)
    )
    take_steps(old, range(1))
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert (old.state[p][key].dtype, new.state[p][key].dtype) == (dtype, F32)
    take_steps(new, range(1, 2))
    resumed.load_state_dict(new.state_dict())
    torch.testing.assert_close(resumed.state[p], new.state[p], rtol=0, atol=0)


@optimizer
def Unforeseen(p, g, t, last=State("last"), *, lr=1e-3):
    """The change of a steady gradient is smaller than the state's rounding."""
    p = p - lr * sign(g - last)
    last = g


def test_verify_warns_of_what_the_compiler_did_not_foresee():
    report = verify(analyse(Unforeseen), Request(), ["single"])
    (warning,) = report.warnings
    assert "with 'last' in int8, " in warning and "off float32's way" in warning


def test_the_warnings_remedy_works():
    @optimizer
    def Mended(p, g, t, last=State("last", dtype="float32", exact=True), *, lr=1e-3):
        p = p - lr * sign(g - last)
        last = g

    assert list(shortfalls(Mended.build(), [{}])) == []
    assert faults(Trial(Mended.build(), {}), [Format(BF16, "kahan", INT8)]) == {}


@pytest.mark.parametrize("shape, rank", [((64, 64), 4), ((64,), 1), ((8, 8), 1)])
def test_shampoos_step_is_bounded_under_rounding_noise(shape, rank):
    p = torch.zeros(shape)
    shampoo, columns = make("Shampoo", [p], lr=1.0), p.numel() // len(p)
    left, right = torch.randn(len(p), rank), torch.randn(rank, columns)
    for _ in range(10):
        grad = left @ torch.randn(rank, rank) @ right
        grad += 1e-4 * grad.std() * torch.randn_like(grad)
        p.zero_().grad = (600 * grad / grad.norm()).view(shape)
        shampoo.step()
        assert torch.linalg.matrix_norm(p.view(len(p), -1), 2) <= 1.001
