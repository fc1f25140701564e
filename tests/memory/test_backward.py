"""`step_in_backward`: each parameter steps as soon as its gradient is ready."""

import copy
import gc

import pytest
import torch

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
    if algorithm(name).totals:
        with pytest.raises(ValueError, match="sum over parameters"):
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
    backward(model, 0)
    assert all(p.grad is not None for p in model.parameters())
