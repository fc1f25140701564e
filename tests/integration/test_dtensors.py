"""Steps on DTensors against the same steps on whole tensors."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.flop_counter import FlopCounterMode

from tests.configurations import configurations
from tests.devices.support import sample
from tests.integration.support import (
    LAYOUTS,
    SAMPLE,
    assert_same,
    class_of,
    collectives_of_a_step,
    make,
    mesh,
    placed,
    set_gradients,
    take_steps,
    takes,
    takes_dense_gradients,
    twin_parameters,
    whole,
)
from tests.support import IMPLEMENTATIONS, SPECS, WIDE, algorithm, random_tensors


def two_groups(params):
    return [{"params": params[::2]}, {"params": params[1::2]}]


def agree(build, layouts, context="", steps=3, build_whole=None):
    sharded, plain = twin_parameters(layouts)
    ours, theirs = build(two_groups(sharded)), (build_whole or build)(two_groups(plain))
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(steps))
    assert_same(sharded, plain, context=context)
    if hasattr(ours, "eval"):
        ours.eval()
        theirs.eval()
        assert_same(sharded, plain, context=context)


def layouts_for(name):
    return [layout for layout in LAYOUTS if takes(name, layout[0])]


def every_implementation_agrees(name, settings):
    if not takes_dense_gradients(name):
        with pytest.raises(RuntimeError, match="does not support dense gradients"):
            take_steps(make(name, twin_parameters(LAYOUTS[:1])[0]), range(1))
        return
    for each in settings:
        for implementation in IMPLEMENTATIONS:
            keywords = each | {"implementation": implementation}
            build = build_whole = functools.partial(make, name, **keywords)
            # Shards are multiplied as stacks, as foreach does it. A lone product differs
            # in its last bit, which is enough to turn the basis of a null space.
            if implementation == "single" and class_of(name).rule.decomposes:
                build_whole = functools.partial(build, implementation="foreach")
            agree(build, layouts_for(name), keywords, build_whole=build_whole)


@pytest.mark.parametrize("name", SAMPLE)
def test_shards_give_the_result_of_whole_tensors(pair, name):
    settings = [{}]
    if WIDE and name in SPECS:
        settings = configurations(algorithm(name), class_of(name), 3)
    pair(every_implementation_agrees, name, settings)


def capturable_agrees(name):
    agree(lambda groups: make(name, groups, capturable=True), layouts_for(name))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Extremes", "Gram"])
def test_capturable_steps_on_shards(pair, name):
    pair(capturable_agrees, name)


def misplaced_gradients_agree(name):
    layouts = [((5, 4), Shard(0)), ((5, 4), Replicate()), ((5, 4), Shard(1))]
    sharded, plain = twin_parameters(layouts)
    ours, theirs = make(name, sharded), make(name, plain)
    for seed in range(4):
        shares = random_tensors([(5, 4)] * 2, seed, torch.float64)
        for p, q in zip(sharded, plain, strict=True):
            q.grad = sum(shares)
            p.grad = DTensor.from_local(shares[dist.get_rank()], mesh(), [Partial()])
            if seed == 2:
                p.grad = placed(q.grad, Shard(1))
        ours.step()
        theirs.step()
    assert_same(sharded, plain)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Gram"])
def test_partial_and_otherwise_placed_gradients_are_redistributed(pair, name):
    pair(misplaced_gradients_agree, name)


def inspection_agrees():
    updates = []
    for params in twin_parameters(LAYOUTS):
        optimizer = make("Lamb", params)
        take_steps(optimizer, range(2))
        updates.append(optimizer.inspect(params[3])["update"])
    assert_same(updates[:1], updates[1:])


def test_inspect_shows_the_whole_parameter(pair):
    pair(inspection_agrees)


def tables_agree(name):
    """The matrices are square, as rounding decides the basis of a singular factor."""
    tables, ways = [], (Shard(0), Shard(1), Replicate(), None)
    layouts = [((size, size), way) for size in (5, 1) for way in ways]
    for params in twin_parameters(layouts):
        optimizer = make(name, params)
        take_steps(optimizer, range(2))
        params[1].grad = None
        bad = whole(params[0].grad).clone()
        bad[-1, 0] = math.nan  # Only the second rank holds it.
        clean = optimizer.inspect().rows
        params[0].grad = placed(bad, getattr(params[0], "placements", [None])[0])
        sources = optimizer.inspect().sources
        assert [(x.name, x.nonfinite.kind) for x in sources] == [
            ("group 0 #0", "gradient")
        ]
        tables.append([[x.weights, x.gradient, x.update, x.states] for x in clean])
    torch.testing.assert_close(*tables)


@pytest.mark.parametrize(
    "name", sample(["AdamW", "Adafactor", "Muon", "SOAP", "Prodigy"], "SOAP", "Prodigy")
)
def test_every_rank_gets_the_table_of_the_whole_model(pair, name):
    pair(tables_agree, name)


def sums_span_the_process_group():
    params = random_tensors([(3,), (3,)])
    for p, size in zip(params, (1.0, math.inf), strict=True):
        p.grad = torch.full_like(p, size)
    rank = dist.get_rank()
    (row,) = make("Lamb", [params[rank]], process_group=dist.group.WORLD).inspect().rows
    assert row.nonfinite.kind == ["sum", "gradient"][rank]


def test_the_table_shows_what_comes_from_another_ranks_parameters(pair):
    pair(sums_span_the_process_group)


def a_nan_spreads_as_in_one_process():
    sharded, plain = twin_parameters([((4, 2), Shard(0))])
    for row in (0, 3):
        grad = torch.ones(4, 2, dtype=torch.float64)
        grad[row, 0] = math.nan
        sharded[0].grad = placed(grad, Shard(0))
        with torch.no_grad():
            sharded[0].fill_(1)
        make("Extremes", sharded).step()
        assert whole(sharded[0]).isnan().all()


def test_a_nan_on_one_rank_reaches_the_maximum_of_both(pair):
    pair(a_nan_spreads_as_in_one_process)


def collectives(name, copies, **keywords):
    layouts = [((6, 4), Shard(0)), ((5, 7), Shard(0)), ((4, 6), Shard(1))] * copies
    optimizer = make(name, two_groups(twin_parameters(layouts)[0]), **keywords)
    take_steps(optimizer, range(2))
    return collectives_of_a_step(optimizer)


TRIPS = {
    "SOAP": (4, 0),  # Elementwise work stands between two matrix operations.
    "KLSOAP": (4, 0),
    "AdaMuon": (3, 1),  # A norm, and the owner hands out the factor from it.
    "BlockedShampoo": (2, 1),  # A norm.
    "Gram": (3, 1),  # A norm, and the owner hands out a scalar state.
    "ClippedGram": (3, 0),  # The owners hand out their shares of a total.
    "Kron": (3, 2),  # The owner hands out its streams, and columns are gathered.
    "APOLLO": (0, 2),  # By default it has no projection, yet columns are gathered.
    "GaLore": (0, 0),  # By default it has no projection.
}
"""A matrix method's all-to-alls and all-reduces, unless it takes one way in and one out."""


