"""`step_in_backward`: each parameter steps as soon as its gradient is ready."""

import copy
import gc

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from optgen.optim import Combined
from tests.support import IMPLEMENTATIONS, SPECS, WIDE, algorithm, make

DENSE = [name for name in SPECS if algorithm(name).program.conventions.sparse != "only"]


def network(dtype=torch.float64):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8, bias=False) for _ in range(2)]
    return torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], layers[0]).to(
        dtype
    )


def backward(model, seed):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))
    model(x.to(model[0].weight)).square().mean().backward()


def train(name, early, dtype=torch.float64, accumulate=1, **keywords):
    model = network(dtype)
    optimizer = make(name, [{"params": [p]} for p in model.parameters()], **keywords)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    handle = optimizer.step_in_backward() if early else None
    for step in range(4):
        for part in range(1, accumulate):
            with handle.paused() if handle else torch.enable_grad():
                backward(model, 100 * part + step)
        backward(model, step)
        if handle:
            assert all(p.grad is None for p in model.parameters())
        else:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        if step == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return list(model.parameters())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", DENSE)
def test_it_equals_the_ordinary_step_or_is_refused(name):
    if algorithm(name).totals or algorithm(name).program.inputs:
        with pytest.raises(ValueError, match="sum over parameters|input"):
            train(name, True)
        return
    for implementation in IMPLEMENTATIONS if WIDE else ("native",):
        runs = [
            train(name, early, implementation=implementation) for early in (True, False)
        ]
        torch.testing.assert_close(*runs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_it_rounds_and_accumulates_as_the_ordinary_step_does(implementation):
    keywords = {
        "accumulate": 3,
        "rounding": "stochastic",
        "implementation": implementation,
    }
    runs = [
        train("AdamW", early, torch.bfloat16, **keywords) for early in (True, False)
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_it_follows_new_groups_and_thawed_parameters_until_it_ends():
    model = network()
    first, second = model.parameters()
    first.requires_grad_(False)
    sgd = make("SGD", [first], momentum=0.9)
    with sgd.step_in_backward():
        assert not first.requires_grad
        sgd.add_param_group({"params": [second]})
        first.requires_grad_(True)
        backward(model, 0)
        assert len(sgd.state) == 2 and first.grad is None and second.grad is None
    backward(model, 1)
    assert first.grad is not None


def test_a_dropped_optimizer_steps_no_more():
    model = network()
    make("SGD", model.parameters()).step_in_backward()
    gc.collect()
    with pytest.warns(UserWarning, match="is gone, so it steps no more"):
        backward(model, 0)
    assert all(p.grad is not None for p in model.parameters())


def alone(params):
    return make("AdamW", params)


def combined(params):
    return Combined(make("Muon", params[:1]), make("AdamW", params[1:]))


def shared_and_checkpointed(model, x, _):
    return checkpoint(model, x, use_reentrant=False)


def reentrant_layers(model, x, _):
    inner = checkpoint(model[0], x, use_reentrant=True)
    return checkpoint(model[2], inner, use_reentrant=True)


def one_layer_in_turn(model, x, turn):
    return model[2 * (turn % 2)](x)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [alone, combined])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "forward", [shared_and_checkpointed, reentrant_layers, one_layer_in_turn]
)
def test_accumulate_counts_whole_passes(forward, accumulate, build):
    runs = []
    for early in (True, False):
        model = network()
        optimizer = build(list(model.parameters()))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        if early:
            optimizer.step_in_backward(accumulate=accumulate)
        for turn in range(1, 7):
            x = torch.randn(4, 8, dtype=torch.float64, requires_grad=True)
            forward(model, x, turn).square().mean().backward()
            if turn % accumulate == 0:
                if not early:
                    optimizer.step()
                    optimizer.zero_grad()
                assert all(p.grad is None for p in model.parameters())
                scheduler.step()
        runs.append(list(model.parameters()))
    torch.testing.assert_close(*runs, rtol=0, atol=1e-12)


def stepping(build=alone, **keywords):
    model = network(torch.float32)
    optimizer = build(list(model.parameters()))
    optimizer.step_in_backward(**keywords)
    return model, optimizer


