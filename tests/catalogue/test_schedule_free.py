"""`train()` and `eval()`."""

import copy

import pytest
import torch

from tests.catalogue.peers import advance, assert_same_path, peer_class, start
from tests.support import IMPLEMENTATIONS, optimizer_class, params_of

pytestmark = pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
SETTINGS = {"r": 0.5, "weight_lr_power": 1.5}


def pair(name, **ours):
    return (
        advance(start(optimizer_class(name), SETTINGS | ours), range(5)),
        advance(start(peer_class(name), SETTINGS), range(5)),
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_switching_modes_matches_the_peer(name, implementation):
    ours, theirs = pair(name, implementation=implementation)
    for method in ("eval", "eval", "train", "train"):
        getattr(ours, method)()
        getattr(theirs, method)()
        assert_same_path(ours, theirs, method)
        assert [group["train_mode"] for group in ours.param_groups] == [
            method == "train"
        ] * 2
    assert_same_path(advance(ours, range(5, 8)), advance(theirs, range(5, 8)))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_checkpoint_keeps_its_mode(name, mode):
    ours, theirs = pair(name)
    getattr(ours, mode)()
    resumed = start(optimizer_class(name), SETTINGS)
    getattr(resumed, "eval" if mode == "train" else "train")()
    resumed.load_state_dict(copy.deepcopy(ours.state_dict()))
    for p, saved in zip(params_of(resumed), params_of(ours), strict=True):
        p.detach().copy_(saved)
    resumed.train()
    advance(resumed, range(5, 8)).eval()
    advance(theirs, range(5, 8)).eval()
    assert_same_path(resumed, theirs)


def test_a_step_outside_train_mode_is_refused_and_changes_nothing(name):
    p = torch.ones(3)
    p.grad = torch.ones(3)
    optimizer = optimizer_class(name)([p])
    with pytest.raises(Exception, match=r"call `optimizer.train\(\)`"):
        optimizer.step()
    assert torch.equal(p, torch.ones(3))
    assert not optimizer.state.get(p)
    optimizer.train()
    optimizer.step()
    optimizer.eval()
    before = p.clone()
    with pytest.raises(Exception, match=r"call `optimizer.train\(\)`"):
        optimizer.step()
    assert torch.equal(p, before)
    assert optimizer.state[p]["step"] == 1


def test_modes_leave_a_parameter_that_never_stepped_alone(name):
    idle, busy = torch.ones(3), torch.ones(3)
    busy.grad = torch.ones(3)
    optimizer = optimizer_class(name)([idle, busy])
    optimizer.train()
    optimizer.step()
    optimizer.eval()
    assert torch.equal(idle, torch.ones(3))
    assert not optimizer.state.get(idle)


def test_a_warmup_from_lr_zero_matches_the_peer(name):
    runs = [
        start(cls, {"lr": 0.0}) for cls in (optimizer_class(name), peer_class(name))
    ]
    for optimizer in runs:
        advance(optimizer, range(2))
        for group in optimizer.param_groups:
            group["lr"] = 0.1
        advance(optimizer, range(2, 6))
    assert_same_path(*runs)
