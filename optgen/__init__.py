"""optgen: an optimizer compiler for PyTorch.

The names of the spec language load on first use, so that `optgen.optim` needs only
torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
# The one list of these names. It is written out, as type checkers read no other kind.
# ruff: noqa: F405
__all__ = [
    "Input", "OptgenError", "Peer", "Shared", "Spec", "SpecError", "SpecWarning", "State",
    "amax", "amin", "argsort", "bands", "blocks", "cast", "cholesky", "concat", "diag", "dims",
    "eigh", "eye", "first", "fold", "given", "is_sparse", "is_tensor", "isfinite", "leading",
    "machine_eps", "mean", "ndim", "nesting", "norm", "numel", "old", "optimizer", "option", "patch",
    "permute", "put", "qr", "rand", "randn", "reduced_shape", "reshape", "shape", "skip", "solve", "split",
    "sum", "svd", "take", "trace", "transpose", "triu", "unbands", "unblocks", "unfold",
]  # fmt: skip
NAMES = tuple(__all__)
_YIELDING = (
    """Input Peer bands blocks cholesky concat diag dims fold given isfinite nesting old
permute put rand randn reduced_shape skip solve split trace triu unbands unblocks
unfold""".split()
)
"""`from optgen import *` leaves these alone where a file has them already, as from SymPy:
it may have been written for a release that lacked them."""
_HOMES = ("errors", "language.declarations", "language.vocabulary", "spec")

if TYPE_CHECKING:
    from optgen.errors import OptgenError, SpecError, SpecWarning
    from optgen.language.declarations import Input, Peer, Shared, State
    from optgen.language.vocabulary import *  # noqa: F403
    from optgen.spec import Spec, optimizer, patch
else:
    del __all__


def __getattr__(name: str) -> Any:
    if name == "__all__":
        importer = sys._getframe(1).f_globals
        return [x for x in NAMES if x not in importer or x not in _YIELDING]
    if name in NAMES:
        for home in _HOMES:
            module = importlib.import_module(f"optgen.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'optgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(NAMES)
