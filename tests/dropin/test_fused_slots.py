"""Fused on the CPU, really compiled: one graph steps tensors where they lie."""

import gc
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from optgen.optim._runtime.fused import torch_private
from tests.support import make, random_tensors, take_steps

pytestmark = pytest.mark.inductor


def beside_torch(params):
    return [
        make("AdamW", params(), implementation="fused"),
        torch.optim.AdamW(params(), foreach=False),
    ]


def assert_same(ours, theirs):
    torch.testing.assert_close(*(x.param_groups[0]["params"] for x in (ours, theirs)))


def test_no_other_model_compiles_again_and_no_neighbour_is_touched():
    take_steps(make("AdamW", random_tensors([(5,)]), implementation="fused"), range(1))
    buffers = []

    def params():
        buffers.append(torch.arange(200.0))
        parts = [buffers[-1][10 * n + 1 : 11 * n + 1] for n in range(18)]
        image, *others = random_tensors([(2, 3, 4, 5), (), (70_001,), (9, 9), (9, 9)])
        return [
            *parts[:10],
            image.contiguous(memory_format=torch.channels_last),
            *others,
        ]

    with mock.patch.object(
        torch_private, "_inductor_options", side_effect=AssertionError
    ):
        optimizers = beside_torch(params)
        for each in optimizers:
            take_steps(each, range(4))
    assert_same(*optimizers)
    torch.testing.assert_close(*buffers)


def test_a_gradient_may_be_its_parameter_or_a_state():
    optimizers = beside_torch(lambda: random_tensors([(40,), (40,)]))
    for each, alias in zip(optimizers, (torch.detach, torch.clone), strict=True):
        take_steps(each, range(2))
        a, b = each.param_groups[0]["params"]
        a.grad, b.grad = alias(a), alias(each.state[b]["exp_avg"])
        each.step()
    assert_same(*optimizers)


def test_gradients_may_stay_in_place_for_some_steps_and_then_move():
    optimizers = beside_torch(lambda: random_tensors([(40,), (4, 5)]))
    for each in optimizers:
        retired = []
        for step in range(9):
            for p in each.param_groups[0]["params"]:
                if step % 3 == 0:
                    retired.append(p.grad)
                    p.grad = torch.empty_like(p)
                p.grad.copy_(p.detach() - step)
            each.step()
    assert_same(*optimizers)


def test_it_follows_moved_tensors_and_keeps_none_alive():
    optimizers = beside_torch(lambda: random_tensors([(40,)] * 5))
    for each in optimizers:
        take_steps(each, range(3))
        p = each.param_groups[0]["params"][1]
        old = [p, p.grad, each.state[p]["exp_avg"]]
        storages = [StorageWeakRef(x.untyped_storage()) for x in old]
        p.data, p.grad, each.state[p]["exp_avg"] = (x.clone() for x in old)
        del old
        gc.collect()
        assert all(storage.expired() for storage in storages)
        version = p._version, each.state[p]["exp_avg"]._version
        take_steps(each, range(3, 5))
        assert (
            p._version > version[0] and each.state[p]["exp_avg"]._version > version[1]
        )
    assert_same(*optimizers)


def test_it_follows_the_compilers_stance_from_step_to_step():
    optimizers = beside_torch(lambda: random_tensors([(40,), (3,)]))
    for step, stance in enumerate(("force_eager", "eager_then_compile", "default")):
        with torch.compiler.set_stance(stance):
            for each in optimizers:
                take_steps(each, [step])
    with torch.profiler.profile() as profile:
        optimizers[0].step()
    optimizers[1].step()
    assert "aten::sqrt" not in {event.name for event in profile.events()}
    assert_same(*optimizers)
