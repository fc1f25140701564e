"""What Python and the C products agree on. The compiler writes C's declarations from this."""

import ctypes
from enum import IntEnum

from .interface import struct_fields


class CTriangle(IntEnum):
    """The part of an operand that may hold more than zeros."""

    WHOLE = 0
    UPPER = 1
    LOWER = 2


PRODUCT_STRUCTS = {
    # The steps to the next matrix, row and column count elements.
    "Matrices": {
        "data": "void *",
        "next": "int64_t",
        "down": "int64_t",
        "across": "int64_t",
    },
    "Product": {
        "out": "Matrices",
        "base": "Matrices",
        "a": "Matrices",
        "b": "Matrices",
        "count": "int64_t",
        "rows": "int64_t",
        "columns": "int64_t",
        "terms": "int64_t",
        "keep": "double",
        "scale": "double",
        "symmetric": "int64_t",
        "a_triangle": "int64_t",
        "b_triangle": "int64_t",
        "parallel": "void *",
        "threads": "int64_t",
    },
}


class CMatrices(ctypes.Structure):
    _fields_ = struct_fields(PRODUCT_STRUCTS["Matrices"])


class CProduct(ctypes.Structure):
    _fields_ = struct_fields(
        PRODUCT_STRUCTS["Product"], Matrices=CMatrices, double=ctypes.c_double
    )
