"""Saving and loading with `torch.distributed.checkpoint`."""

import copy
import functools
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map

from optgen.optim._runtime.low_memory.storages import Quantized
from optgen.optim._runtime.sharded.placement import placement_of
from tests.integration.support import (
    SAMPLE,
    assert_same,
    make,
    take_steps,
    takes,
    takes_dense_gradients,
    twin_parameters,
    whole,
)
from tests.integration.test_wrappers import muon_and_adamw, zero

SMALL = [((5, 4), Shard(0)), ((1, 6), Shard(0)), ((3, 4), Shard(1)), ((7,), Shard(0))]
# Large enough to be quantised. In the first, the shards meet between two blocks.
LARGE = [((71, 64), Shard(0)), ((7,), Shard(0))]
ASTRIDE = [((71, 65), Shard(0)), ((65, 71), Shard(1))]
ROUNDED = {
    "kahan": {"rounding": "kahan"},
    "int8": {"state_dtype": torch.int8, "rounding": "stochastic"},
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def models(layouts, dtype=torch.float64):
    """Sharded, and whole."""
    return [nn.ParameterList(params) for params in twin_parameters(layouts, dtype)]


def save(model, optimizer, folder, **keywords):
    optimizer.zero_grad()
    weights, states = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": states}, checkpoint_id=folder, **keywords)


def load(model, optimizer, folder, **keywords):
    weights, states = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": states}
    dcp.load(saved, checkpoint_id=folder, **keywords)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
    )


def resumes(first, second, layouts, folder, dtype=torch.float64):
    """`first` saves on two ranks, and `second` goes on from there on two, and on one."""
    model = models(layouts, dtype)[0]
    optimizer = first(model)
    take_steps(optimizer, range(2))
    save(model, optimizer, folder)
    take_steps(optimizer, range(2, 4))
    for resumed, alone in zip(models(layouts, dtype), (False, True), strict=True):
        optimizer = second(resumed)
        load(resumed, optimizer, folder, no_dist=alone)
        take_steps(optimizer, range(2, 4))
        assert_same(resumed, model, context=f"{alone=}")


def spec_resumes(name, folder):
    if takes_dense_gradients(name):
        build = functools.partial(make, name)
        resumes(build, build, [x for x in SMALL if takes(name, x[0])], folder)


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.one_in(2)
def test_two_ranks_resume_on_two_and_on_one(pair, name, tmp_path):
    pair(spec_resumes, name, tmp_path)


def test_combined_resumes_on_two_ranks_and_on_one(pair, tmp_path):
    pair(resumes, muon_and_adamw, muon_and_adamw, SMALL, tmp_path)


def adamw(model):
    return make("AdamW", model)


@pytest.mark.parametrize(
    "first, second",
    [(torch.optim.AdamW, adamw), (adamw, torch.optim.AdamW)],
    ids=["from torch", "to torch"],
)
def test_checkpoints_pass_between_torchs_adamw_and_ours(pair, first, second, tmp_path):
    pair(resumes, first, second, SMALL, tmp_path)


def saved_tensors(optimizer):
    entries = optimizer.state_dict()["state"].values()
    return tree_map(lambda x: whole(x).clone(), list(entries))


def rounded_states_come_back(kind, folder):
    model = models(LARGE, torch.bfloat16)[0]
    optimizer = make("AdamW", model, **ROUNDED[kind])
    take_steps(optimizer, range(3))
    save(model, optimizer, folder)
    saved = saved_tensors(optimizer)
    assert {"kahan": "compensation", "int8": "exp_avg.scale"}[kind] in saved[0]
    take_steps(optimizer, range(3, 5))
    for resumed, alone in zip(
        models(LARGE, torch.bfloat16), (False, True), strict=True
    ):
        optimizer = make("AdamW", resumed, **ROUNDED[kind])
        load(resumed, optimizer, folder, no_dist=alone)
        torch.testing.assert_close(saved_tensors(optimizer), saved, rtol=0, atol=0)
        take_steps(optimizer, range(3, 5))
        if not alone:
            assert_same(resumed, model, tolerance=0)


@pytest.mark.parametrize("kind", ROUNDED)
def test_kahan_and_int8_states_go_through(pair, kind, tmp_path):
    pair(rounded_states_come_back, kind, tmp_path)


