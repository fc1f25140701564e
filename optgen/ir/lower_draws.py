"""Lowers `rand` and `randn` to a stream, made between the kernels, and its numbers."""

from collections.abc import Callable

from optgen.errors import SpecError
from optgen.ir.build import reduction
from optgen.ir.lower_matrices import check_sizes
from optgen.ir.nodes import ONE, Kind, Node, Type, make

DRAWS = ("rand", "randn")


def drawn(
    op: str,
    sizes: Node,
    seed: Node,
    key: Node,
    call: int,
    hold: Callable[[Node, str], Node],
    in_kernels: bool,
) -> Node:
    """The numbers of one call. Its stream is three words for each parameter."""
    check_sizes(op, sizes)
    if key.kind > Kind.SCALAR:
        raise SpecError(f"the `key` of `{op}` is one number, not a tensor")
    like_param = sizes.op == "shape" and in_kernels
    stream = make(
        "stream", seed, key, attr=(call, like_param), kind=Kind.SCALAR, type=Type.RAW
    )
    stream = hold(stream, "stream")
    words = [make("result", stream, attr=index) for index in range(3)]
    if like_param:
        return make("draw", *words, attr=op == "randn", kind=Kind.PARAM)
    is_one_number = sizes.op == "tuple" and not sizes.args
    sizes = make("tuple", ONE, type=Type.RAW) if is_one_number else sizes
    matrix = make("draw_matrix", *words, sizes, attr=op == "randn", kind=Kind.SHAPED)
    return reduction("sum", matrix, None) if is_one_number else matrix
