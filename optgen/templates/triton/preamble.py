"""The constants, and what differs between Triton's compiler and its interpreter."""

import triton
import triton.language as tl

# The runtime defines these, and INTERPRETED, before it runs this text.
TILE: tl.constexpr  # The elements that one program works on.
PIECE: tl.constexpr  # Those that it takes at a time where it cannot take them all.
REAL: tl.constexpr  # The dtype of the arithmetic.
SWITCHES: tl.constexpr
TYPES: tl.constexpr  # By operand, its dtype or None. bfloat16 travels as int16.
DITHERED: tl.constexpr  # By operand, whether it rounds stochastically.
KAHAN: tl.constexpr  # By operand, whether a second tensor keeps the rounding error.
MASTER: tl.constexpr  # By operand, whether a second tensor keeps the lower 16 bits.

if not INTERPRETED:  # noqa: F821
    from triton.language.extra import libdevice

    jit, total, largest = triton.jit, tl.sum, tl.max
    SCALAR = tl.constexpr(())

    def entry(function, names):
        # Triton would round floats to float32, and compile again for some integers.
        function.__annotations__ = {
            name: tl.float64 if name.startswith("scalar") else tl.int64
            for name in names
        }
        return triton.jit(function, do_not_specialize=names)

else:
    import numpy
    from triton.runtime.interpreter import InterpretedFunction

    # It takes a comparison of true scalars for a float, once that is broadcast.
    SCALAR = (1,)

    # Only the entry is Triton's to interpret, so that it can compile in this process too.
    def jit(function):
        return function

    def entry(function, names):
        kernel = InterpretedFunction(function)
        kernel.run = numpy.errstate(all="ignore")(kernel.run)
        return kernel

    def total(x, axis):
        return tl.reduce(x, axis, tl.standard._sum_combine)

    def largest(x, axis):
        return tl.reduce(x, axis, tl.standard._elementwise_max)

    class Libdevice:
        # The interpreter has none, so NumPy's functions stand in.
        names = {"atan": "arctan", "atan2": "arctan2", "pow": "power"}

        def __getattr__(self, name):
            def function(*operands):
                result = operands[0] + operands[-1]
                values = (operand.handle.data for operand in operands)
                result.handle.data = getattr(numpy, self.names.get(name, name))(*values)
                return result

            return function

    libdevice = Libdevice()
