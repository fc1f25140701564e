"""What Python and the C kernels agree on. The compiler writes C's declarations from this."""

import ctypes
from enum import IntEnum
from typing import Any


class CFormat(IntEnum):
    ABSENT = 0
    FLOAT64 = 1
    FLOAT32 = 2
    BFLOAT16 = 3
    FLOAT16 = 4
    INT8 = 5


class CRounding(IntEnum):
    NEAREST = 0
    STOCHASTIC = 1
    KAHAN = 2
    MASTER = 3


class CMode(IntEnum):
    """Bits that say what a stage does with an operand."""

    READ = 1
    WRITE = 2
    SUM = 4
    MAX = 8
    ZERO = 16


C_STRUCTS = {
    # A stage's operands are the job's, then its results, then its inputs.
    "Operand": {
        "mode": "int64_t",
        "format": "int64_t",
        "rounding": "int64_t",
        # These two are a `Window`'s.
        "reduced": "int64_t",
        "inner": "int64_t",
        # An address for each parameter.
        "data": "char **",
        "extra": "char **",
    },
    "Launch": {
        "stage": "void *",
        "parallel": "void *",
        "threads": "int64_t",
        "tensors": "int64_t",
        "sizes": "const int64_t *",
        "keys": "const int64_t *",
        "operands": "int64_t",
        "operand": "const Operand *",
        "scalars": "int64_t",
        "scalar_stride": "int64_t",
        "scalar_table": "const double *",
    },
}


def struct_fields(kinds: dict[str, str], **others: Any) -> list[tuple[str, Any]]:
    """`others` has the types besides pointers and `int64_t`."""
    types = {"int64_t": ctypes.c_int64, **others}
    return [
        (field, ctypes.c_void_p if kind.endswith("*") else types[kind])
        for field, kind in kinds.items()
    ]


class COperand(ctypes.Structure):
    _fields_ = struct_fields(C_STRUCTS["Operand"])


class CLaunch(ctypes.Structure):
    _fields_ = struct_fields(C_STRUCTS["Launch"])
