"""optgen: an optimizer compiler for PyTorch.

The names of the spec language load on first use, so that `optgen.optim` needs only
torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optgen.errors import OptgenError, SpecError, SpecWarning
    from optgen.language.declarations import Peer, Shared, State
    from optgen.language.vocabulary import *  # noqa: F403
    from optgen.spec import Spec, optimizer, patch

__version__ = "0.1.0"
# The one list of these names. It is written out, as type checkers read no other kind.
# ruff: noqa: F405
__all__ = [
    "OptgenError", "Peer", "Shared", "Spec", "SpecError", "SpecWarning", "State", "amax",
    "amin", "argsort", "cast", "eigh", "eye", "first", "is_sparse", "is_tensor", "leading",
    "machine_eps", "mean", "ndim", "norm", "numel", "optimizer", "option", "patch", "qr",
    "reshape", "shape", "sum", "svd", "take", "transpose",
]  # fmt: skip

_HOMES = ("errors", "language.declarations", "language.vocabulary", "spec")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"optgen.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'optgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
