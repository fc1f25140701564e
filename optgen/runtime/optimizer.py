"""The base class of generated optimizers: the core, with the extras that all of them have."""

from .extras.backward import BackwardOptimizer
from .extras.inspection import InspectedOptimizer
from .extras.summary import SummarizedOptimizer
from .low_memory.optimizer import LowMemoryOptimizer
from .sharded.optimizer import ShardedOptimizer


class GeneratedOptimizer(
    BackwardOptimizer,
    InspectedOptimizer,
    SummarizedOptimizer,
    LowMemoryOptimizer,
    ShardedOptimizer,
):
    pass
