"""`rounding="master"`: float32's trajectory, from bfloat16 weights and 16 further bits."""

import copy
import io
import math

import pytest
import torch

from tests.support import (
    IMPLEMENTATIONS,
    SPECS,
    WIDE,
    fed_step,
    make,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

SAMPLE = ("AdamW", "SGD", "Adafactor", "Prodigy", "AdamWScheduleFree", "Muon")


def pair(name, shapes, **keywords):
    narrow = random_tensors(shapes_for(name, shapes), dtype=torch.bfloat16)
    return (
        make(name, narrow, rounding="master", **keywords),
        make(name, [p.float() for p in narrow], **keywords),
    )


def step_both(master, plain, steps):
    for seed in steps:
        set_gradients(master, seed)
        for p, q in zip(params_of(master), params_of(plain), strict=True):
            q.grad = p.grad.float()
        fed_step(master)
        fed_step(plain)


def assert_same_bits(master, plain):
    for p, q in zip(params_of(master), params_of(plain), strict=True):
        assert torch.equal(master.full_precision(p), q)
        assert ((p.float() - q).abs() <= (q.bfloat16().float() - q).abs()).all()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", SPECS if WIDE else SAMPLE)
def test_it_is_the_float32_run(name, implementation):
    shapes = [(12, 12), (9,), (12, 12), (3, 5, 2)]
    master, plain = pair(name, shapes, implementation=implementation)
    step_both(master, plain, range(5))
    assert_same_bits(master, plain)
    for each in (master, plain):
        getattr(each, "eval", bool)()
    assert_same_bits(master, plain)


@pytest.mark.parametrize(
    "keywords",
    [
        *({"implementation": name} for name in ("foreach", "native")),
        {"implementation": "foreach", "capturable": True},
        pytest.param({"implementation": "fused"}, marks=pytest.mark.inductor),
    ],
    ids=str,
)
@pytest.mark.one_in(3)
def test_on_a_networks_gradients_and_large_tensors(keywords):
    model = torch.nn.Sequential(
        torch.nn.Linear(520, 520), torch.nn.Tanh(), torch.nn.Linear(520, 3)
    )
    narrow = [p.detach().bfloat16() for p in model.parameters()]
    master = make("AdamW", narrow, rounding="master", **keywords)
    plain = make("AdamW", [p.float() for p in narrow], **keywords)
    for _ in range(4):
        torch._foreach_copy_([p.detach() for p in model.parameters()], narrow)
        loss = model(torch.randn(8, 520)).square().mean()
        grads = torch.autograd.grad(loss, list(model.parameters()))
        for p, q, grad in zip(narrow, params_of(plain), grads, strict=True):
            p.grad, q.grad = grad.bfloat16(), grad.bfloat16().float()
        master.step()
        plain.step()
    assert_same_bits(master, plain)


def test_in_triton(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("OPTGEN_CPU_KERNELS", "triton")
    master, plain = pair("AdamW", [(50, 50), (9,)], implementation="native")
    step_both(master, plain, range(3))
    assert_same_bits(master, plain)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_special_values(implementation):
    largest = torch.finfo(torch.float32).max
    values = torch.tensor(
        [math.nan, math.inf, -math.inf, largest, 1 + 2**-8, -1e-30] * 7
    )
    p = torch.zeros(len(values), dtype=torch.bfloat16)
    p.grad_dtype, p.grad = None, -values
    sgd = make("SGD", [p], lr=1.0, rounding="master", implementation=implementation)
    for _ in range(2):
        sgd.step()
        p.grad = torch.zeros_like(values)
        torch.testing.assert_close(
            sgd.full_precision(p), values, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_weight_that_the_user_masks_stays_infinite(implementation):
    (p,) = random_tensors([(64,)], dtype=torch.bfloat16)
    sgd = make("SGD", [p], rounding="master", implementation=implementation)
    take_steps(sgd, range(2))
    p.fill_(-math.inf)
    take_steps(sgd, range(1))
    assert p.isneginf().all()


def test_it_takes_two_more_bytes_and_resumes():
    master, plain = pair("AdamW", [(70, 70)])
    step_both(master, plain, range(2))
    (entry,) = master.state.values()
    dtypes = [entry[key].dtype for key in ("master_bits", "exp_avg", "exp_avg_sq")]
    assert dtypes == [torch.int16, torch.float32, torch.float32]
    torch.save(master.state_dict(), file := io.BytesIO())
    resumed = make("AdamW", copy.deepcopy(params_of(master)), rounding="master")
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    step_both(resumed, plain, range(2, 4))
    assert_same_bits(resumed, plain)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("rounding", ["kahan", "master"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [0.0, 2.0**-12])
def test_extra_bits_do_not_outlive_their_weight(scale, dtype, rounding, implementation):
    (p,) = random_tensors([(500,)], dtype=dtype)
    sgd = make("SGD", [p], rounding=rounding, implementation=implementation)
    take_steps(sgd, range(3))
    replaced = p.mul_(scale).float()
    p.grad.zero_()
    sgd.step()
    torch.testing.assert_close(
        sgd.full_precision(p), replaced, rtol=torch.finfo(dtype).eps, atol=scale**2
    )


def test_full_precision_of_other_weights():
    a, b = torch.ones(3, dtype=torch.float64), torch.ones(3, dtype=torch.float16)
    sgd = make("SGD", [a, b], lr=1e-5, rounding="kahan")
    a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
    sgd.step()
    assert torch.equal(sgd.full_precision(a), a) and b[0] == 1
    assert sgd.full_precision(b)[0].item() == pytest.approx(1 - 1e-5, abs=1e-7)
    with pytest.raises(ValueError, match="not one of"):
        sgd.full_precision(torch.ones(3))


@pytest.mark.parametrize(
    "dtype, keywords, error",
    [(torch.float32, {}, 0), (torch.bfloat16, {"rounding": "kahan"}, 2**-15)],
    ids=["float32", "kahan"],
)
def test_another_setting_takes_over_the_bits(dtype, keywords, error):
    master, plain = pair("AdamW", [(70, 70)])
    step_both(master, plain, range(2))
    (p,) = (x.to(dtype, copy=True) for x in params_of(master))
    other = make("AdamW", [p], **keywords)
    other.param_groups[0].setdefault("rounding", "nearest")
    other.load_state_dict(master.state_dict())
    exact = params_of(plain)[0]
    torch.testing.assert_close(other.full_precision(p), exact, rtol=error, atol=0)
    assert "master_bits" not in other.state[p]
    if keywords:
        (q,) = params_of(master)
        q.copy_(p)
        master.load_state_dict(other.state_dict())
        assert torch.equal(master.full_precision(q), other.full_precision(p))
