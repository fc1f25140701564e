"""The native back end: a kernel language for each kind of device."""

from optgen.backends.c import c_source
from optgen.backends.triton import shared_triton, triton_source
from optgen.ir.algorithm import Algorithm
from optgen.ir.stages import Schedule


def native_sources(algorithm: Algorithm, schedule: Schedule) -> dict[str, str]:
    """Source text, by the argument of the runtime's `Native` that takes it."""
    return {
        "c": c_source(algorithm, schedule),
        "triton": shared_triton() + triton_source(algorithm, schedule),
    }
