"""A program's tile: elements `i` of one tensor. A WHOLE tile is aligned, and has no tail."""

from .preamble import REAL, TILE, jit, largest, tl, total


@jit
def locate(count, sizes, firsts):
    # A binary search for the last tensor whose first program is not after this one.
    low = tl.full((), 0, tl.int64)
    high = count.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        before = tl.load(firsts + middle) <= tl.program_id(0)
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low, (tl.program_id(0) - tl.load(firsts + low)) * TILE, tl.load(sizes + low)


@jit
def read(address, i, size, TYPE: tl.constexpr, WHOLE: tl.constexpr):
    if WHOLE:
        return tl.load(tl.multiple_of(address.to(tl.pointer_type(TYPE)), 16) + i)
    else:
        return tl.load(address.to(tl.pointer_type(TYPE)) + i, mask=i < size, other=0)


@jit
def write(address, i, size, x, WHOLE: tl.constexpr):
    if WHOLE:
        tl.store(tl.multiple_of(address.to(tl.pointer_type(x.dtype)), 16) + i, x)
    else:
        tl.store(address.to(tl.pointer_type(x.dtype)) + i, x, mask=i < size)


@jit
def tile_sum(x, i, size):
    return total(tl.where(i < size, x.to(REAL), 0), 0)


@jit
def tile_amax(value, i, size):
    x = value.to(REAL)
    # Triton's maximum passes over a NaN; the sum brings it back.
    numbers = tl.where((i < size) & (x == x), x, float("-inf"))
    return largest(numbers, 0) + tile_sum(tl.where(x == x, 0, x), i, size)
