"""`rounding`: 16-bit weights and averages that keep moving."""

import copy
import io

import pytest
import torch

from optgen.optim._runtime.low_memory.noise import counter_start, random_bits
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

ROUNDINGS = ("kahan", "stochastic")
NARROW = (torch.bfloat16, torch.float16)


def weights(optimizer, p):
    return p.double() + optimizer.state[p].get("compensation", 0)


def distance_moved(dtype, slope, size=4096, **keywords):
    p = torch.full((size,), 1.703125, dtype=dtype)
    p.grad = torch.full_like(p, slope)
    adamw = make("AdamW", [p], lr=1e-3, **keywords)
    for _ in range(200):
        adamw.step()
    return 1.703125 - float(weights(adamw, p).mean())


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    "slope, decay", [(1.0, 0.0), (0.0, 0.1)], ids=["steps", "decay alone"]
)
@pytest.mark.one_in(3)
def test_small_steps_add_up(slope, decay, rounding, dtype, implementation):
    exact = distance_moved(torch.float64, slope, 1, weight_decay=decay)
    moved = distance_moved(
        dtype,
        slope,
        weight_decay=decay,
        rounding=rounding,
        implementation=implementation,
    )
    assert moved == pytest.approx(exact, rel=0.03)


def test_nearest_loses_them():
    assert distance_moved(torch.bfloat16, 1.0) == 0


@pytest.mark.inductor
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.one_in(2)
def test_inductor_really_rounds(rounding):
    moved = distance_moved(
        torch.bfloat16, 1.0, weight_decay=0, rounding=rounding, implementation="fused"
    )
    assert moved == pytest.approx(0.2, rel=0.03)


@pytest.mark.parametrize("implementation", ["foreach", "native"])
@pytest.mark.parametrize(
    "dtype, keywords",
    [(torch.bfloat16, {"rounding": r}) for r in ROUNDINGS]
    + [(torch.float32, {"state_dtype": d}) for d in (torch.bfloat16, torch.int8)],
    ids=str,
)
def test_a_slow_average_does_not_stall(dtype, keywords, implementation):
    p = torch.zeros(4096, dtype=dtype)
    adamw = make("AdamW", [p], implementation=implementation, **keywords)
    for slope in [30.0] + [0.0] * 300:
        p.grad = torch.full_like(p, slope)
        adamw.step()
    assert float(adamw.inspect(p)["v"].mean()) == pytest.approx(
        0.9 * 0.999**301, rel=0.02
    )


def run(name, implementation, steps, **keywords):
    params = random_tensors(
        shapes_for(name, [(70, 70), (9,), (9, 9)]), dtype=torch.bfloat16
    )
    optimizer = make(name, params, implementation=implementation, **keywords)
    take_steps(optimizer, steps)
    return optimizer


def same(a, b):
    return all(
        torch.equal(p, q) for p, q in zip(params_of(a), params_of(b), strict=True)
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_the_seed_alone_decides_the_run(implementation):
    stream = torch.get_rng_state()
    first, again, other = (
        run("SGD", implementation, range(3), rounding="stochastic", rounding_seed=s)
        for s in (1, 1, 2)
    )
    assert same(first, again) and not same(first, other)
    assert torch.equal(stream, torch.get_rng_state())
    assert all(set(entry) == {"step"} for entry in first.state.values())


def test_the_default_seed_is_torchs():
    torch.manual_seed(2**40 + 5)
    assert (
        run("SGD", None, range(1), rounding="stochastic").param_groups[0][
            "rounding_seed"
        ]
        == 2**40 + 5
    )


def test_implementations_draw_the_same_bits():
    runs = [
        run("SGD", each, range(3), lr=2**-9, rounding="stochastic")
        for each in IMPLEMENTATIONS
    ]
    assert all(same(runs[0], other) for other in runs)


def test_the_bits_are_uniform_and_unrelated():
    flat = torch.empty(1 << 18)
    a, b = (
        random_bits(counter_start(7, stream), flat).double() / 2**31
        for stream in (0, 1)
    )
    assert (torch.histc(a, 64, 0, 1) / len(a) * 64 - 1).abs().max() < 0.08
    pairs = [(a, b), *((a[lag:], a[:-lag]) for lag in (1, 2, 3, 16, 89, 256, 768))]
    assert (
        max(abs(float(torch.corrcoef(torch.stack(pair))[0, 1])) for pair in pairs)
        < 0.02
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize(
    "keywords",
    [{"rounding": "kahan"}, {"rounding": "stochastic"}, {"state_dtype": torch.int8}],
    ids=str,
)
def test_a_resumed_run_continues_bit_for_bit(keywords, name, implementation):
    keywords = keywords | ({"momentum": 0.9} if name == "SGD" else {})
    unbroken = run(name, implementation, range(3), **keywords)
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    torch.manual_seed(99)
    resumed = make(
        name,
        copy.deepcopy(params_of(unbroken)),
        implementation=implementation,
        **keywords,
    )
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for optimizer in (unbroken, resumed):
        take_steps(optimizer, range(3, 6))
    assert same(unbroken, resumed)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("implementation", ["single", "native"])
def test_exact_and_special_values_stay(implementation, dtype, rounding):
    p = torch.tensor(
        [0, 1, -3.5, 2**-24, torch.inf, -torch.inf, torch.nan] * 9, dtype=dtype
    )
    before, p.grad = p.clone(), torch.zeros_like(p)
    sgd = make("SGD", [p], rounding=rounding, implementation=implementation)
    for _ in range(3):
        sgd.step()
    torch.testing.assert_close(p, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", SPECS)
def test_every_spec_follows_float32_with_kahan(name):
    """One step from equal values: the weights and their compensation hold 16 bits."""
    shapes = shapes_for(name, [(12, 12), (9,)])
    for implementation in IMPLEMENTATIONS if WIDE else ("foreach",):
        narrow = random_tensors(shapes, dtype=torch.bfloat16)
        wide = [p.float() for p in narrow]
        kahan = make(
            name,
            narrow,
            rounding="kahan",
            state_dtype=torch.float32,
            implementation=implementation,
        )
        plain = make(name, wide, implementation=implementation)
        set_gradients(kahan, 0)
        for p, q in zip(narrow, wide, strict=True):
            q.grad = p.grad.float()
        if (
            "eps" in plain.defaults
            and isinstance(plain.defaults["eps"], tuple)
            and None in plain.defaults["eps"]
        ):
            for optimizer in (kahan, plain):  # None stands for the dtype's own epsilon.
                optimizer.param_groups[0]["eps"] = tuple(
                    1e-7 if e is None else e for e in plain.defaults["eps"]
                )
        fed_step(kahan)
        fed_step(plain)
        for p, q in zip(narrow, wide, strict=True):
            torch.testing.assert_close(
                weights(kahan, p), q.double(), rtol=2**-15, atol=1e-6
            )


def test_a_bad_rounding_is_named():
    with pytest.raises(ValueError, match="rounding must be one of .* not 'up'"):
        make("SGD", [torch.zeros(1)], rounding="up")
