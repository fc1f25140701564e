"""A model trained under each of torch's wrappers, against the same model in one process."""

import copy
import functools
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

from optgen.optim._runtime.combined import Combined
from tests.integration.pair import RANKS, Pair
from tests.integration.support import (
    SAMPLE,
    assert_same,
    class_of,
    make,
    mesh,
    take_steps,
    takes,
    takes_dense_gradients,
    twin_parameters,
    whole,
)
from tests.support import ROOT, random_tensors


def network():
    """Its five and its one row give uneven and empty shards."""
    torch.manual_seed(0)
    layers = nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1)
    return nn.Sequential(*layers).double()


def trainable(name, model):
    return [p for p in model.parameters() if takes(name, p.shape)]


def backward(model, seed, split):
    """With `split`, each rank sees its part of the batch."""
    inputs, targets = random_tensors([(8, 3), (8, 1)], seed, torch.float64)
    if split:
        inputs, targets = (x.chunk(RANKS)[dist.get_rank()] for x in (inputs, targets))
    model.zero_grad()
    nn.functional.mse_loss(model(inputs), targets).backward()


def train(model, optimizer, split, steps=range(3)):
    for seed in steps:
        backward(model, seed, split)
        optimizer.step()


def train_beside_one_process(ours, optimizer, build, split=True):
    theirs = network()
    plain = build(theirs)
    for seed in range(3):
        backward(ours, seed, split)
        backward(theirs, seed, split=False)
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_same([p.grad], [q.grad])
            # Ranks add in another order, and the last bit of a gradient decides which
            # eigenvectors span a null space.
            q.grad.copy_(whole(p.grad))
        optimizer.step()
        plain.step()
    assert_same(ours.parameters(), theirs.parameters())
    pairs = zip(theirs.parameters(), network().parameters(), strict=True)
    assert not all(torch.equal(*each) for each in pairs)


def sharded(model, shape=(RANKS,)):
    fully_shard(model[2], mesh=mesh(shape))
    return fully_shard(model, mesh=mesh(shape))


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, mesh(), plan)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "ddp with bucket views": functools.partial(
        nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True
    ),
    "fully_shard": sharded,
    "hybrid, sharded": functools.partial(sharded, shape=(1, RANKS)),
    "hybrid, replicated": functools.partial(sharded, shape=(RANKS, 1)),
    "tensor parallel": tensor_parallel,
}


def agrees_when_wrapped(wrapper, build):
    ours = WRAPPERS[wrapper](network())
    train_beside_one_process(ours, build(ours), build, wrapper != "tensor parallel")


def agrees_in_every_wrapper(name):
    for wrapper in WRAPPERS if takes_dense_gradients(name) else ():
        agrees_when_wrapped(wrapper, lambda model: make(name, trainable(name, model)))


@pytest.mark.parametrize("name", SAMPLE)
def test_ddp_fsdp2_and_tensor_parallel_give_the_result_of_one_process(pair, name):
    pair(agrees_in_every_wrapper, name)


def two_dimensional(model):
    grid = mesh((RANKS, RANKS))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, grid["shards"], plan)
    return fully_shard(model, mesh=grid["replicas"])


def agrees_on_a_grid(name):
    def build(model):
        return make(name, trainable(name, model))

    ours = two_dimensional(network())
    train_beside_one_process(ours, build(ours), build, split=False)


@pytest.mark.wide
def test_fully_shard_over_tensor_parallel_on_four_ranks():
    ranks = Pair(RANKS * RANKS)
    try:
        for name in ("AdamW", "Adafactor", "Muon", "Prodigy", "Axes", "Gram"):
            ranks(agrees_on_a_grid, name)
    finally:
        ranks.stop()


def muon_and_adamw(model):
    return Combined(
        make("Muon", [p for p in model.parameters() if p.ndim == 2]),
        make("AdamW", [p for p in model.parameters() if p.ndim != 2]),
    )


def test_combined_runs_under_fully_shard(pair):
    pair(agrees_when_wrapped, "fully_shard", muon_and_adamw)


