"""The base class of generated optimizers: the core, with the extras that all of them have."""

from .extras.backward import BackwardOptimizer
from .extras.inspection import InspectedOptimizer
from .sharded.optimizer import ShardedOptimizer


class GeneratedOptimizer(BackwardOptimizer, InspectedOptimizer, ShardedOptimizer):
    pass
