"""A program's tile of one tensor. A WHOLE one is aligned, has no tail, and is taken at
once. Any other is taken in pieces, as at once it would double the kernel's registers.
"""

from .preamble import PIECE, REAL, TILE, jit, largest, tl, total


@jit
def pointer(address, TYPE: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@jit
def item(table, index):
    return tl.load(pointer(table, tl.int64) + index)


@jit
def locate(count, sizes, firsts):
    # A binary search for the last tensor whose first program is not after this one.
    low = tl.full((), 0, tl.int64)
    high = count.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        before = item(firsts, middle) <= tl.program_id(0)
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low, (tl.program_id(0) - item(firsts, low)) * TILE, item(sizes, low)


@jit
def part_of(start, left, WHOLE: tl.constexpr):
    # Elements `start + i` of the tensor, and which of them exist. Only `start` is wide.
    i = tl.arange(0, TILE if WHOLE else PIECE)
    return start, i, i < (TILE if WHOLE else left)


@jit
def spread(value, part):
    return tl.broadcast(value.to(REAL), part[1])[0]


@jit
def read(address, part, TYPE: tl.constexpr, WHOLE: tl.constexpr):
    start, i, inside = part
    if WHOLE:
        return tl.load(tl.multiple_of(pointer(address, TYPE) + start, 16) + i)
    else:
        return tl.load(pointer(address, TYPE) + start + i, mask=inside, other=0)


@jit
def write(address, part, x, WHOLE: tl.constexpr):
    start, i, inside = part
    if WHOLE:
        tl.store(tl.multiple_of(pointer(address, x.dtype) + start, 16) + i, x)
    else:
        tl.store(pointer(address, x.dtype) + start + i, x, mask=inside)


@jit
def runs_before(length, inverse, part):
    # `(start + i) // length`, as a wide number and a narrow one for each element. A GPU
    # is slow to divide wide numbers, so the host gives `inverse`, (2**63 - 1) // length.
    start, i, _ = part
    runs = tl.umulhi((2 * start).to(tl.uint64), inverse.to(tl.uint64)).to(tl.int64)
    runs += (start - runs * length >= length).to(tl.int64)
    room = tl.minimum((runs + 1) * length - start, TILE).to(tl.uint32)
    short = tl.minimum(length, TILE).to(tl.uint32)
    return runs, ((i.to(tl.uint32) + (short - room)) // short).to(tl.int32)


@jit
def broadcast_places(runs, part):
    # Element `n` meets place `n // outer * inner + n % inner`.
    outer, per_outer, inner, per_inner = runs
    outers, more_outers = runs_before(outer, per_outer, part)
    inners, more_inners = runs_before(inner, per_inner, part)
    first = part[0] + (outers - inners) * inner
    return first + part[1] + (more_outers - more_inners) * inner


@jit
def running_sum(so_far, value, part):
    return so_far + total(tl.where(part[2], spread(value, part), 0), 0)


@jit
def running_amax(so_far, value, part):
    x = spread(value, part)
    numbers = tl.where(part[2] & (x == x), x, float("-inf"))
    # Triton's maximum passes over a NaN; the sum brings it back.
    found = running_sum(largest(numbers, 0), tl.where(x == x, 0, x), part)
    return tl.where((so_far > found) | (so_far != so_far), so_far, found)