def blocks_are_laid_anew(folder):
    def moments(optimizer):
        entries = optimizer.state.values()
        return [
            whole(Quantized().values("exp_avg", e, placement_of(e["exp_avg"])))
            for e in entries
        ]

    model = models(ASTRIDE, torch.float32)[0]
    optimizer = make("AdamW", model, state_dtype=torch.int8)
    take_steps(optimizer, range(2))
    save(model, optimizer, folder)
    for resumed, alone in zip(
        models(ASTRIDE, torch.float32), (False, True), strict=True
    ):
        second = make("AdamW", resumed, state_dtype=torch.int8)
        load(resumed, second, folder, no_dist=alone)
        # Rounded twice, each time by half of a coarse step at most.
        torch.testing.assert_close(
            moments(second), moments(optimizer), rtol=0.25, atol=1e-5
        )


def test_int8_blocks_that_lie_across_shards_are_rounded_again(pair, tmp_path):
    pair(blocks_are_laid_anew, tmp_path)


def resumes_with(options, name):
    model, resumed = models(SMALL)[0], models(SMALL)[0]
    optimizer, second = make(name, model), make(name, resumed)
    take_steps(optimizer, range(2))
    weights, states = get_state_dict(model, optimizer, options=options)
    set_state_dict(
        resumed,
        second,
        model_state_dict=weights,
        optim_state_dict=states,
        options=options,
    )
    for each in (optimizer, second):
        take_steps(each, range(2, 4))
    assert_same(resumed, model)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
@pytest.mark.parametrize("option", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_full_and_flattened_state_dicts(pair, option, name):
    pair(resumes_with, StateDictOptions(**{option: True}), name)


def resume_consolidated(model, optimizer, resumed, second):
    take_steps(optimizer, range(2))
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if optimizer.rank == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(copy.deepcopy(saved[0]))
    for each in (optimizer, second):
        take_steps(each, range(2, 4))


def zero_resumes(name):
    layouts = [(shape, None) for shape, _ in SMALL]
    model, resumed = models(layouts)
    optimizer, second = zero(name, list(model)), zero(name, list(resumed))
    resume_consolidated(model, optimizer, resumed, second)
    assert_same(resumed, model)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Prodigy"])
def test_zero_resumes_from_its_consolidated_state(pair, name):
    pair(zero_resumes, name)


def int8_under_fsdp2(options):
    def started(**settings):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(64, 72), mesh=init_device_mesh("cpu", (2,)))
        return model, make("AdamW", model.parameters(), **settings)

    def train(model, optimizer):
        model(torch.linspace(0, 1, 64)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = (started(state_dtype={"exp_avg": torch.int8}) for _ in "ab")
    train(*first)
    states = get_optimizer_state_dict(*first, options=options)
    json.dumps(states.get("param_groups"))
    if options.full_state_dict and options.cpu_offload:  # Only rank 0 has them.
        options.broadcast_from_rank0 = True
    second[0].load_state_dict(first[0].state_dict())
    set_optimizer_state_dict(*second, states, options=options)
    floats = started()
    floats[0].load_state_dict(first[0].state_dict())
    floats[1].load_state_dict(first[1].state_dict(dequantize=True))
    for each in (first, second, floats):
        train(*each)
    assert_same(list(second[0].parameters()), list(first[0].parameters()), tolerance=0)
    torch.testing.assert_close(whole(floats[0].weight), whole(first[0].weight))


@pytest.mark.parametrize(
    "options",
    [
        "full_state_dict cpu_offload",
        *(
            pytest.param(option, marks=pytest.mark.wide)
            for option in "full_state_dict cpu_offload flatten_optimizer_state_dict".split()
        ),
    ],
)
def test_int8_states_under_fsdp2(pair, options):
    pair(int8_under_fsdp2, StateDictOptions(**dict.fromkeys(options.split(), True)))


def zero_resumes_int8():
    model, resumed = models([((71, 64), None)] * 2, torch.float32)
    optimizer, second = (
        zero("AdamW", list(each), state_dtype="int8") for each in (model, resumed)
    )
    resume_consolidated(model, optimizer, resumed, second)
    assert_same(resumed, model, tolerance=0)


def test_zero_resumes_from_int8_states(pair):
    pair(zero_resumes_int8)


def sharded_compensation_is_folded():
    model, wide = models(LARGE, torch.bfloat16)[0], models(LARGE, torch.float32)[0]
    optimizer = make("AdamW", model, rounding="kahan")
    take_steps(optimizer, range(2))
    wide.load_state_dict(model.state_dict())
    make("AdamW", wide).load_state_dict(optimizer.state_dict())
    for p, q in zip(model, wide, strict=True):
        rest = whole(optimizer.state[p]["compensation"])
        assert rest.any() and torch.equal(whole(q), whole(p).float() + rest)


def test_a_sharded_compensation_is_folded_into_its_weight(pair):
    pair(sharded_compensation_is_folded)
