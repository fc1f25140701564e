"""Lowers the operations that stay with torch, by their rows in the table."""

import functools
from collections.abc import Callable, Mapping

from optgen.errors import SpecError
from optgen.ir import build
from optgen.ir.nodes import Kind, Node, Type, const, make
from optgen.ir.ranks import at_least_one, from_the_end, rank_of
from optgen.operations import MATRIX_OPERATIONS

WRITTEN = (*MATRIX_OPERATIONS.keys() - {"split_part"}, "split")
"""The names that a spec has for them."""


class MatrixLowering:
    """`hold` puts a value in a variable of its own, and `insist` requires a test to hold.
    `ranks` are those of the variables."""

    def __init__(
        self,
        hold: Callable[[Node, str], Node],
        insist: Callable[[Node, str], None],
        ranks: Mapping[Node, Node],
    ) -> None:
        self._hold, self._insist, self._ranks = hold, insist, ranks

    def value(self, op: str, args: list[Node]) -> Node:
        if op == "split":
            return self._split(*args)
        if op == "concat":
            if args[0].op != "tuple" or not args[0].args:
                raise SpecError(
                    "`concat` takes a tuple of tensors, as in `concat((a, b), 0)`"
                )
            args = [*args[0].args, args[1]]
        elif op == "unfold":
            args = [*args, at_least_one(rank_of(args[0], self._ranks))]
        elif op in ("take", "put"):
            return self._by_order(op, args)
        return self._operation(op, args)

    def _operation(self, op: str, args: list[Node]) -> Node:
        row = MATRIX_OPERATIONS[op]
        count = len(args) - len(row.hoisted)
        tensors = [_tensor(op, arg) for arg in args[:count]]
        hoisted = [
            self._hoisted(op, role, arg, tensors)
            for role, arg in zip(row.hoisted, args[count:], strict=True)
        ]
        if row.rank == "sizes":
            check_sizes(op, hoisted[-1])
        if row.results == 1:
            return make(op, *tensors, *hoisted, kind=Kind.SHAPED)
        factors = self._hold(make(op, *tensors, type=Type.RAW), "factors")
        results = (make("result", factors, attr=i) for i in range(row.results))
        return make("tuple", *results, type=Type.RAW)

    def _hoisted(self, op: str, role: str, value: Node, tensors: list[Node]) -> Node:
        if value.kind > Kind.HOST:
            raise SpecError(
                f"the sizes in `{_title(op)}` must follow from hyperparameters and shapes"
            )
        if role != "dim":
            return value
        together = make("tuple", *tensors, type=Type.RAW)
        rank = at_least_one(rank_of(together, self._ranks))
        # Beyond the value's own dimensions lies that of a stack. A vector counts as a row.
        if value.attr not in (0, -1, -2):
            needed = const(value.attr + 1 if value.attr > 0 else -value.attr)
            has_it = build.elementwise("ge", rank, needed)
            self._insist(
                has_it, f"{{}} names a dimension, {value.attr:g}, that its tensor lacks"
            )
        return from_the_end(value, rank)

    def _by_order(self, op: str, args: list[Node]) -> Node:
        """Rows are the columns of the transpose."""
        count = MATRIX_OPERATIONS[op].tensors or 0
        x, order, *values = args[:count]
        values = [build.convert(build.number(each), Kind.SHAPED) for each in values]
        if len(args) == count:
            return self._operation(op, [x, order, *values])
        transposed = functools.partial(self.value, "transpose")
        x, *values = (transposed([_tensor(op, each)]) for each in (x, *values))
        return transposed([self._operation(op, [x, order, *values])])

    def _split(self, x: Node, sizes: Node, dim: Node) -> Node:
        """Where the sizes do not say how many parts there are, `part_of` is told."""
        whole = self._hold(_tensor("split", x), "whole")
        parts = make("split", whole, sizes, dim, type=Type.RAW)
        if sizes.op != "tuple":
            return parts
        count = len(sizes.args)
        each = (self.part_of(parts, const(index), count) for index in range(count))
        return make("tuple", *each, type=Type.RAW)

    def part_of(self, parts: Node, index: Node, count: int | None) -> Node:
        """`count` is the number of names where the parts are being unpacked."""
        return self._operation("split_part", [*parts.args, index, const(count or 0)])


def check_sizes(op: str, sizes: Node) -> None:
    if sizes.op not in build.SIZES or sizes.kind > Kind.HOST:
        raise SpecError(
            f"`{op}` takes `shape(p)` or a tuple of sizes, written in place"
        )


def _title(op: str) -> str:
    return {"matmul": "@", "split_part": "split"}.get(op, op)


def _tensor(op: str, value: Node) -> Node:
    if value.kind <= Kind.SCALAR:
        raise SpecError(f"`{_title(op)}` takes tensors, not single numbers")
    return build.convert(build.number(value), Kind.SHAPED)
