"""A rank whose kernels fail goes on with foreach, beside ranks that keep theirs."""

import pytest
import torch.distributed as dist
from torch.distributed.tensor import Shard

from tests.integration.support import assert_same, make, take_steps, twin_parameters


def ranks_agree(name):
    # Together these are more than foreach's usual batch, and less than a kernel's.
    sharded, plain = twin_parameters([((512, 400), Shard(0))] * 2)
    own = ("native", "foreach")[dist.get_rank()]
    take_steps(make(name, sharded, implementation=own), range(2))
    take_steps(make(name, plain, implementation="foreach"), range(2))
    assert_same(sharded, plain)


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "Prodigy"])
def test_shards_are_batched_alike_by_every_implementation(pair, name):
    pair(ranks_agree, name)
