"""Sizes past which a spec is refused, far above those of real optimizers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

EQUATIONS = 2000
"""Statements, after helpers are inlined and loops unrolled."""
TERMS = 50_000
"""Names, numbers and operations, counted in the same way."""
EXPRESSION_DEPTH = 200
BLOCK_DEPTH = 40
"""Nested `if`s, `elif`s, loops and helper calls."""
UNROLLED = 256
"""Rounds of a loop whose count is a constant."""
DIMENSIONS = 5
"""Of a parameter, where a loop goes over them: that too is unrolled."""
CONDITIONS = 200_000
"""Steps spent on working out which switches call for which values."""


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Room on the stack for the deepest spec that the limits allow."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
