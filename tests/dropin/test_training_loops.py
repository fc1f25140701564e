"""What training loops do around a step: closures, schedulers, scalers, hooks, compiling."""

import copy
import importlib

import numpy
import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import optgen.optim
from tests.dropin.cases import (
    TORCH_NAMES,
    WITH_LARGE,
    Pair,
    assert_alike,
    busy_settings,
    each_implementation,
    fresh,
    is_dense,
    parameters,
    snapshot,
    specs_where,
    sweep,
    without_parameters,
)
from tests.support import (
    inputs_for,
    make,
    params_of,
    random_tensors,
    set_gradients,
    take_steps,
)


def test_the_package_has_torchs_own_names():
    assert optgen.optim.lr_scheduler is lr_scheduler
    assert optgen.optim.Optimizer is torch.optim.Optimizer
    assert set(TORCH_NAMES) <= set(optgen.optim.OPTIMIZERS)


@sweep()
def test_the_closure_runs_once_with_gradients_on(name, implementation):
    optimizer, plain = fresh(name, implementation), fresh(name, implementation)
    calls, loss = [], torch.tensor(1.0)
    take_steps(plain, range(1))
    others = {key: x for key, x in inputs_for(plain).items() if key != "loss"}

    def closure():
        calls.append(torch.is_grad_enabled())
        set_gradients(optimizer, 0)
        return loss

    with torch.no_grad():
        assert optimizer.step(closure=closure, **others) is loss
        assert not torch.is_grad_enabled()
    assert calls == [True] and torch.is_grad_enabled()
    assert_alike(optimizer, plain, 0)


@sweep(specs_where(lambda rule: rule.reach == "matrix"))
def test_autocast_around_the_step_does_not_reach_into_it(name, implementation):
    inside, plain = (fresh(name, implementation, dtype=torch.float32) for _ in "ab")
    with torch.autocast("cpu"):
        take_steps(inside, range(3))
        assert torch.is_autocast_enabled("cpu")
    take_steps(plain, range(3))
    assert_alike(inside, plain, 0)


SCHEDULES = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 1e-3, 0.1, step_size_up=3),
    "cosine": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 8),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.8)], [3]
    ),
}


@each_implementation
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedulers(name, implementation, schedule):
    pair = Pair(name, implementation)
    schedulers = list(map(SCHEDULES[schedule], pair))
    for _ in range(8):
        pair.step()
        for scheduler in schedulers:
            scheduler.step()
    pair.check()
    assert without_parameters(pair.ours) == without_parameters(pair.theirs)
    assert type(pair.ours.param_groups[0]["lr"]) is float


@sweep(turn=1)
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_tensor_rate_is_read_at_every_step_and_stays_in_its_group(
    name, implementation, shape
):
    rate = torch.full(shape, 0.01, dtype=torch.float64)
    both = [fresh(name, implementation, lr=lr) for lr in (rate, 0.01)]
    for optimizer in both:
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            take_steps(optimizer, [step])
            scheduler.step()
    assert both[0].param_groups[0]["lr"] is rate and rate.item() == 0.01 / 8
    assert_alike(*both, 0)


@each_implementation
def test_numbers_as_configuration_files_give_them(implementation):
    settings = dict(lr=numpy.float32(0.5), betas=[0, numpy.float64(0.5)], amsgrad=1)
    odd = fresh("AdamW", implementation, **settings)
    plain = fresh("AdamW", implementation, lr=0.5, betas=(0.0, 0.5), amsgrad=True)
    for optimizer in (odd, plain):
        take_steps(optimizer, range(3))
    assert_alike(odd, plain, 0)
    with pytest.raises(TypeError, match="lr must be a number, not '1e-3'"):
        fresh("AdamW", implementation, lr="1e-3")


def train_scaled(optimizer, unscale):
    """Six steps, of which the first and the fourth overflow."""
    scaler, params = torch.amp.GradScaler("cpu", init_scale=1024.0), params_of(
        optimizer
    )
    for step in range(6):
        optimizer.zero_grad()
        slopes = random_tensors([p.shape for p in params], 1000 + step, torch.float64)
        loss = sum((p * g.to(p)).sum() for p, g in zip(params, slopes, strict=True))
        scaler.scale(loss).backward()
        if step in (0, 3):
            params[-1].grad.view(-1)[0] = torch.inf
        before, inputs = snapshot(optimizer), inputs_for(optimizer)
        if "hessian" in inputs:  # It is that of the unscaled loss.
            inputs["hessian"] = [slope.abs() for slope in slopes]
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer, **inputs)
        scaler.update()
        if step in (0, 3):
            assert_close(snapshot(optimizer), before, rtol=0, atol=0)
    assert scaler.get_scale() == 256


