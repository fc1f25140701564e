"""What a checkpoint holds, and whose memory settings hold when it is loaded."""

import argparse
import copy
import dataclasses
import decimal
import enum
import json
import pathlib
import types

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.distributed.checkpoint import state_dict as distributed
from torch.testing import assert_close

from optgen.optim import AdamW, Combined
from tests.dropin.cases import assert_unchanged, snapshot
from tests.dropin.test_checkpoints import copy_weights, through_a_file
from tests.support import make, params_of, random_tensors, take_steps


class Part(enum.Enum):
    BODY = "body"
    HEAD = "head"


@dataclasses.dataclass(frozen=True)
class Schedule:
    calls: int
    part: Part = Part.BODY
    shape: object = abs


def run(steps=0, dtype=torch.float32, name="AdamW", **settings):
    params = random_tensors([(3,), (64, 64)], dtype=dtype)
    optimizer = make(name, params, implementation="single", **settings)
    take_steps(optimizer, range(steps))
    return optimizer


def resume(source, target):
    copy_weights(target, source)
    target.load_state_dict(through_a_file(source.state_dict()))
    return target


def assert_go_on_alike(first, second):
    for each in (first, second):
        take_steps(each, range(2, 4))
    assert_close(params_of(second), params_of(first), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        OmegaConf.create({"betas": [0.8, 0.9], "state_dtype": {"exp_avg": "int8"}}),
        {"lr": np.float32(0.01), "betas": np.array([0.8, 0.9]), "amsgrad": np.True_},
        {"eps": np.float64(1e-6), "state_dtype": torch.bfloat16},
        {"state_dtype": types.MappingProxyType({"exp_avg_sq": "torch.int8"})},
    ],
)
def test_saved_groups_are_plain_data(settings):
    first, second = run(2, **settings), run(**settings)
    tags = {"part": Part.BODY, "log": pathlib.Path("a"), "cast": torch.half}
    for each in (first, second):
        each.param_groups[0] |= tags | {"more": OmegaConf.create({"a": [{"b": 1}]})}
    first.param_groups[0]["layers"] = {np.int64(1)}
    groups = json.loads(json.dumps(first.state_dict()["param_groups"]))
    assert groups[0]["more"] == {"a": [{"b": 1}]} and groups[0]["layers"] == [1]
    assert_go_on_alike(first, resume(first, second))
    assert second.param_groups[0].items() >= tags.items()


def test_a_users_records_are_saved_as_data_and_come_back():
    def tags(calls, part):
        options = argparse.Namespace(calls=calls, kinds=[torch.nn.Linear, torch.half])
        return {"schedule": Schedule(calls, part), "options": options}

    first, second = run(
        2, rounding="kahan", rounding_seed=np.int64(3), dtype=torch.bfloat16
    ), run(dtype=torch.bfloat16)
    first.param_groups[0] |= tags(5, Part.HEAD) | {"share": decimal.Decimal("0.5")}
    second.param_groups[0] |= tags(0, Part.BODY)
    (group,) = json.loads(json.dumps(first.state_dict()["param_groups"]))
    assert group["schedule"] == {"calls": 5, "part": "head", "shape": "builtins.abs"}
    wanted = tags(5, Part.HEAD) | {"share": 0.5, "rounding_seed": 3}
    assert resume(first, second).param_groups[0].items() >= wanted.items()


def test_any_other_object_is_saved_with_a_warning():
    optimizer = run(1)
    optimizer.param_groups[0]["noise"] = noise = torch.Generator()
    with pytest.warns(UserWarning, match="holds a Generator"):
        assert optimizer.state_dict()["param_groups"][0]["noise"] is noise


def test_a_tensor_lr_stays_one():
    saved = through_a_file(run(1, lr=torch.tensor(0.5)).state_dict())
    assert_close(saved["param_groups"][0]["lr"], torch.tensor(0.5))


@pytest.mark.parametrize("option", ["full_state_dict", "cpu_offload"])
def test_a_whole_or_offloaded_state_dict_takes_a_state_dtype(option):
    model = torch.nn.Linear(64, 64)
    optimizer = AdamW(model.parameters(), state_dtype=torch.int8, foreach=False)
    options = distributed.StateDictOptions(**{option: True})
    saved = distributed.get_optimizer_state_dict(model, optimizer, options=options)
    assert saved["param_groups"][0]["state_dtype"] == "int8"


@pytest.mark.parametrize("name", ["int8", "torch.int8", "bfloat16", "double"])
def test_a_dtype_by_name(name):
    optimizer = run(1, state_dtype=name)
    dtype = getattr(torch, name.removeprefix("torch."))
    assert optimizer.state[params_of(optimizer)[1]]["exp_avg"].dtype is dtype


@pytest.mark.parametrize("name", ["int4", "int32", "nn", "", {"exp_avg": "fp8"}])
def test_an_unknown_dtype_is_refused(name):
    with pytest.raises(ValueError, match="state_dtype must be one of"):
        run(state_dtype=name)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad"])
