"""What differs between Triton's compiler and its interpreter."""

import inspect

import triton
import triton.language as tl

from .constants import ARGUMENT_TYPES, INTERPRETED

if not INTERPRETED:
    from triton.language.extra import libdevice

    jit, total, largest = triton.jit, tl.sum, tl.max

    def entry(function):
        # Triton would round floats to float32, and compile again for some integers.
        types = dict(
            zip(inspect.getfullargspec(function).args, ARGUMENT_TYPES, strict=True)
        )
        function.__annotations__ = {name: t for name, t in types.items() if t}
        return triton.jit(function, do_not_specialize=list(types))

else:
    import numpy
    from triton.runtime.interpreter import InterpretedFunction

    # Only the entry is Triton's to interpret, so that it can compile in this process too.
    def jit(function):
        return function

    def entry(function):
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