def test_a_layer_in_two_reentrant_checkpoints_is_refused():
    model, optimizer = stepping()
    x = torch.ones(8, requires_grad=True)
    for _ in range(2):
        x = checkpoint(model[0], x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        x.sum().backward()


def test_a_pass_that_fails_is_forgotten():
    model, optimizer = stepping()
    hidden = model[0](torch.ones(8))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2](hidden).sum().backward()
    backward(model, 0)
    assert [optimizer.state[p]["step"] for p in model.parameters()] == [1, 2]


@pytest.mark.parametrize("build", [alone, combined])
def test_a_grad_scaler_is_refused(build):
    (model, optimizer), scaler = stepping(build), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(8)).sum()).backward()
    with pytest.raises(RuntimeError, match="cannot work with a GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("passes, message", [(1, "clipping"), (2, "accumulate=")])
def test_a_trainers_own_step_warns(passes, message):
    model, optimizer = stepping()
    for seed in range(passes):
        backward(model, seed)
    with pytest.warns(UserWarning, match=message):
        optimizer.step()


def test_a_loop_that_clips_and_never_calls_step_is_warned():
    model, optimizer = stepping()
    with pytest.warns(UserWarning, match="uses clip_grad_norm_, but clipping has no"):
        backward(model, 0)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_second_optimizer_of_the_same_parameters_is_warned():
    model, first = stepping()
    second = alone(model.parameters())
    with pytest.warns(UserWarning, match="another optimizer already steps"):
        second.step_in_backward().remove()
    first.step_in_backward().remove()
    second.step_in_backward()


def test_a_gradient_from_paused_passes_alone_joins_the_next_step():
    model, optimizer = stepping()
    with optimizer.step_in_backward().paused():
        model[0](torch.ones(8)).sum().backward()
    model[2](torch.ones(8)).sum().backward()
    assert len(optimizer.state) == 2 and model[0].weight.grad is None


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_in_mid_accumulation_warns(set_to_none):
    model, optimizer = stepping(accumulate=2)
    backward(model, 0)
    model.zero_grad(set_to_none)
    with pytest.warns(UserWarning, match="cleared or changed"):
        backward(model, 1)


def test_step_ends_a_short_accumulation():
    model, optimizer = stepping(accumulate=2)
    backward(model, 0)
    optimizer.step()
    optimizer.zero_grad()
    counts = []
    for seed in (1, 2):
        backward(model, seed)
        counts.append(optimizer.state[model[0].weight]["step"].item())
    assert counts == [1, 2]


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("static_graph", [False, True])
def test_ddp_is_refused_before_any_step(static_graph, one_rank):
    model, optimizer = stepping()
    wrapped = DistributedDataParallel(model, static_graph=static_graph)
    with pytest.raises(RuntimeError, match="cannot work with DDP"):
        wrapped(torch.ones(8)).sum().backward()
    assert not optimizer.state


def test_ddp_that_comes_later_is_found_too(one_rank):
    model, optimizer = stepping()
    backward(model, 0)
    wrapped = DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="DDP does that"):
        wrapped(torch.ones(8)).sum().backward()


@pytest.mark.wide
@pytest.mark.filterwarnings("error:.*(backward|gradient):UserWarning")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_equals_the_ordinary_step_under_fully_shard(accumulate, one_rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    runs, mesh = [], init_device_mesh("cpu", (1,))
    for early in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer = alone(model.parameters())
        if early:
            optimizer.step_in_backward(accumulate)
        for turn in range(1, 5):
            model(torch.randn(4, 8)).square().mean().backward()
            if not early and turn % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        runs.append([p.full_tensor() for p in model.parameters()])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_lazy_module_steps():
    model = torch.nn.LazyLinear(2)
    optimizer = make("AdamW", model.parameters())
    with optimizer.step_in_backward():
        model(torch.ones(3)).sum().backward()
    assert len(optimizer.state) == 2 and model.weight.grad is None


@pytest.mark.filterwarnings("ignore:another optimizer already steps")
def test_what_it_cannot_do_is_said_at_once():
    model, optimizer = stepping()
    first, second = model.parameters()
    for accumulate, message in ((0, "whole number"), (2.0, "whole"), (2, "already")):
        with pytest.raises(ValueError, match=message):
            optimizer.step_in_backward(accumulate)
    with pytest.raises(ValueError, match="SGD cannot step inside backward"):
        Combined(alone([first]), torch.optim.SGD([second])).step_in_backward()

    class Clipping(type(optimizer)):
        def step(self, closure=None):
            return super().step(closure)

    with pytest.warns(UserWarning, match="do not run Clipping's step"):
        Clipping([first]).step_in_backward()
