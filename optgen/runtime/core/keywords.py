"""The keywords that every optimizer takes. The compiler reads this table too."""

from typing import Any, Literal, NamedTuple

ImplementationName = Literal["single", "foreach", "fused", "native"]
Rounding = Literal["nearest", "stochastic", "kahan", "master"]


class Keyword(NamedTuple):
    default: Any
    annotation: str
    description: str


TORCH_KEYWORDS = {
    "maximize": Keyword(False, "bool", "climb the gradient"),
    "foreach": Keyword(None, "bool | None", "True picks foreach, and False single"),
    "capturable": Keyword(False, "bool", "keep numbers on the device, for CUDA graphs"),
    "differentiable": Keyword(False, "bool", "let autograd record the step"),
    "fused": Keyword(None, "bool | None", "True picks the best kernel that can run"),
}
MEMORY_KEYWORDS = {
    "state_dtype": Keyword(
        None, "StateDtype", "the states' dtype, torch.int8 included, or a dict by key"
    ),
    "rounding": Keyword(
        "nearest",
        "Rounding",
        'for 16-bit weights: "nearest", "stochastic", "kahan" or "master"',
    ),
    "rounding_seed": Keyword(None, "int | None", "the seed of stochastic rounding"),
}
KEYWORDS = {
    **TORCH_KEYWORDS,
    "implementation": Keyword(
        None,
        "ImplementationName | None",
        '"single", "foreach", "fused" or "native"; None picks by device',
    ),
    **MEMORY_KEYWORDS,
    "process_group": Keyword(
        None, "Any", "ranks that hold other parameters, for the sums over parameters"
    ),
    "replica_group": Keyword(
        None,
        "Any",
        "ranks with the same parameters and gradients, which divide the matrices",
    ),
}
"""In the order of a constructor. Only a spec with such sums takes `process_group`, and only
one with matrix operations `replica_group`."""
CHOOSING_KEYWORDS = ("implementation", "foreach", "fused")
"""They hold for a whole optimizer. The rest, but the process groups, are a group's."""
