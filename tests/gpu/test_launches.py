"""What a step asks of a device that is not the CPU, seen on meta tensors.

They hold no values, so any read back to the host raises.
"""

import pytest
import torch

from benchmarks.launches import Meter
from tests.gpu.support import BETAS_DECIDE_A_STATE, busy_settings, sampled
from tests.support import algorithm, inputs_for, make, optimizer_class

MODES = ("plain", "capturable", "tensor_settings", "capturable_tensors", "grad_scaler")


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
    inputs = inputs_for(optimizer)
    for _ in range(2):
        with Meter() as seen:
            optimizer.step(**inputs)
    assert seen.launches
    return seen.launches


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
    small, large = (launches(name, "foreach", "plain", [(n, n)]) for n in (16, 2048))
    assert not large - small
