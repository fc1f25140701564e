"""Random bits, rounding and the 8-bit code, which match the runtime's bit for bit."""

from .arithmetic import cos, log, real, sqrt
from .preamble import REAL, jit, largest, tl
from .tiles import pointer, read, write


@jit
def mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@jit
def random_bits(key, stream, part):
    start, i, _ = part
    first = mix(key.to(tl.uint32) + stream) + (start + (key >> 32)).to(tl.uint32)
    x = (first + i.to(tl.uint32)) * 0x61C88647
    return (((x ^ (x >> 15)) * 0x735A2D97) >> 1).to(tl.int32)


@jit
def word(x):
    return x.to(tl.int32).to(tl.uint32)


@jit
def uniform(part, high, low, salt, LANE: tl.constexpr):
    start, i, _ = part
    first = (word(high) << 16) + word(low) + start.to(tl.uint32)
    bits = mix(mix(first + i.to(tl.uint32)) + word(salt) + (LANE << 24))
    return ((bits >> 9).to(REAL) + 0.5) * 2.0**-23


@jit
def normal(part, high, low, salt):
    radius = sqrt(real(-2.0) * log(uniform(part, high, low, salt, 0)))
    return radius * cos(real(6.283185307179586) * uniform(part, high, low, salt, 1))


@jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@jit
def float_of(pattern):
    return pattern.to(tl.float32, bitcast=True)


@jit
def widen(x):
    return (float_of(x.to(tl.int32) << 16) if x.dtype == tl.int16 else x).to(REAL)


@jit
def upper_half(x, pattern):
    return tl.where(x == x, pattern >> 16, 0x7FFF).to(tl.int16)


@jit
def nearest(x, TYPE: tl.constexpr):
    if TYPE == tl.int16:
        pattern = bits_of(x.to(tl.float32))
        return upper_half(x, pattern + 0x7FFF + ((pattern >> 16) & 1))
    else:
        return x.to(TYPE)


@jit
def dithered(value, bits, TYPE: tl.constexpr):
    x = value.to(tl.float32)
    if TYPE == tl.int16:
        return upper_half(x, bits_of(x) + (bits >> 15))
    else:
        # float16's subnormals have the spacing of its first normal octave.
        lift = tl.where(tl.abs(x) < 2.0**-14, 2.0**-14, 0.0)
        pattern = bits_of(tl.abs(x) + lift) + (bits >> 18)
        rounded = float_of(pattern >> 13 << 13) - lift
        signed = float_of(bits_of(rounded) | (bits_of(x) >> 31 << 31))
        return tl.where(x == x, signed, x).to(TYPE)


@jit
def compensated(x, rest, TYPE: tl.constexpr):
    last_place = tl.abs(x) * (2.0**-7 if TYPE == tl.int16 else 2.0**-10)
    if TYPE == tl.float16:
        last_place = tl.maximum(last_place, tl.minimum(tl.abs(x), 2.0**-24))
    return x + tl.where(tl.abs(rest) <= last_place, rest, 0)


@jit
def read_codes(address, scales, part, WHOLE: tl.constexpr):
    # A piece is one block, and a whole tile several, so each has all of its scales.
    start, i, _ = part
    raw = read(address, part, tl.int8, WHOLE).to(tl.int32)
    scale = tl.load(pointer(scales, tl.float32) + (start >> 8) + (i >> 8))
    signed = scale < 0
    code = tl.where(signed, tl.abs(raw), raw & 255)
    steps = tl.where(signed, 126, 253) - code
    depth = tl.maximum(steps, 4 * steps - 3 * tl.where(signed, 80, 176)) << 19
    magnitude = tl.maximum((bits_of(scale) & 0x7FFFFFFF) - depth, 1)
    magnitude = tl.where(code == 0, 0, magnitude)
    magnitude = tl.where(steps < 0, 0x7F400000 - (steps << 22), magnitude)
    return float_of(magnitude | tl.where(signed, raw >> 31 << 31, 0)).to(REAL)


@jit
def write_codes(address, scales, part, value, bits, WHOLE: tl.constexpr):
    start, i, inside = part
    BLOCKS: tl.constexpr = i.shape[0] // 256
    x = tl.reshape(tl.where(inside, value.to(tl.float32), 0), (BLOCKS, 256))
    magnitude = bits_of(x) & 0x7FFFFFFF
    top = largest(tl.where(magnitude < 0x7F800000, magnitude, 0), 1)
    top = tl.minimum(tl.maximum((top + 0x1FFFFF) >> 21 << 21, 0x00800000), 0x7F600000)
    signed = largest((x < 0).to(tl.int32), 1)
    levels = tl.where(signed != 0, 126, 253)[:, None]
    knee = tl.where(signed != 0, 80 << 19, 176 << 19)[:, None]
    depth = tl.maximum(top[:, None] - magnitude, 0)
    position = tl.minimum(depth, knee + ((depth - knee) >> 2))
    code = levels - ((position + (tl.reshape(bits, x.shape) >> 12)) >> 19)
    code = tl.where(magnitude == 0, 0, tl.maximum(code, 1 - signed[:, None]))
    code = tl.where(magnitude == 0x7F800000, levels + 1, code)
    code = tl.where(magnitude > 0x7F800000, levels + 2, tl.where(x < 0, -code, code))
    write(address, part, tl.reshape(code, i.shape).to(tl.int8), WHOLE)
    places = pointer(scales, tl.float32) + (start >> 8) + tl.arange(0, BLOCKS)
    tl.store(places, float_of(top | (signed << 31)))