def sparse_gradients_agree():
    ours = nn.Embedding(9, 3, sparse=True).double()
    theirs = copy.deepcopy(ours)
    rows = torch.tensor([[1, 4], [4, 7]])
    for model, seen in (
        (nn.parallel.DistributedDataParallel(ours), rows[dist.get_rank()]),
        (theirs, rows),
    ):
        optimizer = make("SparseAdam", model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(seen).square().mean().backward()
            optimizer.step()
    assert_same(ours.parameters(), theirs.parameters())


def test_sparse_gradients_under_ddp(pair):
    pair(sparse_gradients_agree)


def zero(name, params, **keywords):
    shared = {"process_group": dist.group.WORLD} if class_of(name).rule.totals else {}
    constructor = functools.partial(make, name, **shared)
    return ZeroRedundancyOptimizer(params, constructor, **keywords)


def agrees_under_zero(name):
    if not takes_dense_gradients(name):
        return
    ours = nn.parallel.DistributedDataParallel(network())

    def groups(model):  # The second has nothing for one of the ranks.
        params = trainable(name, model)
        return [{"params": params[:-1]}, {"params": params[-1:]}]

    optimizer = zero(name, groups(ours), parameters_as_bucket_view=True)
    train_beside_one_process(ours, optimizer, lambda model: make(name, groups(model)))


@pytest.mark.parametrize("name", SAMPLE)
def test_zero_gives_the_result_of_one_process(pair, name):
    pair(agrees_under_zero, name)


def a_rank_without_parameters_joins_in(name):
    ours, theirs = twin_parameters([((4, 3), None)])
    take_steps(zero(name, ours), range(3))
    take_steps(make(name, theirs), range(3))
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["Axes", "Extremes", "ClippedGram"])
def test_zero_with_fewer_parameters_than_ranks(pair, name):
    pair(a_rank_without_parameters_joins_in, name)


def the_manuals_switch_works():
    page = (ROOT / "docs" / "distributed.md").read_text()
    names = {"dist": dist}
    exec(re.search(r"def switch.*?\n\n", page, re.DOTALL)[0], names)
    ours, theirs = twin_parameters([((4, 3), None), ((5,), None)])
    optimizer = ZeroRedundancyOptimizer(ours, class_of("AdamWScheduleFree"))
    plain = class_of("AdamWScheduleFree")(theirs)
    for _ in range(2):
        names["switch"](optimizer, "train")
        plain.train()
        for each in (optimizer, plain):
            take_steps(each, range(3))
        names["switch"](optimizer, "eval")
        plain.eval()
        assert_same(ours, theirs)


def test_schedule_free_under_zero(pair):
    pair(the_manuals_switch_works)


def zero_needs_the_process_group():
    with pytest.raises(ValueError, match=r"partial\(Axes, process_group="):
        ZeroRedundancyOptimizer(
            network().parameters(), class_of("Axes"), process_group=dist.group.WORLD
        )
    ZeroRedundancyOptimizer(network().parameters(), class_of("Adafactor"))
    class_of("Axes")(network().parameters())


def test_zero_refuses_a_sum_over_parameters_that_would_miss_other_ranks(pair):
    pair(zero_needs_the_process_group)


def flattening_is_noticed(use_orig_params):
    model = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(ValueError, match="only supports 2D"):
        make("Muon", model.parameters())
    for name in ("Adafactor", "Axes"):
        with pytest.warns(UserWarning, match="have been flattened"):
            train(model, make(name, model.parameters()), True, range(1))


def elementwise_specs_agree_when_flattened(use_orig_params):
    theirs = network()
    ours = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*flattened")
        train(ours, make("AdamW", ours.parameters()), split=True)
    train(theirs, make("AdamW", theirs.parameters()), split=False)
    with FullyShardedDataParallel.summon_full_params(ours):
        assert_same(ours.parameters(), theirs.parameters())


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize(
    "scenario", [flattening_is_noticed, elementwise_specs_agree_when_flattened]
)
def test_fsdp1(pair, scenario, use_orig_params):
    pair(scenario, use_orig_params)


def test_a_flat_buffer_put_in_the_place_of_matrices_is_noticed():
    """DeepSpeed's first two stages do this to an optimizer that is already built."""
    optimizer = make("Adafactor", network().parameters())
    group = optimizer.param_groups[0]
    group["params"] = [nn.utils.parameters_to_vector(group["params"]).detach()]
    with pytest.warns(UserWarning, match="have been flattened"):
        take_steps(optimizer, range(1))
