"""Follows a step's equations on shapes alone, to find a misfit before any tensor changes."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.scalars import Value, number
from ..core.terms import Unsteppable
from .stacks import Dim, reduced_axes

Sizes = tuple[int, ...]


class Shape(NamedTuple):
    """A value's shape. A misfit is passed on, as it counts only in an arm that runs."""

    sizes: Sizes = ()
    misfit: str = ""
    smaller: Sizes | None = None
    """A smaller shape that the value may stand for, after a choice made by tensors."""

    @classmethod
    def of(cls, sizes: Sequence[Value]) -> "Shape":
        if all(-1 < number(size) < math.inf for size in sizes):
            return cls(tuple(map(int, sizes)))
        return cls(misfit=f"{tuple(sizes)} are not the sizes of a tensor")

    def check(self, equation: str, runs: bool | None = True) -> "Shape":
        if self.misfit and runs is not False:
            raise Unsteppable(f"shapes do not fit in `{equation}`: {self.misfit}")
        return self

    def __and__(self, other: "Shape") -> "Shape":
        """The shape of an elementwise result."""
        if self.misfit or other.misfit:
            return self if self.misfit else other
        sizes = _broadcast(self.sizes, other.sizes)
        if sizes is None:
            return Shape(misfit=f"{self.sizes} and {other.sizes} do not broadcast")
        if self.smaller is None and other.smaller is None:
            return Shape(sizes)
        least = (x.sizes if x.smaller is None else x.smaller for x in (self, other))
        return _between(sizes, _broadcast(*least) or ())

    def unless(
        self, test: bool | None, other: "Shape", repeats_numbers: bool = True
    ) -> "Shape":
        """`other if test else self`. Where tensors decide (None), both are computed."""
        if test is not None:
            return other if test else self
        both = self & other
        if both.misfit or both.smaller is not None:
            return both
        arms = [x.sizes for x in (self, other) if x.sizes or not repeats_numbers]
        return _between(both.sizes, min(arms, key=math.prod, default=()))

    def into(self, target: "Shape") -> "Shape":
        """As the value of the parameter or a state, which keeps its own shape."""
        both = self & target
        if self.misfit or target.misfit:
            return both
        if both.misfit or math.prod(both.sizes) != math.prod(target.sizes):
            return Shape(misfit=f"{self.sizes} does not broadcast to {target.sizes}")
        return target

    def certain(self) -> "Shape":
        """For a sum or a matrix operation, whose result depends on the very shape."""
        if self.smaller is None:
            return self
        return Shape(
            misfit=f"a choice that tensors make has arms of shapes {self.smaller} and "
            f"{self.sizes}; do this operation inside each arm"
        )

    def reduced(self, dim: Dim, parameter: "Shape") -> "Shape":
        axes = reduced_axes(dim, len(parameter.sizes))
        both = (
            tuple(1 if axis in axes else n for axis, n in enumerate(sizes, -len(sizes)))
            for sizes in (
                self.sizes,
                self.sizes if self.smaller is None else self.smaller,
            )
        )
        return self if self.misfit else _between(*both)

    def _matrix(self) -> tuple[Sizes, int, int]:
        *lead, rows, columns = (1,) * (2 - len(self.sizes)) + self.sizes
        return tuple(lead), rows, columns

    def _resized(self, sizes: Sizes) -> "Shape":
        known = self.certain()
        return known if known.misfit else Shape(sizes)

    def __matmul__(self, other: "Shape") -> "Shape":
        (a, rows, inner), (b, other_inner, columns) = self._matrix(), other._matrix()
        if self.misfit or other.certain().misfit:
            return self if self.misfit else other.certain()
        lead = _broadcast(a, b)
        if lead is None or inner != other_inner:
            return Shape(
                misfit=f"{self.sizes} and {other.sizes} have no matrix product"
            )
        return self._resized((*lead, rows, columns))

    def transpose(self) -> "Shape":
        lead, rows, columns = self._matrix()
        return self._resized((*lead, columns, rows))

    def reshape(self, sizes: Sequence[Value]) -> "Shape":
        known = Shape.of([1 if size == -1 else size for size in sizes])
        if self.misfit or known.misfit:
            return self if self.misfit else known
        free = math.prod(self.sizes) // max(math.prod(known.sizes), 1)
        wanted = tuple(map(int, sizes))
        result = tuple(free if size == -1 else size for size in wanted)
        if wanted.count(-1) > 1 or math.prod(result) != math.prod(self.sizes):
            return Shape(misfit=f"{self.sizes} cannot be reshaped to {wanted}")
        return self._resized(result)

    def leading(self, count: Value) -> "Shape":
        if not math.isfinite(number(count)):
            return Shape(misfit=f"{count} is not a number of columns")
        *lead, columns = self.sizes or (1,)
        return self._resized((*lead, len(range(columns)[: int(count)])))

    def take(self, order: "Shape") -> "Shape":
        (a, rows, columns), (b, order_rows, taken) = self._matrix(), order._matrix()
        if self.misfit or order.certain().misfit:
            return self if self.misfit else order.certain()
        lead = _broadcast((*a, rows), (*b, order_rows))
        if lead is None or taken > columns:
            return Shape(
                misfit=f"{order.sizes} is no order of the columns of {self.sizes}"
            )
        return self._resized((*lead, taken))

    def square(self) -> "Shape":
        _, rows, columns = self._matrix()
        if rows == columns or self.misfit:
            return self
        return Shape(misfit=f"{self.sizes} is not square, as {(rows, rows)} would be")

    def factor(self, decomposition: str, index: int) -> "Shape":
        lead, rows, columns = self._matrix()
        rank = min(rows, columns)
        factors = {
            "eigh": ((1, rank), (rank, rank)),
            "qr": ((rows, rank), (rank, columns)),
            "svd": ((rows, rank), (1, rank), (columns, rank)),
        }
        return self._resized((*lead, *factors[decomposition][index]))


def shape_through(function: Callable[..., Tensor], *operands: Any) -> Shape:
    """The shape of what `function` gives, found by running it on meta tensors."""
    shapes = [x.certain() for x in operands if isinstance(x, Shape)]
    if misfit := next((x for x in shapes if x.misfit), None):
        return misfit
    arguments = [
        torch.empty(x.sizes, device="meta") if isinstance(x, Shape) else x
        for x in operands
    ]
    try:
        return Shape(tuple(function(*arguments).shape))
    except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError) as error:
        name, why = (
            function.__name__.removesuffix("_part"),
            str(error).partition("\n")[0],
        )
        sizes = " and ".join(str(x.sizes) for x in shapes)
        return Shape(misfit=f"`{name}` has no value for {sizes}: {why}")


def _between(sizes: Sizes, smaller: Sizes) -> Shape:
    return Shape(sizes, "", smaller if math.prod(smaller) < math.prod(sizes) else None)


def _broadcast(a: Sizes, b: Sizes) -> Sizes | None:
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


@functools.lru_cache(maxsize=1024)
def _follow(function: Callable[..., None], sizes: Sizes, *values: Value) -> None:
    function(Shape(sizes), *values)


def check_shapes(
    function: Callable[..., None], sizes: Sequence[int], *values: Value
) -> None:
    """Calls `function` with the parameter's shape, once for each set of `values`."""
    if all(sizes):  # A parameter with no elements takes no step.
        unread = (
            None if isinstance(x, Tensor) and not x.is_floating_point() else x
            for x in values
        )
        _follow(function, tuple(sizes), *unread)
