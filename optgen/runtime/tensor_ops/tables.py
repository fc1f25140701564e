"""Tables of numbers that a counted loop reads."""

import functools
from typing import Any

from ..core.scalars import Value, item, number


def table_entry(table: Any, *indices: Value) -> Value:
    return number(functools.reduce(item, indices, table))
