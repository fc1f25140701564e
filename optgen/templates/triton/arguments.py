"""Loads and stores for each kind of an entry point's arguments. An absent one is 0."""

from .arithmetic import real
from .formats import (
    bits_of,
    compensated,
    dithered,
    float_of,
    nearest,
    random_bits,
    read_codes,
    upper_half,
    widen,
    write_codes,
)
from .preamble import DITHERED, KAHAN, MASTER, REAL, TYPES, jit, tl
from .tiles import broadcast_places, item, pointer, read, spread, write


@jit
def addresses(table, SLOT: tl.constexpr, tensor, count):
    # Of an operand's data, its compensation or master bits, and its 8-bit scales; or 0.
    data = 0 if TYPES[SLOT] is None else item(table, tensor)
    rest = item(table, count + tensor) if KAHAN[SLOT] or MASTER[SLOT] else 0
    scales = item(table, count + tensor) if tl.int8 == TYPES[SLOT] else 0
    return data, rest, scales


@jit
def load(at, SLOT: tl.constexpr, part, WHOLE: tl.constexpr):
    if TYPES[SLOT] is None:
        x = real(0.0)
    elif TYPES[SLOT] == tl.int8:
        x = read_codes(at[0], at[2], part, WHOLE)
    else:
        x = widen(read(at[0], part, TYPES[SLOT], WHOLE))
    if KAHAN[SLOT]:
        x = compensated(x, widen(read(at[1], part, TYPES[SLOT], WHOLE)), TYPES[SLOT])
    elif MASTER[SLOT]:
        lower = read(at[1], part, tl.int16, WHOLE).to(tl.int32)
        joined = float_of(bits_of(x) + lower)
        x = tl.where((x == 0) | (joined != joined), x, joined)
    return x


@jit
def store(at, SLOT: tl.constexpr, value, keys, tensor, part, WHOLE: tl.constexpr):
    TYPE: tl.constexpr = TYPES[SLOT]
    x = spread(value, part)
    if DITHERED[SLOT]:
        bits = random_bits(item(keys, tensor), SLOT, part)
        if TYPE == tl.int8:
            write_codes(at[0], at[2], part, x, bits, WHOLE)
        elif KAHAN[SLOT]:
            kept = nearest(x, TYPE)
            lost = tl.where(tl.abs(widen(kept)) < float("inf"), x - widen(kept), 0)
            write(at[0], part, kept, WHOLE)
            write(at[1], part, dithered(lost, bits, TYPE), WHOLE)
        else:
            write(at[0], part, dithered(x, bits, TYPE), WHOLE)
    elif MASTER[SLOT]:
        write(at[0], part, upper_half(x, bits_of(x) + 0x8000), WHOLE)
        write(at[1], part, bits_of(x).to(tl.int16), WHOLE)
    elif TYPE is not None:
        write(at[0], part, nearest(x, TYPE), WHOLE)


@jit
def is_set(flag):
    return tl.load(pointer(flag, tl.int8), mask=flag != 0, other=0) != 0


@jit
def scalar(value, address, stride, tensor):
    # It is on the device if it has an address.
    place = pointer(address, tl.float64) + tensor * stride
    kept = tl.load(place, mask=address != 0, other=0)
    return tl.where(address != 0, kept.to(REAL), real(value))


@jit
def row_address(rows, TYPE: tl.constexpr, tensor, size):
    return rows + tensor * size * (
        2 if TYPE == tl.int16 else 4 if TYPE == tl.float32 else 8
    )


@jit
def load_input(row, itemsize, runs, part, WHOLE: tl.constexpr):
    if row == 0:
        x = spread(real(0.0), part)
    elif itemsize == 0:
        places = pointer(row, REAL) + broadcast_places(runs, part)
        x = tl.load(places, mask=part[2], other=0)
    elif itemsize == 2:
        x = widen(read(row, part, tl.int16, WHOLE))
    else:
        x = read(row, part, REAL, WHOLE)
    return x


@jit
def store_output(row, TYPE: tl.constexpr, value, part, WHOLE: tl.constexpr):
    write(row, part, nearest(spread(value, part), TYPE), WHOLE)
