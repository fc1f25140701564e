"""The seam for where a tensor's elements live."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor


class Placement:
    """That of a plain tensor, which holds all of its elements."""

    sharded = False

    def local(self, tensor: Tensor) -> Tensor:
        """The elements that this rank holds."""
        return tensor

    def whole(self, tensor: Tensor) -> Tensor:
        """All of the elements. Every rank must ask."""
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is placed in this way."""
        return True

    def place(self, tensor: Tensor) -> Tensor:
        """`tensor`, placed in this way."""
        return tensor

    def offset(self) -> int:
        """The number from which this rank's elements count, for random bits."""
        return 0

    def is_one_run(self) -> bool:
        """Whether every rank's elements are consecutive in the whole tensor."""
        return True

    def batch_key(self, elementwise: bool) -> Hashable:
        """What the parameters of one batch must agree on."""
        return None

    def agree(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> bool:
        """Whether each gradient is placed as its parameter is."""
        return True

    def matrix_adapter(self) -> Callable[..., Any] | None:
        """The adapter that makes parameters whole, if matrix operations need one."""
        return None


UNSHARDED = Placement()


def unsharded(tensor: Tensor) -> Placement:
    return UNSHARDED
