"""Tables of numbers that a counted loop reads."""

import functools
from collections.abc import Sequence
from typing import Any

from ..core.scalars import Value, item, number


def nesting(value: Any) -> int:
    """0 for one value, 1 for a tuple of numbers, 2 for a table of them; else -1."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return 0
    depths = {-1 if x is None or isinstance(x, str) else nesting(x) for x in value}
    if len(depths) != 1 or -1 in depths:
        return -1
    is_ragged = 0 not in depths and len(set(map(len, value))) > 1
    return -1 if is_ragged else depths.pop() + 1


def table_entry(table: Any, *indices: Value) -> Value:
    return number(functools.reduce(item, indices, table))
