"""What a step asks of a device that is not the CPU, seen on meta tensors.

They hold no values, so any read back to the host raises.
"""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.gpu.support import BETAS_DECIDE_A_STATE, busy_settings, sampled
from tests.support import algorithm, make, optimizer_class

MODES = ("plain", "capturable", "tensor_settings", "capturable_tensors", "grad_scaler")
NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_")


class Launches(TorchDispatchMode):
    """Counts the calls that would launch kernels."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        lists = [x for x in args if isinstance(x, list) and x and torch.is_tensor(x[0])]
        # The in-place foreach functions return nothing, and are slow on meta tensors.
        in_place = name.startswith("_foreach") and name.endswith("_")
        result = None if in_place else func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x)]
        if func.is_view or name.startswith(NO_KERNEL) or all(x.is_cpu for x in tensors):
            return result
        loops = name.startswith("_foreach") and not on_fast_path(name, lists)
        self.counts[name] += len(lists[0]) if loops else 1
        return result


def on_fast_path(name, lists):
    """Off it, torch's foreach functions on CUDA launch a kernel for each tensor."""
    dtypes = [{x.dtype for x in tensors} for tensors in lists]
    typed = dtypes if name == "_foreach_copy_" else [set().union(*dtypes)]
    return all(len(each) == 1 for each in typed) and all(
        len({(x.shape, x.squeeze().stride()) for x in row}) == 1
        for row in zip(*lists, strict=True)
    )


def launches(name, implementation, mode, shapes):
    """Those of a second step."""
    if optimizer_class(name).rule.sparse == "only" or algorithm(name).decomposes:
        pytest.skip("sparse gradients and decompositions need the host")
    params = [torch.empty(shape, device="meta") for shape in shapes]
    capturable = mode not in ("plain", "tensor_settings")
    settings = busy_settings(name) | {"capturable": capturable}
    optimizer = make(name, params, implementation=implementation, **settings)
    group = optimizer.param_groups[0]
    if "tensor" in mode:
        if "lr" in group:
            group["lr"] = torch.empty((), device="meta")
        if group.get("betas") and name not in BETAS_DECIDE_A_STATE:
            group["betas"] = tuple(torch.empty(len(group["betas"]), device="meta"))
    if mode == "grad_scaler":
        optimizer.grad_scale, optimizer.found_inf = torch.empty(2, device="meta")
    for p in params:
        p.grad = torch.empty_like(p)
    for _ in range(2):
        with Launches() as seen:
            optimizer.step()
    assert seen.counts
    return seen.counts


@pytest.mark.parametrize("name", sampled("AdamW", "SGD", "Adafactor", "Prodigy"))
@pytest.mark.parametrize("mode", MODES)
def test_single_reads_nothing_back(name, mode):
    launches(name, "single", mode, [(4, 6)])


@pytest.mark.parametrize("name", sampled("AdamW", "CautiousAdamW", "NAdam", "Muon"))
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_more_small_tensors_take_no_more_launches(name, mode, implementation):
    few, many = (launches(name, implementation, mode, [(4, 6)] * n) for n in (3, 5))
    assert not many - few


@pytest.mark.parametrize("name", sampled("AdamW", "CautiousAdamW", "Adafactor"))
def test_foreach_does_not_cut_tensors_into_the_cpus_pieces(name):
    small, large = (launches(name, "foreach", "plain", [(n, n)]) for n in (8, 2048))
    assert not large - small
