"""RMSpropTF and PlainRAdam against their equations in plain Python floats."""

import itertools
import math

import pytest
import torch

from tests.dropin.cases import each_implementation, fresh
from tests.support import make, params_of, take_steps

GRADIENTS = [0.3, -1.2, 0.0, 2.5, 0.7, -0.1, 0.9, 1e-3, -4.0]


def rmsprop_tf(p, lr, alpha, eps, weight_decay, momentum, **on):
    v, a, b = 1.0, 0.0, 0.0
    for g in GRADIENTS:
        if on["decoupled_decay"]:
            p -= weight_decay * p
        else:
            g += weight_decay * p
        v += (1 - alpha) * (g * g - v)
        a += (1 - alpha) * (g - a)
        d = math.sqrt(v - a * a + eps if on["centered"] else v + eps)
        if momentum > 0 and on["lr_in_momentum"]:
            b = momentum * b + lr * g / d
            p -= b
        elif momentum > 0:
            b = momentum * b + g / d
            p -= lr * b
        else:
            p -= lr * g / d
        state = {"square_avg": v} | ({"grad_avg": a} if on["centered"] else {})
        yield p, state | ({"momentum_buffer": b} if momentum else {})


def plain_radam(p, lr, betas, eps, weight_decay, degenerated_to_sgd):
    (beta1, beta2), m, v = betas, 0.0, 0.0
    for t, g in enumerate(GRADIENTS, 1):
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        top = 2 / (1 - beta2) - 1
        n = top - 2 * t * beta2**t / (1 - beta2**t)
        if n >= 5:
            r = (1 - beta2**t) * (n - 4) / (top - 4) * (n - 2) / n * top / (top - 2)
            direction = math.sqrt(r) / (1 - beta1**t) * m / (math.sqrt(v) + eps)
            p -= lr * (weight_decay * p + direction)
        elif degenerated_to_sgd:
            p -= lr * (weight_decay * p + m / (1 - beta1**t))
        yield p, {"exp_avg": m, "exp_avg_sq": v}


def assert_follows(equations, name, implementation, **options):
    for values in itertools.product(*options.values()):
        settings = dict(zip(options, values, strict=True))
        p = torch.full((3,), 1.5, dtype=torch.float64)
        optimizer = make(name, [p], implementation=implementation, **settings)
        steps = zip(GRADIENTS, equations(1.5, **settings), strict=True)
        for t, (g, (weight, state)) in enumerate(steps, 1):
            p.grad = torch.full_like(p, g)
            optimizer.step()
            found = {k: x.view(-1)[-1].item() for k, x in optimizer.state[p].items()}
            assert found == pytest.approx(state | {"step": t}, rel=1e-11), settings
            assert p.tolist() == pytest.approx([weight] * 3, rel=1e-11), settings


@each_implementation
def test_rmsprop_tf(implementation):
    assert_follows(
        rmsprop_tf,
        "RMSpropTF",
        implementation,
        lr=[0.05],
        alpha=[0.8],
        eps=[1e-3],
        weight_decay=[0, 0.1],
        momentum=[0, 0.7],
        **dict.fromkeys(
            ["centered", "decoupled_decay", "lr_in_momentum"], [False, True]
        ),
    )


@each_implementation
def test_plain_radam(implementation):
    assert_follows(
        plain_radam,
        "PlainRAdam",
        implementation,
        lr=[0.05],
        betas=[(0.9, 0.999), (0.5, 0.9), (0.0, 0.6)],
        eps=[1e-3],
        weight_decay=[0, 0.1],
        degenerated_to_sgd=[False, True],
    )


def test_their_defaults():
    assert fresh("RMSpropTF", None).defaults == dict(
        lr=1e-2, alpha=0.9, eps=1e-10, weight_decay=0, momentum=0.0, centered=False,
        decoupled_decay=False, lr_in_momentum=True,
    )  # fmt: skip
    assert fresh("PlainRAdam", None).defaults == dict(
        lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, degenerated_to_sgd=True
    )


@each_implementation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_plain_radam_keeps_float32_moments_through_loading(implementation, dtype):
    first, second = (fresh("PlainRAdam", implementation, dtype=dtype) for _ in range(2))
    take_steps(first, range(2))
    second.load_state_dict(first.state_dict())
    for p, q in zip(params_of(first), params_of(second), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            assert second.state[q][key].dtype is torch.float32
            assert torch.equal(second.state[q][key], first.state[p][key])
