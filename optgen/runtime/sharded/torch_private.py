"""The private names of DTensor that are used."""

from typing import Any

from torch import Tensor


def local_shard(tensor: Any) -> Tensor:
    """`to_local()` without its cost."""
    local: Tensor = tensor._local_tensor
    return local


def pieces_before_sharding(placement: Any) -> int:
    """A `_StridedShard`'s factor, as `fully_shard` over tensor parallelism sets it."""
    return int(getattr(placement, "split_factor", 1))
