"""What a foreach step asks of a GPU, counted on meta tensors: ours beside torch's."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optgen import optim
from optgen.measuring.models import MODELS, Shape
from optgen.optim._runtime.core.strides import is_dense

CHUNK, CHUNKS_IN_A_LAUNCH = 65536, 320
TENSORS_IN_A_LAUNCH = (110, 64, 48, 36, 30)
"""For one to five lists. A list of results counts as one of them."""
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_")
_REDUCING = ("_foreach_norm", "_foreach_max")
_known: dict[Hashable, Callable[[], Tensor]] = {}
_LAYER = [(2048, n) for n in (2048, 512, 512, 2048, 8192, 8192, 8192)] + [(2048,)] * 2
SHAPES: dict[str, list[Shape]] = MODELS | {
    "llama-1b": [(128256, 2048), *_LAYER * 16, (2048,)]
}


class Meter(TorchDispatchMode):
    """Counts launches, and the bytes of the meta tensors that are made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.peak = self._held = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        given = _on_the_device([args, *kwargs.values()])
        if name.startswith("_foreach") and given:
            result = _foreach_results(func, args, kwargs)
            self.launches[name] += _foreach_launches(name, args)
        else:
            result = _result(func, args, kwargs) if given else func(*args, **kwargs)
            if (given or _on_the_device(result)) and not name.startswith(_NO_KERNEL):
                self.launches[name] += 1
        if not (func._schema.is_mutable or name == "_unsafe_view"):
            for storage in (x.untyped_storage() for x in _on_the_device(result)):
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _on_the_device(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple):
        return [tensor for part in tree for tensor in _on_the_device(part)]
    return [tree] if isinstance(tree, Tensor) and tree.is_meta else []


def _result(func: Any, args: Any, kwargs: Any) -> Any:
    """torch's meta functions are slow, so each kind of call goes to them only once."""
    key = func, _kind([args, *kwargs.items()])
    if key in _known:
        return args[0] if func._schema.is_mutable else _known[key]()
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and "out" not in kwargs:
        layout, where = (result.shape, result.stride()), {"device": result.device}
        _known[key] = partial(torch.empty_strided, *layout, dtype=result.dtype, **where)
    return result


