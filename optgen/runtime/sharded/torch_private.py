"""The one private name of DTensor that is used."""

from typing import Any

from torch import Tensor


def local_shard(tensor: Any) -> Tensor:
    """`to_local()` without its cost."""
    local: Tensor = tensor._local_tensor
    return local
