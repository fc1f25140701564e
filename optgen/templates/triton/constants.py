"""What the runtime's `triton_kernel` defines before it runs the other files' text."""

import triton.language as tl

INTERPRETED: bool
ARGUMENT_TYPES: list[
    tl.dtype | None
]  # Of the entry point's arguments that are numbers.
TILE: tl.constexpr  # The elements that one program works on.
REAL: tl.constexpr  # The dtype of the arithmetic.
SWITCHES: tl.constexpr
TYPES: tl.constexpr  # By operand, its dtype, or None. bfloat16 travels as int16.
DITHERED: tl.constexpr  # By operand, whether it rounds stochastically.
KAHAN: tl.constexpr  # By operand, whether a second tensor keeps the rounding error.
