"""Ranks divide the matrices: what they compute, send and hold."""

import functools
import math
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.integration.pair import Pair
from tests.integration.support import assert_same, make, mesh, takes
from tests.support import IMPLEMENTATIONS, fed_step, params_of, random_tensors

SHAPES = [(8, 4), (8, 4), (8, 4), (5, 5), (5, 7), (1, 6), (3, 2, 3), (7,)]
"""With uneven shards, and with empty ones."""
EXACT = {
    "MuonAdamW": {"ns_dtype": "float32"},
    "NorMuon": {"ns_dtype": "float32"},
    "AdaMuon": {"ns_dtype": "float32"},
    # A longer side's factor starts singular, and rounding decides its null space's basis.
    "SOAP": {"precondition_frequency": 2, "max_precondition_dim": 5},
    "GaLore": {"rank": 2, "update_proj_gap": 2},
}


@pytest.fixture(scope="module")
def four():
    ranks = Pair(4)
    yield ranks
    ranks.stop()


def arrangement(kind):
    """How a tensor is placed, and the optimizer's keywords."""
    ranks = dist.get_world_size()
    if kind == "replicas":
        return torch.clone, {"replica_group": dist.group.WORLD}
    grid = mesh((ranks,) if kind == "rows" else (2, ranks // 2))

    def place(x):
        placements = {
            "rows": [Shard(0)],
            "tiles": [Shard(0), Shard(x.ndim - 1)],
            "hybrid": [Replicate(), Shard(0)],
        }[kind]
        return distribute_tensor(x.clone(), grid, placements, src_data_rank=None)

    return place, {"replica_group": grid.get_group(0)} if kind == "hybrid" else {}


class Run:
    def __init__(self, method, shapes, kind=None, dtype=torch.float64, **settings):
        self.place, keywords = arrangement(kind) if kind else (torch.clone, {})
        values = random_tensors([x for x in shapes if takes(method, x)], dtype=dtype)
        self.model = torch.nn.ParameterList(map(self.place, values))
        self.optimizer = make(method, self.model.parameters(), **keywords, **settings)

    def set_gradients(self, seed):
        for number, p in enumerate(self.model):
            (grad,) = random_tensors([p.shape], 100 * seed + number + 1, p.dtype)
            p.grad = self.place(grad)

    def steps(self, seeds):
        for seed in seeds:
            self.set_gradients(seed)
            fed_step(self.optimizer)
        return params_of(self.optimizer)


def agrees(method, kind, implementations=(None,), shapes=SHAPES, **settings):
    for implementation in implementations:
        chosen = EXACT.get(method, {}) | settings | {"implementation": implementation}
        ours, theirs = (Run(method, shapes, x, **chosen) for x in (kind, None))
        assert_same(ours.steps(range(4)), theirs.steps(range(4)), context=chosen)


@pytest.mark.parametrize(
    "method", ["MuonAdamW", "SOAP", "GaLore", "Kron", "ClippedGram"]
)
@pytest.mark.one_in(2)
def test_replicas_give_the_result_of_one_process(pair, method):
    pair(agrees, method, "replicas", IMPLEMENTATIONS)


@pytest.mark.parametrize("kind", ["rows", "replicas", "tiles", "hybrid"])
@pytest.mark.parametrize("method", ["MuonAdamW", "SOAP", "ClippedGram"])
@pytest.mark.one_in(3)
def test_four_ranks_give_the_result_of_one_process(four, method, kind):
    four(agrees, method, kind)


def test_each_shard_gets_its_own_part_of_a_random_draw(pair):
    pair(agrees, "Kron", "rows", ["foreach"], [(8, 4), (8, 4), (5, 4), (1, 6)])


@contextmanager
def traffic():
    """For each kind of collective, the bytes that this rank hands to it."""
    sent = Counter()

    class Meter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if "alltoall_base" in str(operation):
                sent["all-to-all"] += args[1].nbytes
            elif "c10d" in str(operation):
                sent[str(operation)] += 1
            return operation(*args, **kwargs or {})

    with Meter():
        yield sent


def measured(run, meter):
    run.steps(range(2))
    run.set_gradients(2)
    with meter as reading:
        run.optimizer.step()
    return reading


def costs_follow_the_formulas(method, kind):
    ranks, shapes = dist.get_world_size(), [(16, 8), (8, 24)] * 4
    elements = sum(map(math.prod, shapes))
    start = functools.partial(Run, method, shapes, dtype=torch.float32)
    share = (ranks - 1) / ranks
    each = {"rows": 4 * share / ranks, "replicas": 2 * share}[kind]
    assert measured(start(kind), traffic()) == {"all-to-all": each * elements}
    assert ranks > 2 or each <= 3

    runs = start(kind), start(None)
    own, whole = (measured(x, FlopCounterMode(display=False)) for x in runs)
    assert own.get_total_flops() * ranks == whole.get_total_flops() > 0


@pytest.mark.parametrize("kind", ["rows", "replicas"])
@pytest.mark.parametrize("method", ["Muon", "MuonAdamW"])
def test_the_bytes_and_the_work_of_each_rank(pair, four, method, kind):
    for ranks in (pair, four):
        ranks(costs_follow_the_formulas, method, kind)


def sends(method, times, more):
    runs = (Run(x, [(16, 8)] * 2, "rows", torch.float32) for x in (method, "Muon"))
    ours, muons = (measured(run, traffic())["all-to-all"] for run in runs)
    assert ours == times * muons + more


@pytest.mark.parametrize(
    ("method", "times", "more"),
    [("AdaMuon", 1, 8), ("NorMuon", 1.5, 0)],  # AdaMuon's owner also sends one float64.
)
def test_muons_relatives_send_only_what_this_step_reads(pair, method, times, more):
    pair(sends, method, times, more)


def blocks_stay(method, shape, keys, stays):
    shapes, settings = [shape] * 2, EXACT.get(method, {}) | keys
    agrees(method, "rows", IMPLEMENTATIONS, shapes, **keys)
    assert bool(measured(Run(method, shapes, "rows", **settings), traffic())) != stays


@pytest.mark.parametrize(
    ("shape", "keys", "stays"),
    [
        ((4, 6, 5), {"batch_dims": 1}, True),
        ((3, 6, 5), {"batch_dims": 1}, True),
        ((1, 6, 5), {"batch_dims": 1}, True),
        ((16, 5), {"split": 4}, True),
        ((12, 5), {"split": 3}, False),
    ],
)
@pytest.mark.parametrize("method", ["MuonAdamW", "NorMuon", "AdaMuon"])
def test_blocks_within_a_shard_send_nothing(pair, method, shape, keys, stays):
    pair(blocks_stay, method, shape, keys, stays)


def factors_are_divided(kind):
    runs = [Run("SOAP", [(4, 4)] * 4, x) for x in (kind, None)]
    for run in runs:
        run.steps(range(2))
    own, whole = (
        sum(entry["Q_0"].numel() for entry in run.optimizer.state.values())
        for run in runs
    )
    assert own * dist.get_world_size() == whole
    ours, theirs = (run.optimizer.state_dict()["state"] for run in runs)
    for key, entry in theirs.items():
        assert ours[key].keys() == entry.keys()
        assert_same([ours[key]["GG_1"]], [entry["GG_1"]])
    assert_same(*([run.optimizer.inspect(run.model[1])["update"]] for run in runs))
    assert "SOAP" in str(runs[0].optimizer.summary())


@pytest.mark.parametrize("kind", ["rows", "replicas"])
def test_factors_live_with_their_owner(pair, kind):
    pair(factors_are_divided, kind)


def continued(method, kind, folder, first, last):
    """Takes these steps, from the checkpoint before them to the one after."""
    run = Run(method, SHAPES, kind, **EXACT.get(method, {}))

    def saved():
        states = get_optimizer_state_dict(run.model, run.optimizer)
        return {"weights": run.model.state_dict(), "states": states}

    if first:
        dcp.load(found := saved(), checkpoint_id=folder / str(first))
        set_optimizer_state_dict(run.model, run.optimizer, found["states"])
    unbroken = Run(method, SHAPES, **EXACT.get(method, {}))
    assert_same(run.steps(range(first, last)), unbroken.steps(range(last)))
    dcp.save(saved(), checkpoint_id=folder / str(last))


@pytest.mark.parametrize("method", ["SOAP", "Shampoo"])
def test_factors_pass_to_another_number_of_ranks(pair, four, method, tmp_path):
    pair(continued, method, "rows", tmp_path, 0, 2)
    four(continued, method, "rows", tmp_path, 2, 4)
    pair(continued, method, "replicas", tmp_path, 4, 5)
    pair(continued, method, None, tmp_path, 5, 6)


def test_a_replica_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="must be a process group"):
        make("Muon", [torch.ones(2, 2)], replica_group=[0, 1])