def test_torch_raises_on_int8_states_and_continues_from_floats(name, foreach):
    settings = {"momentum": 0.9} if name == "SGD" else {}
    ours = run(2, name=name, state_dtype="int8", **settings)

    def continued(**options):
        theirs = getattr(torch.optim, name)(copy.deepcopy(params_of(ours)))
        theirs.load_state_dict(through_a_file(ours.state_dict(**options)))
        theirs.param_groups[0]["foreach"] = foreach
        take_steps(theirs, range(2, 3))
        return params_of(theirs)

    with pytest.raises((AttributeError, TypeError, RuntimeError)):
        continued()
    weights = continued(dequantize=True)
    assert all(
        key.count(".") == 0 for key in ours.state_dict(dequantize=True)["state"][1]
    )
    take_steps(ours, range(2, 3))
    assert_close(weights, params_of(ours))


def test_codes_that_torch_has_cast_are_refused():
    ours = run(2, state_dtype="int8")
    theirs = torch.optim.AdamW(params_of(ours))
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(ValueError, match="int8 codes of 'exp_avg' have been cast"):
        ours.load_state_dict(theirs.state_dict())


def test_states_under_keys_that_became_strings_load():
    first, second = run(2), run()
    saved = first.state_dict()
    saved["state"] = {str(key): x for key, x in saved["state"].items()} | {"epoch": 3}
    copy_weights(second, first)
    second.load_state_dict(saved)
    assert second.state["epoch"] == 3
    assert_go_on_alike(first, second)


@pytest.mark.parametrize("key", [7, "7", "0", "layer.weight"])
def test_states_of_no_parameter_are_refused(key):
    saved, target = run(2).state_dict(), run(1)
    saved["state"][key] = saved["state"].pop(1)
    before = snapshot(target)
    with pytest.raises(ValueError, match="in no group|two states"):
        target.load_state_dict(saved)
    assert_unchanged(target, before)


@pytest.fixture
def kahan():
    """A run, and its last weight in full."""
    optimizer = run(2, torch.bfloat16, rounding="kahan")
    p = params_of(optimizer)[1]
    return optimizer, p.float() + optimizer.state[p]["compensation"]


def test_the_saved_rounding_holds_where_none_was_given(kahan):
    assert_go_on_alike(kahan[0], resume(kahan[0], run(dtype=torch.bfloat16)))


def test_a_given_rounding_holds_and_takes_in_the_compensation(kahan):
    source, full = kahan
    target = resume(source, run(dtype=torch.bfloat16, rounding="stochastic"))
    p, rounded = params_of(target)[1], params_of(source)[1].float()
    assert target.param_groups[0]["rounding"] == "stochastic"
    assert "compensation" not in target.state[p]
    # With no bias, the change is on average the compensation.
    rest = full - rounded
    assert ((p - rounded) * rest).sum() / rest.square().sum() == pytest.approx(
        1, abs=0.3
    )


def test_float32_weights_take_in_the_compensation_once(kahan):
    source, full = kahan
    target = resume(source, run())
    p = params_of(target)[1]
    assert torch.equal(p, full) and "compensation" not in target.state[p]
    with pytest.warns(UserWarning, match="load the model's first"):
        target.load_state_dict(source.state_dict())
    assert torch.equal(p, full)


def test_float16_weights_take_in_a_bfloat16_compensation(kahan):
    source, full = kahan
    target = resume(source, run(dtype=torch.float16, rounding="kahan"))
    assert_close(target.full_precision(params_of(target)[1]), full, rtol=0, atol=4e-6)


@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_a_compensation_that_steps_have_passed_over_is_not_saved(kahan, rounding):
    source, _ = kahan
    source.param_groups[0]["rounding"] = rounding
    assert "compensation" in source.state_dict()["state"][1]
    take_steps(source, range(2))
    target = resume(source, run(dtype=torch.bfloat16))
    assert_close(params_of(target), params_of(source), rtol=0, atol=0)


def test_a_refused_checkpoint_folds_nothing(kahan):
    saved, target = copy.deepcopy(kahan[0].state_dict()), run()
    saved["state"][1]["compensation"] = torch.zeros(5)
    copy_weights(target, kahan[0])
    before = snapshot(target)
    with pytest.raises(ValueError, match="'compensation' must be a tensor of shape"):
        target.load_state_dict(saved)
    assert_unchanged(target, before)


def test_combined_saves_and_loads_as_its_members_do(kahan):
    source = Combined(a=kahan[0], b=run(2, state_dtype="int8"))
    saved = source.state_dict(dequantize=True)
    json.dumps(saved["param_groups"])
    assert saved["state"][3]["exp_avg"].dtype is torch.float32
    saved["state"] = {str(key): x for key, x in saved["state"].items()}
    target = Combined(a=run(), b=run())
    copy_weights(target, source)
    with pytest.raises(ValueError, match="lacks"):
        target.load_state_dict(saved | {"state": saved["state"] | {"3": {"step": 1}}})
    assert torch.equal(params_of(target)[1], params_of(source)[1].float())
    target.load_state_dict(saved)
    assert torch.equal(params_of(target)[1], kahan[1]) and len(target.state) == 4
