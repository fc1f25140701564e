"""Loads and stores for each kind of an entry point's arguments. An absent one is None."""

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
from .tiles import read, write


@jit
def addresses(table, SLOT: tl.constexpr, tensor, count):
    # Of an operand's data, its compensation or master bits, and its 8-bit scales; or 0.
    data = 0 if TYPES[SLOT] is None else tl.load(table + tensor)
    rest = tl.load(table + count + tensor) if KAHAN[SLOT] or MASTER[SLOT] else 0
    scales = tl.load(table + count + tensor) if tl.int8 == TYPES[SLOT] else 0
    return data, rest, scales


@jit
def load(at, SLOT: tl.constexpr, i, size, WHOLE: tl.constexpr):
    if TYPES[SLOT] is None:
        x = real(0.0)
    elif TYPES[SLOT] == tl.int8:
        x = read_codes(at[0], at[2], i, size, WHOLE)
    else:
        x = widen(read(at[0], i, size, TYPES[SLOT], WHOLE))
    if KAHAN[SLOT]:
        x = compensated(x, widen(read(at[1], i, size, TYPES[SLOT], WHOLE)), TYPES[SLOT])
    elif MASTER[SLOT]:
        lower = read(at[1], i, size, tl.int16, WHOLE).to(tl.int32)
        x = float_of(bits_of(x) + tl.where(x == 0, 0, lower))
    return x


@jit
def store(at, SLOT: tl.constexpr, value, keys, tile, i, WHOLE: tl.constexpr):
    tensor, start, size = tile
    TYPE: tl.constexpr = TYPES[SLOT]
    x = value.to(REAL)
    if DITHERED[SLOT]:
        bits = random_bits(tl.load(keys + tensor), SLOT, i)
        if TYPE == tl.int8:
            write_codes(at[0], at[2], start, i, size, x, bits, WHOLE)
        elif KAHAN[SLOT]:
            kept = nearest(x, TYPE)
            lost = tl.where(tl.abs(widen(kept)) < float("inf"), x - widen(kept), 0)
            write(at[0], i, size, kept, WHOLE)
            write(at[1], i, size, dithered(lost, bits, TYPE), WHOLE)
        else:
            write(at[0], i, size, dithered(x, bits, TYPE), WHOLE)
    elif MASTER[SLOT]:
        write(at[0], i, size, upper_half(x, bits_of(x) + 0x8000), WHOLE)
        write(at[1], i, size, bits_of(x).to(tl.int16), WHOLE)
    elif TYPE is not None:
        write(at[0], i, size, nearest(x, TYPE), WHOLE)


@jit
def scalar(value, stride, tensor):
    return real(value if stride is None else tl.load(value + tensor * stride))


@jit
def row_address(rows, reduced, tensor, size):
    # An input that is broadcast over `reduced` elements need not be aligned.
    if rows is None or reduced is not None:
        return 0
    else:
        return rows.to(tl.int64) + tensor * size * rows.dtype.element_ty.itemsize


@jit
def load_input(at, rows, reduced, inner, tensor, i, size, WHOLE: tl.constexpr):
    if rows is None:
        return real(0.0)
    elif reduced is None:
        return widen(read(at, i, size, rows.dtype.element_ty, WHOLE))
    else:
        row = rows + tensor * (size // reduced)
        place = i // (reduced * inner) * inner + i % inner
        return tl.load(row + place, mask=i < size, other=0)


@jit
def store_output(at, rows, value, i, size, WHOLE: tl.constexpr):
    write(at, i, size, nearest(value.to(REAL), rows.dtype.element_ty), WHOLE)
