"""What only a GPU can show. Layouts and rounding on one are in test_triton.py."""

import pytest
import torch

from tests.gpu.support import BETAS_DECIDE_A_STATE, assert_same, busy_settings
from tests.support import (
    IMPLEMENTATIONS,
    SPECS,
    algorithm,
    make,
    needs_gpu,
    optimizer_class,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

pytestmark = needs_gpu
every_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def on_gpu(name, **keywords):
    if optimizer_class(name).rule.sparse == "only" or algorithm(name).decomposes:
        pytest.skip("sparse gradients and decompositions need the host")
    shapes = shapes_for(name, [(70, 64), (70, 64), (9, 4), (7,)])
    params = random_tensors(shapes, device="cuda")
    return make(name, params, **busy_settings(name) | keywords)


@every_implementation
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("name", SPECS)
def test_a_step_does_not_wait_for_the_gpu(name, capturable, implementation):
    optimizer = on_gpu(name, implementation=implementation, capturable=capturable)
    take_steps(optimizer, range(2))
    set_gradients(optimizer, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_implementation
@pytest.mark.parametrize("name", SPECS)
def test_replays_follow_a_changing_lr_and_betas(name, implementation):
    captured, eager = (
        on_gpu(name, implementation=implementation, capturable=True) for _ in range(2)
    )
    changing = []
    for optimizer in (captured, eager):
        group = optimizer.param_groups[0]
        keys = ["lr"] if name in BETAS_DECIDE_A_STATE else ["lr", "betas"]
        for key in filter(group.get, keys):
            changing.append(value := torch.tensor(group[key], device="cuda"))
            group[key] = tuple(value) if value.ndim else value
        take_steps(optimizer, range(3))
    set_gradients(captured, 3)  # At new addresses, as after a captured backward pass.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for seed in range(3, 6):
        for value in changing:
            value.mul_(0.9)
        take_steps(eager, range(seed, seed + 1))
        for ours, theirs in zip(params_of(captured), params_of(eager), strict=True):
            ours.grad.copy_(theirs.grad)
        graph.replay()
    assert_same(captured, eager)


@every_implementation
@pytest.mark.parametrize("capturable", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow(capturable, implementation):
    scaled, plain = (
        on_gpu("AdamW", implementation=implementation, capturable=capturable)
        for _ in range(2)
    )
    scaler = torch.amp.GradScaler("cuda")
    for seed in range(4):
        set_gradients(scaled, seed)
        for p in params_of(scaled):
            p.grad = scaler.scale(p.grad)
        if seed == 2:
            params_of(scaled)[0].grad[0, 0] = torch.inf
        else:
            take_steps(plain, range(seed, seed + 1))
        scaler.step(scaled)
        scaler.update()
    assert_same(scaled, plain)


def test_offsets_beyond_32_bits():
    size = 2**31 + 5
    if torch.cuda.mem_get_info()[0] < 5 * size:
        pytest.skip("it needs 10 GiB of free GPU memory")
    p = torch.ones(size, dtype=torch.float16, device="cuda")
    p.grad = torch.ones_like(p)
    make("SGD", [p], lr=0.5, implementation="native").step()
    assert p.amin() == p.amax() == 0.5
