"""Shards on the CPU under a mesh of GPUs, as `CPUOffloadPolicy` leaves them. The ranks
and the tensors are fake; the values of sharded steps are in `tests/integration`."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from optgen.optim._runtime.sharded.placement import placement_of
from tests.devices.fakes import assert_steps_at_home, fake_devices
from tests.devices.recorded_graph import RecordedGraph, tensors_in
from tests.devices.support import DENSE, sample
from tests.support import make, shapes_for


@contextmanager
def ranks(backend, rank, count):
    dist.init_process_group(backend, store=FakeStore(), rank=rank, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def gpus():
    """A mesh that, like NCCL's, has no collectives on the CPU."""
    with ranks("cuda:fake", 1, 2):
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
        with fake_devices() as traffic:
            yield mesh
    assert traffic.collectives <= {"cuda"}


def sharded(mesh, shape, device, dtype=torch.float32):
    whole = torch.ones(shape, dtype=dtype, device="cuda")
    p = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).to(device)
    p.grad = torch.ones_like(p)
    return p


@pytest.fixture
def shapes(name):
    return shapes_for(name, [(70, 64), (70, 64), (5,)])


@pytest.mark.parametrize("devices", sample(["cpu", "cpu cuda"], "cpu"))
@pytest.mark.parametrize("name", sample(DENSE, "Adafactor", "Muon"))
def test_a_step(name, shapes, gpus, devices):
    params = [sharded(gpus, x, device) for x in shapes for device in devices.split()]
    assert_steps_at_home(make(name, params, foreach=True))


def test_a_partial_gradient(gpus):
    p = sharded(gpus, (6, 4), "cpu")
    p.grad = DTensor.from_local(torch.ones(6, 4), gpus, [Partial()]).to("cpu")
    assert_steps_at_home(make("AdamW", [p], foreach=True))


def test_rounding_and_a_checkpoint_of_int8_states(gpus):
    p = sharded(gpus, (70, 64), "cpu", torch.bfloat16)
    stepped = make("AdamW", [p], foreach=True, rounding="kahan", state_dtype=torch.int8)
    assert_steps_at_home(stepped)
    saved = stepped.state_dict()
    assert {x.device.type for x in tensors_in(saved["state"])} == {"cpu"}
    stepped.load_state_dict(saved)
    assert_steps_at_home(stepped)


PLACEMENTS = [
    (Shard(0), Replicate()),
    (Shard(1), Shard(0)),
    (Shard(0), Shard(0)),
    (_StridedShard(0, split_factor=3), Shard(0)),
    (_StridedShard(0, split_factor=3), Replicate()),
]


@pytest.mark.parametrize("rank", sample(range(6), 1, 5))
def test_a_ranks_part_is_the_one_that_torch_gives_it(rank):
    with ranks("fake", rank, 6):
        mesh = DeviceMesh("cpu", torch.arange(6).view(2, 3))
        for placements in PLACEMENTS:
            for rows in (1, 5, 12, 13):
                whole = torch.arange(1.0, 4 * rows + 1).view(rows, 4)
                p = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                with RecordedGraph().capture() as graph:
                    sharding = placement_of(p)
                    part = sharding.part(whole)
                    back = sharding.embed(part, 0.0)
                    sharding.offset()
                graph.replay()
                assert torch.equal(part, p.to_local())
                assert torch.equal(back, whole * torch.isin(whole, part))
