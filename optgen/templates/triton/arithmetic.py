"""The elementwise operations. They follow torch, also in what they do with a NaN."""

from .preamble import REAL, SCALAR, jit, libdevice, tl

# Triton's own `/`, `sqrt`, `exp` and others are approximate in float32.
exp, log, power, tanh = libdevice.exp, libdevice.log, libdevice.pow, libdevice.tanh
sin, cos, atan, atan2 = libdevice.sin, libdevice.cos, libdevice.atan, libdevice.atan2


@jit
def real(x):
    # Triton would take a bare number as float32.
    return tl.full(SCALAR, x, REAL)


@jit
def divide(a, b):
    return tl.div_rn(a, b) if REAL == tl.float32 else a / b


@jit
def sqrt(x):
    return tl.sqrt_rn(x) if REAL == tl.float32 else tl.sqrt(x)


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