@each_implementation
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    "name, settings", [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_an_overflow_is_as_in_torch(
    name, settings, implementation, capturable, unscale
):
    settings = settings | {"lr": 0.1, "capturable": capturable}
    pair = Pair(name, implementation, WITH_LARGE, torch.float32, **settings)
    assert pair.ours._step_supports_amp_scaling == capturable
    for optimizer in pair:
        train_scaled(optimizer, unscale)
    pair.check()


@sweep(specs_where(lambda rule: is_dense(rule) and not rule.decomposes), 2)
def test_a_capturable_step_unscales_and_skips_by_itself(name, implementation):
    scaled, plain = (
        fresh(name, implementation, capturable=True, **busy_settings(name))
        for _ in "ab"
    )
    train_scaled(scaled, unscale=False)
    take_steps(plain, [1, 2, 4, 5])
    assert_alike(scaled, plain, 1e-12)


@sweep(specs_where(lambda rule: is_dense(rule) and not rule.decomposes), 3)
def test_a_capturable_step_reads_nothing_back(name, implementation):
    params = [p.detach().to("meta") for p in parameters(name, dtype=torch.float32)]
    settings = busy_settings(name) | {"lr": torch.tensor(0.1, device="meta")}
    optimizer = make(
        name, params, capturable=True, implementation=implementation, **settings
    )
    take_steps(optimizer, range(2))
    optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device="meta")
    take_steps(optimizer, range(1))
    assert len(optimizer.routes()) == len(params)
    assert all(x.is_meta for entry in optimizer.state.values() for x in entry.values())


@each_implementation
def test_every_number_of_a_capturable_adam_may_be_on_the_device(implementation):
    lr, beta1, beta2, eps, decay = torch.ones(5, device="meta")
    p = torch.ones(3, 3, device="meta")
    settings = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)
    optimizer = make(
        "Adam", [p], capturable=True, implementation=implementation, **settings
    )
    take_steps(optimizer, range(2))
    assert optimizer.state[p]["step"].is_meta


def test_capturing_a_graph_needs_capturable(monkeypatch):
    plain, capturable = fresh("AdamW", "single"), fresh(
        "AdamW", "single", capturable=True
    )
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        take_steps(plain, range(1))
    with pytest.warns(UserWarning, match="before capturing"):
        take_steps(capturable, range(1))
    assert not plain.state and capturable.state


@each_implementation
def test_step_hooks_run_once_around_the_step(implementation):
    optimizer, log = fresh("SGD", implementation), []
    p = params_of(optimizer)[0]
    start = p.detach().clone()
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
    ):
        register(lambda *_: log.append(torch.equal(p, start)))
    take_steps(optimizer, range(1))
    assert log == [True, False]


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("for_all", [False, True])
def test_any_one_hook_runs_from_the_next_step_until_it_is_removed(when, for_all):
    optimizer, log = fresh("SGD", None), []
    take_steps(optimizer, range(2))
    register = getattr(optimizer, f"register_step_{when}_hook")
    if for_all:
        module = importlib.import_module("torch.optim.optimizer")
        register = getattr(module, f"register_optimizer_step_{when}_hook")
    with register(lambda stepped, *_: log.append(stepped)):
        take_steps(optimizer, range(1))
    take_steps(optimizer, range(1))
    assert log == [optimizer]


def test_the_profiler_sees_the_step():
    optimizer = fresh("SGD", None)
    take_steps(optimizer, range(2))
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}


def test_a_subclass_can_wrap_the_step():
    class Counting(type(fresh("AdamW", None))):
        def step(self, closure=None):
            self.calls = getattr(self, "calls", 0) + 1
            return super().step(closure)

    optimizer, plain = Counting(parameters("AdamW")), fresh("AdamW", None)
    for each in (optimizer, plain):
        take_steps(each, range(2))
    assert optimizer.calls == 2
    assert_alike(optimizer, plain, 0)


@sweep(TORCH_NAMES, 2)
def test_a_group_added_in_mid_run(name, implementation, float64_scalars):
    pair = Pair(name, implementation)
    pair.step(2)
    (extra,) = random_tensors([(3, 4)], 5, torch.float64)
    pair.start.append(extra)
    for optimizer in pair:
        optimizer.add_param_group({"params": [extra.clone()], "lr": 0.03})
    # torch 2.11's Adagrad makes its states only in the constructor.
    if name == "Adagrad":
        pair.theirs.state.update(
            torch.optim.Adagrad(pair.theirs.param_groups[-1]["params"]).state
        )
    pair.step(3)
    pair.check()


@pytest.mark.inductor
@each_implementation
@pytest.mark.parametrize("name, bare", [("AdamW", True), ("NAdam", False)])
def test_a_users_own_compile_around_the_step(
    name, bare, implementation, float64_scalars
):
    pair = Pair(name, implementation, lr=torch.tensor(0.1))
    schedulers = [lr_scheduler.StepLR(optimizer, 1, 0.9) for optimizer in pair]
    compiled = torch.compile(pair.ours.step if bare else lambda: pair.ours.step())
    with torch.compiler.set_stance(force_backend="eager"):
        for step in range(4):
            set_gradients(pair.ours, step)
            compiled()
            take_steps(pair.theirs, [step])
            for scheduler in schedulers:
                scheduler.step()
    torch.compiler.reset()
    pair.check()


@each_implementation
def test_the_count_goes_on_past_float32(implementation):
    optimizer = fresh("AdamW", implementation)
    take_steps(optimizer, range(2))
    for entry in optimizer.state.values():
        entry["step"].fill_(2**24 - 2)
    take_steps(optimizer, range(5))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(optimizer, range(2))
    assert {entry["step"].item() for entry in optimizer.state.values()} == {2**24 + 5}