def collectives_are_few(name):
    if not takes_dense_gradients(name):
        return
    rule = class_of(name).rule
    # A stage's sums travel together, and so do its maxima.
    kinds = [
        {
            output.action == "amax"
            for output in stage.outputs
            if output.action != "store"
        }
        for stage in rule.stages.each
    ]
    most = 0 if rule.reach == "element" else sum(map(len, kinds))
    if name in SPECS and algorithm(name).program.draws:
        most = 2  # It gathers what is sharded along a later dimension.
    for implementation in IMPLEMENTATIONS if WIDE else [None]:
        found = collectives(name, 3, implementation=implementation)
        if rule.reach == "matrix":
            swaps = sum("alltoall" in operation for operation in found)
            counts = swaps, len(found) - swaps
            assert counts == TRIPS.get(name, (2, 0)), (implementation, found)
        else:
            assert len(found) <= most, (implementation, found)


@pytest.mark.parametrize("name", SAMPLE)
def test_no_collective_for_an_elementwise_spec_and_else_one_a_stage(pair, name):
    pair(collectives_are_few, name)


def collectives_are_counted():
    assert len(collectives("Adafactor", 1)) == len(collectives("Adafactor", 4)) == 2
    assert len(collectives("Muon", 1)) == len(collectives("Muon", 4)) == 2