def _kind(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.device
    return tuple(map(_kind, x)) if isinstance(x, list | tuple) else (type(x), x)


def _foreach_results(func: Any, args: Any, kwargs: Any) -> Any:
    """torch's own meta functions take far longer to say the same."""
    name = func.overloadpacket.__name__
    if name.endswith("_"):
        return None
    if name in _REDUCING or not isinstance(args[0], list):
        return func(*args, **kwargs)
    return [_result(torch.ops.aten.empty_like.default, [x], {}) for x in args[0]]


def _foreach_launches(name: str, args: Sequence[Any]) -> int:
    lists = [x for x in args if isinstance(x, list) and isinstance(x[0], Tensor)]
    if not _on_fast_path(name, lists):
        return len(lists[0])
    makes_a_list = not name.endswith("_") and name not in _REDUCING
    most = TENSORS_IN_A_LAUNCH[len(lists) + makes_a_list - 1]
    launches = tensors = chunks = 0
    for left in (math.ceil(x.numel() / CHUNK) for x in lists[0] if x.numel()):
        full, chunks = divmod(chunks + left, CHUNKS_IN_A_LAUNCH)
        launches += full
        tensors = bool(chunks) if full else tensors + 1
        if tensors == most:
            launches, tensors, chunks = launches + 1, 0, 0
    # A reduction has a last kernel, which joins the chunks' results.
    return launches + bool(chunks) + (name in _REDUCING)


def _on_fast_path(name: str, lists: list[list[Tensor]]) -> bool:
    """The test of ATen's `ForeachUtils.h`. Only a copy may convert its dtype."""
    kinds = [{(x.device, x.dtype) for x in tensors} for tensors in lists]
    if name != "_foreach_copy_":
        kinds = [set().union(*kinds)]
    return all(len(each) == 1 for each in kinds) and all(
        len({(x.shape, _strides(x)) for x in row}) == 1 and is_dense(row[0])
        for row in zip(*lists, strict=True)
    )


def _strides(x: Tensor) -> tuple[int, ...]:
    return tuple(s for s, n in zip(x.stride(), x.shape, strict=True) if n != 1)


class Cost(NamedTuple):
    launches: int
    mebibytes: float


def metered_step(
    make: Callable[[list[Tensor]], torch.optim.Optimizer],
    shapes: Sequence[Shape],
    dtype: torch.dtype = torch.float32,
) -> Meter:
    """A second step, as the first also makes the states."""
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    for p in params:
        p.grad = torch.empty_like(p)
    optimizer = make(params)
    if hasattr(optimizer, "train"):
        optimizer.train()
    for _ in range(2):
        with Meter() as meter:
            optimizer.step()
    return meter


class Row(NamedTuple):
    name: str
    settings: dict[str, Any]
    dtype: torch.dtype
    model: str
    budget: Cost

    def __str__(self) -> str:
        words = [self.name, str(self.dtype), *map(str, self.settings.values())]
        text = ", ".join(words).replace("True", "capturable").replace("torch.", "")
        return f"{text}, on {self.model}"

    def cost(self, module: Any = optim) -> Cost:
        def make(params: list[Tensor]) -> Any:
            return getattr(module, self.name)(params, foreach=True, **self.settings)

        meter = metered_step(make, SHAPES[self.model], self.dtype)
        return Cost(meter.launches.total(), meter.peak / 2**20)

    def torchs_cost(self) -> Cost | None:
        """None where torch has no such class or setting."""
        if not hasattr(torch.optim, self.name) or self.settings.keys() - {"capturable"}:
            return None
        # Its capturable code refuses a device that is not on this list.
        adam = sys.modules[torch.optim.Adam.__module__]
        with patch.object(
            adam, "_get_capturable_supported_devices", lambda **_: "meta"
        ):
            return self.cost(torch.optim)


_WIDE, _NARROW = torch.float32, torch.bfloat16
ROWS = [
    Row("AdamW", {}, _WIDE, "gpt2", Cost(70, 475)),
    Row("AdamW", {}, _NARROW, "gpt2", Cost(200, 1024)),
    Row("AdamW", {"capturable": True}, _WIDE, "gpt2", Cost(365, 1024)),
    Row("AdamW", {"rounding": "stochastic"}, _NARROW, "gpt2", Cost(2500, 1024)),
    Row("AdamW", {"rounding": "kahan"}, _NARROW, "gpt2", Cost(2500, 1024)),
    Row("AdamW", {"state_dtype": torch.int8}, _WIDE, "gpt2", Cost(2500, 700)),
    Row("AdamW", {"state_dtype": torch.int8}, _NARROW, "gpt2", Cost(2500, 700)),
    Row("AdamWScheduleFree", {}, _WIDE, "gpt2", Cost(200, 1024)),
    Row("NAdam", {}, _WIDE, "gpt2", Cost(120, 1024)),
    Row("Prodigy", {}, _WIDE, "gpt2", Cost(600, 1024)),
    Row("Lamb", {}, _NARROW, "llama-1b", Cost(2500, 3072)),
    Row("Prodigy", {}, _NARROW, "llama-1b", Cost(2500, 3072)),
]


def table_line(row: Row) -> str:
    ours, theirs = row.cost(), row.torchs_cost()
    cells = [
        f"{cost[column]:,.0f}" if cost else ""
        for column in range(len(ours))
        for cost in (ours, theirs, row.budget)
    ]
    return f"| {row} | {' | '.join(cells)} |"


def main() -> None:
    print("| step | launches | torch's | budget | MiB | torch's | budget |")
    print("| --- " * 7 + "|")
    for row in ROWS:
        print(table_line(row))


if __name__ == "__main__":
    main()
