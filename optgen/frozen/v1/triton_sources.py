"""The Triton that is the same for every optimizer. It is text until a kernel is needed."""

TRITON_COMPILED = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

jit = entry = triton.jit
total, largest = tl.sum, tl.max
"""

TRITON_INTERPRETED = """
import numpy
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

# Only the entry is Triton's to interpret, so that it can compile in this process too.
def jit(function):
    return function

def entry(**options):
    return lambda function: numpy_quiet(InterpretedFunction(function))

def numpy_quiet(function):
    function.run = numpy.errstate(all="ignore")(function.run)
    return function

def total(x, axis):
    return tl.reduce(x, axis, tl.standard._sum_combine)

def largest(x, axis):
    return tl.reduce(x, axis, tl.standard._elementwise_max)

class Libdevice:
    # The interpreter has none, so NumPy's functions stand in.
    def __getattr__(self, name):
        def function(*operands):
            result = operands[0] + operands[-1]
            values = (operand.handle.data for operand in operands)
            result.handle.data = getattr(numpy, self.names.get(name, name))(*values)
            return result
        return function

    names = {"atan": "arctan", "atan2": "arctan2", "pow": "power"}

libdevice = Libdevice()
"""

TRITON_MATH = """
@jit
def real(x):
    # Triton would take a bare number as float32.
    return tl.full((TILE,), x, REAL)

# Triton's own `/`, `sqrt`, `exp` and others are approximate in float32.
@jit
def divide(a, b):
    if REAL == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b

@jit
def sqrt(x):
    if REAL == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)

# These follow torch, also in what they do with a NaN.
@jit
def square(x):
    return x * x

@jit
def sign(x):
    return (x > 0).to(REAL) - (x < 0).to(REAL)

@jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)

@jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)

@jit
def modulo(a, b):
    rest = libdevice.fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)

@jit
def floor_divide(a, b):
    return tl.where(b == 0, divide(a, b), libdevice.rint(divide(a - modulo(a, b), b)))

@jit
def power(a, b):
    return libdevice.pow(a, b)

@jit
def atan2(a, b):
    return libdevice.atan2(a, b)
""" + "".join(
    f"\n@jit\ndef {name}(x):\n    return libdevice.{name}(x)\n"
    for name in ("exp", "log", "tanh", "sin", "cos", "atan")
)

TRITON_TILES = """
# ---- Tiles: elements `i` of a tensor. A WHOLE tile is aligned, and has no tail. ----

@jit
def owner(firsts, count, program):
    # The last tensor whose first program is not after this one.
    low = tl.full((), 0, tl.int64)
    high = count.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        before = tl.load(firsts + middle) <= program
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low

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
def gather(rows, tensor, i, size, reduced, inner):
    place = i // (reduced * inner) * inner + i % inner
    return tl.load(rows + tensor * (size // reduced) + place, mask=i < size, other=0)

@jit
def tile_sum(x, i, size):
    return total(tl.where(i < size, x, 0), 0)

@jit
def tile_amax(x, i, size):
    # Triton's maximum passes over a NaN; the sum brings it back.
    numbers = tl.where((i < size) & (x == x), x, float("-inf"))
    return largest(numbers, 0) + tile_sum(tl.where(x == x, 0, x), i, size)

# ---- The generator, as in noise.py ----

@jit
def mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)

@jit
def random_bits(key, stream, i):
    x = (mix(key.to(tl.uint32) + stream) + i.to(tl.uint32)) * 0x61C88647
    return (((x ^ (x >> 15)) * 0x735A2D97) >> 1).to(tl.int32)

# ---- Floats, as in precision.py. bfloat16 travels as int16. ----

@jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)

@jit
def float_of(pattern):
    return pattern.to(tl.float32, bitcast=True)

@jit
def widen(x):
    if x.dtype == tl.int16:
        return float_of(x.to(tl.int32) << 16).to(REAL)
    else:
        return x.to(REAL)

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
        rounded = float_of((bits_of(tl.abs(x) + lift) + (bits >> 18)) >> 13 << 13) - lift
        signed = float_of(bits_of(rounded) | (bits_of(x) >> 31 << 31))
        return tl.where(x == x, signed, x).to(TYPE)

@jit
def write_kahan(address, extra, i, size, x, bits, TYPE: tl.constexpr, WHOLE: tl.constexpr):
    kept = nearest(x, TYPE)
    lost = tl.where(tl.abs(widen(kept)) < float("inf"), x - widen(kept), 0)
    write(address, i, size, kept, WHOLE)
    write(extra, i, size, dithered(lost, bits, TYPE), WHOLE)

# ---- The 8-bit code, as in quantization.py ----

@jit
def read_codes(address, scales, i, size, WHOLE: tl.constexpr):
    raw = read(address, i, size, tl.int8, WHOLE).to(tl.int32)
    scale = tl.load(scales.to(tl.pointer_type(tl.float32)) + i // 256, mask=i < size, other=1)
    signed = scale < 0
    code = tl.where(signed, tl.abs(raw), raw & 255)
    steps = tl.where(signed, 126, 253) - code
    depth = tl.maximum(steps, 4 * steps - 3 * tl.where(signed, 80, 176)) << 19
    magnitude = tl.where(code == 0, 0, tl.maximum((bits_of(scale) & 0x7FFFFFFF) - depth, 1))
    magnitude = tl.where(steps < 0, 0x7F400000 - (steps << 22), magnitude)
    return float_of(magnitude | tl.where(signed, raw >> 31 << 31, 0)).to(REAL)

@jit
def write_codes(address, scales, start, i, size, value, bits, WHOLE: tl.constexpr):
    x = tl.reshape(tl.where(i < size, value.to(tl.float32), 0), (TILE // 256, 256))
    magnitude = bits_of(x) & 0x7FFFFFFF
    top = largest(tl.where(magnitude < 0x7F800000, magnitude, 0), 1)
    top = tl.minimum(tl.maximum((top + 0x1FFFFF) >> 21 << 21, 0x00800000), 0x7F600000)
    signed = largest((x < 0).to(tl.int32), 1)
    levels = tl.where(signed != 0, 126, 253)[:, None]
    knee = tl.where(signed != 0, 80 << 19, 176 << 19)[:, None]
    depth = tl.maximum(top[:, None] - magnitude, 0)
    position = tl.minimum(depth, knee + ((depth - knee) >> 2))
    code = levels - ((position + (tl.reshape(bits, (TILE // 256, 256)) >> 12)) >> 19)
    code = tl.where(magnitude == 0, 0, tl.maximum(code, 1 - signed[:, None]))
    code = tl.where(magnitude == 0x7F800000, levels + 1, code)
    code = tl.where(magnitude > 0x7F800000, levels + 2, tl.where(x < 0, -code, code))
    write(address, i, size, tl.reshape(code, (TILE,)).to(tl.int8), WHOLE)
    block = start // 256 + tl.arange(0, TILE // 256)
    places = scales.to(tl.pointer_type(tl.float32)) + block
    tl.store(places, float_of(top | (signed << 31)), mask=block * 256 < size)
"""