def test_the_number_of_collectives_does_not_grow_with_the_tensors(pair):
    pair(collectives_are_counted)


def local_shards_take_the_kernel():
    optimizer = make("AdamW", twin_parameters(LAYOUTS)[0])
    take_steps(optimizer, range(3))
    assert set(optimizer.routes().values()) == {("native", "")}
    with mock.patch(
        "optgen.optim._runtime.core.engine.Plan", side_effect=AssertionError
    ):
        take_steps(optimizer, range(3, 5))


def test_an_elementwise_spec_runs_its_kernel_on_shards_and_keeps_its_plan(pair):
    pair(local_shards_take_the_kernel)


def muons_work(params, grouped=False):
    optimizer = make("Muon", [{"params": [p]} for p in params] if grouped else params)
    set_gradients(optimizer, 0)
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops()


def matrices_are_shared_out(shapes, grouped):
    sharded, plain = twin_parameters([(shape, Shard(0)) for shape in shapes])
    own = plain[dist.get_rank() :: 2]
    assert muons_work(sharded, grouped) == muons_work(own) > 0


@pytest.mark.parametrize("grouped", [False, True], ids=["one group", "a group each"])
@pytest.mark.parametrize(
    "shapes", [[(6, 4)] * 4, [(6, 4), (4, 6), (5, 5), (7, 3)]], ids=["alike", "unlike"]
)
def test_each_rank_steps_half_of_the_matrices(pair, shapes, grouped):
    pair(matrices_are_shared_out, shapes, grouped)


def waves_agree():
    with mock.patch("optgen.optim._runtime.sharded.exchange.GATHERED_AT_ONCE", 1):
        agree(lambda groups: make("Gram", groups), layouts_for("Gram"))
        assert len(collectives("Gram", 3)) > 2


def test_large_matrices_are_gathered_a_few_at_a_time(pair):
    pair(waves_agree)


def replicas_round_alike(name, keywords):
    torch.manual_seed(dist.get_rank())
    layouts = [((70, 64), Replicate()), ((70, 64), None)]
    params = twin_parameters(layouts, torch.bfloat16)[0]
    take_steps(make(name, params, **keywords), range(3))
    for p in params:
        here = (p.to_local() if isinstance(p, DTensor) else p).detach().float()
        first = here.clone()
        dist.broadcast(first, 0)
        assert torch.equal(here, first)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@pytest.mark.parametrize(
    "keywords",
    [{"rounding": "stochastic"}, {"rounding": "kahan", "state_dtype": torch.int8}],
    ids=["stochastic", "kahan and int8"],
)
def test_replicas_round_alike_whatever_their_seeds(pair, name, keywords):
    pair(replicas_round_alike, name, keywords)


def shards_round_as_the_whole(name, implementation):
    layouts = [((71, 64), Shard(0)), ((9,), Shard(0))][: 1 if name == "Muon" else 2]
    sharded, whole = twin_parameters(layouts, torch.bfloat16)
    for params in (sharded, whole):
        keywords = {"rounding": "stochastic", "implementation": implementation}
        take_steps(make(name, params, **keywords), range(3))
    for p, q in zip(sharded, whole, strict=True):
        assert torch.equal(p.full_tensor(), q)


@pytest.mark.parametrize(
    "name, implementation",
    [*(("AdamW", each) for each in IMPLEMENTATIONS), ("Muon", "native")],
)
def test_shards_of_rows_draw_the_bits_of_the_unsharded_run(pair, name, implementation):
    pair(shards_round_as_the_whole, name, implementation)


def other_shards_round_apart():
    (p,), _ = twin_parameters([((64, 64), Shard(1))], torch.bfloat16)
    p.detach().fill_(1.5)
    p.grad = torch.ones_like(p)
    make("SGD", [p], lr=2**-8, rounding="stochastic").step()
    left, right = p.detach().full_tensor().chunk(2, dim=1)
    assert 0.4 < (left == right).float().mean() < 0.6


def test_shards_of_columns_share_no_bits(pair):
    pair(other_shards_round_apart)
