"""Saving, loading and copying, between torch's classes and all implementations."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import optgen.optim
from tests.dropin.cases import (
    TORCH_NAMES,
    Pair,
    assert_alike,
    assert_unchanged,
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
from tests.support import IMPLEMENTATIONS, make, params_of, take_steps


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copy_weights(target, source):
    for p, q in zip(params_of(target), params_of(source), strict=True):
        p.data.copy_(q)


@sweep(TORCH_NAMES)
def test_checkpoints_cross_to_torch_and_back(name, implementation, float64_scalars):
    settings = busy_settings(name)
    pair, crossed = Pair(name, implementation, **settings), Pair(name, implementation)
    pair.step(3)
    for target, source in ((crossed.ours, pair.theirs), (crossed.theirs, pair.ours)):
        copy_weights(target, source)
        target.load_state_dict(through_a_file(source.state_dict()))
    assert without_parameters(crossed.ours) == without_parameters(crossed.theirs)
    crossed.count = pair.count
    pair.step(4)
    crossed.step(4)
    crossed.check()
    crossed.theirs = pair.theirs
    crossed.check()


@sweep(turn=1)
def test_any_implementation_resumes_from_another(name, implementation):
    other = IMPLEMENTATIONS[IMPLEMENTATIONS.index(implementation) - 1]
    first = fresh(name, other, **busy_settings(name))
    take_steps(first, range(3))
    resumed = fresh(name, implementation)
    take_steps(resumed, range(2))  # So that it has a plan to forget.
    copy_weights(resumed, first)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert_unchanged(resumed, snapshot(first))
    assert resumed.implementation == implementation
    assert without_parameters(resumed) == without_parameters(first)


@sweep(turn=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_or_copied_run_is_the_unbroken_run(name, implementation, dtype):
    unbroken = fresh(name, implementation, dtype=dtype, **busy_settings(name))
    take_steps(unbroken, range(3))
    copied, resumed = copy.deepcopy(unbroken), fresh(name, implementation, dtype=dtype)
    copy_weights(resumed, unbroken)
    resumed.load_state_dict(unbroken.state_dict())  # Shared tensors would show below.
    for optimizer in (unbroken, copied, resumed):
        take_steps(optimizer, range(3, 6))
    assert copied.implementation == implementation
    assert_alike(copied, unbroken, 0, equal_nan=True)
    assert_alike(resumed, unbroken, 0, equal_nan=True)


@each_implementation
def test_pickle_keeps_the_implementation_and_the_run(implementation):
    params = parameters("AdamW")
    optimizer = optgen.optim.AdamW(params, implementation=implementation)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    take_steps(optimizer, range(2))
    restored = pickle.loads(pickle.dumps(optimizer))
    for each in (optimizer, restored):
        take_steps(each, range(2, 4))
    assert restored.implementation == implementation
    assert_alike(restored, optimizer, 0)


@each_implementation
def test_a_scalar_state_is_not_cast_to_the_parameters_dtype(implementation):
    first, second = (fresh("NAdam", implementation, dtype=torch.bfloat16) for _ in "ab")
    take_steps(first, range(3))
    second.load_state_dict(through_a_file(first.state_dict()))
    right = math.prod(0.9 * (1 - 0.5 * 0.96 ** (t * 4e-3)) for t in (1, 2, 3))
    for entry in second.state.values():
        assert entry["mu_product"].item() == pytest.approx(right, rel=1e-6)


@each_implementation
@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "RAdam"])
def test_an_older_layout_continues_as_torch(name, implementation):
    pair = Pair(name, implementation, weight_decay=0.1)
    pair.step(3)
    old = copy.deepcopy(pair.theirs.state_dict())
    for entry in old["state"].values():
        entry["step"] = 3
    kept = ("params", "lr", "betas", "eps", "weight_decay")
    old["param_groups"] = [{key: old["param_groups"][0][key] for key in kept}]
    for optimizer in pair:
        optimizer.load_state_dict(copy.deepcopy(old))
    pair.step(3)
    pair.check()
    assert without_parameters(pair.ours) == without_parameters(pair.theirs)


def test_other_peoples_keys_survive_and_a_saved_fused_selects_nothing():
    named = [(f"w{i}", p) for i, p in enumerate(parameters("Adam"))]
    theirs = torch.optim.Adam([{"params": named, "name": "body"}], fused=True)
    torch.optim.lr_scheduler.StepLR(theirs, 1)
    take_steps(theirs, range(1))
    theirs.state[named[0][1]]["note"] = {"seen": 3}
    ours = fresh("Adam", "single")
    ours.load_state_dict(theirs.state_dict())
    take_steps(ours, range(1))
    assert without_parameters(ours) == without_parameters(theirs)
    assert ours.state_dict()["state"][0]["note"] == {"seen": 3}
    assert {route.implementation for route in ours.routes().values()} == {"single"}


def last(saved):
    return saved["state"][max(saved["state"])]


MISFITS = {
    "lacks.*exp_avg_sq": lambda saved: last(saved).pop("exp_avg_sq"),
    "lacks.*step": lambda saved: last(saved).pop("step"),
    r"'exp_avg' has shape \(25,\).*\(5, 5\)": lambda saved: last(saved).update(
        exp_avg=torch.zeros(25)
    ),
    "'exp_avg' is a list": lambda saved: last(saved).update(exp_avg=[0.0]),
    "'exp_avg' is a NoneType": lambda saved: last(saved).update(exp_avg=None),
    "'exp_avg' is torch.complex64": lambda saved: last(saved).update(
        exp_avg=torch.zeros(5, 5, dtype=torch.complex64)
    ),
    "'exp_avg' is torch.int64": lambda saved: last(saved).update(
        exp_avg=torch.zeros(5, 5, dtype=torch.int64)
    ),
    "'step' must be one number": lambda saved: last(saved).update(step=torch.ones(2)),
    "doesn't match the size": lambda saved: saved["param_groups"][0]["params"].pop(),
    "different number of parameter groups": lambda saved: saved["param_groups"].clear(),
    "betas must be 2 values": lambda saved: saved["param_groups"][0].update(
        betas=(0.9, 0.99, 0.999)
    ),
    "has no 'param_groups'": lambda saved: saved.pop("param_groups"),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(message):
    source, target = fresh("AdamW", None, lr=0.5), fresh("AdamW", None)
    take_steps(source, range(3))
    take_steps(target, range(2))
    saved = copy.deepcopy(source.state_dict())
    MISFITS[message](saved)
    before, groups = snapshot(target), without_parameters(target)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(saved)
    assert_unchanged(target, before)
    assert without_parameters(target) == groups


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_another_algorithms_checkpoint_is_refused(name):
    shapes = [(4, 6)]
    source = fresh("Adadelta" if name == "Rprop" else "Rprop", "single", shapes)
    take_steps(source, range(1))
    with pytest.raises(ValueError, match=f"does not fit {name}.*lacks"):
        fresh(name, None, shapes).load_state_dict(source.state_dict())


@sweep(specs_where(is_dense), turn=3)
def test_the_placeholder_step_of_a_distributed_checkpoint(name, implementation):
    from torch.distributed.checkpoint import state_dict as distributed

    def started():
        model = torch.nn.ParameterList(parameters(name))
        return model, make(name, model.parameters(), implementation=implementation)

    (model, unbroken), (new_model, resumed) = started(), started()
    take_steps(unbroken, range(3))
    saved = distributed.get_optimizer_state_dict(model, unbroken)
    start = copy.deepcopy(params_of(resumed))
    places = distributed.get_optimizer_state_dict(new_model, resumed)
    assert_close(params_of(resumed), start, rtol=1e-15, atol=0)
    for key, entry in places["state"].items():
        assert entry.keys() == saved["state"][key].keys()
        for item, place in entry.items():
            if torch.is_tensor(place):
                assert place.isfinite().all()
                place.copy_(saved["state"][key][item])
            else:
                entry[item] = saved["state"][key][item]
    places["param_groups"] = copy.deepcopy(saved["param_groups"])
    distributed.set_optimizer_state_dict(new_model, resumed, places)
    copy_weights(resumed, unbroken)
    for optimizer in (unbroken, resumed):
        take_steps(optimizer, range(3, 6))
    assert_alike(resumed, unbroken, 0)


@each_implementation
def test_one_saved_state_does_not_drag_the_others_along(implementation):
    optimizer = fresh("AdamW", implementation, [(30, 30)] * 20)
    take_steps(optimizer, range(2))
    tensors = [x for e in optimizer.state_dict()["state"].values() for x in e.values()]
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    assert file.tell() < 1.2 * sum(x.nbytes for x in tensors)


def test_state_dict_hooks_run_in_torchs_order_and_see_whole_checkpoints():
    pair, seen = Pair("AdamW", None), []
    pair.step()
    for optimizer in pair:
        log = []
        seen.append(log)

        def halve(_, saved, log=log):
            log.append(("load", sorted(saved["state"][0])))
            saved["state"] = {
                key: entry | {"exp_avg": entry["exp_avg"] / 2}
                for key, entry in saved["state"].items()
            }

        optimizer.register_state_dict_pre_hook(lambda _, log=log: log.append("save"))
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"extra": 1})
        optimizer.register_load_state_dict_pre_hook(halve)
        optimizer.register_load_state_dict_post_hook(
            lambda loaded, log=log: log.append(len(loaded.state)), prepend=True
        )
        saved = optimizer.state_dict()
        assert saved["extra"] == 1
        optimizer.load_state_dict(saved)
    assert seen[0] == seen[1]
    pair.step()
    pair.check()
