"""`state_dtype`: states in another float, or in 8 bits."""

import io
import math

import pytest
import torch

from optgen import State, optimizer
from optgen.measuring.memory import peak_bytes, state_bytes
from optgen.optim._runtime.low_memory.quantization import dequantize, quantize
from tests.support import (
    IMPLEMENTATIONS,
    SPECS,
    WIDE,
    make,
    random_tensors,
    shapes_for,
    take_steps,
)


@optimizer
def Keep(p, g, t, kept=State("kept")):
    """Shows last step's gradient, as it came back from the state."""
    p = kept
    kept = g


def round_trip(values, implementation):
    p = torch.zeros_like(values)
    p.grad = values
    keep = Keep.build()([p], state_dtype=torch.int8, implementation=implementation)
    keep.step()
    entry = {key: x.clone() for key, x in keep.state[p].items()}
    keep.step()
    return p, entry


def awkward_values():
    signed, wide = torch.randn(2048), torch.exp(torch.empty(2048).uniform_(-20, 0))
    special = torch.tensor([0, math.inf, -math.inf, math.nan, 1, -2] * 50)
    extreme = torch.tensor([3e38, 1e-44, 1e30, 0] * 64 + [1e-40] * 256)
    return torch.cat([signed, wide, torch.zeros(256), extreme, special])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_the_code_suits_the_values(implementation):
    values = awkward_values()
    back, _ = round_trip(values, implementation)
    signed, wide = slice(0, 2048), slice(2048, 4096)
    assert (back[signed] - values[signed]).norm() < 0.025 * values[signed].norm()
    assert ((back[wide] / values[wide]).log().abs() < math.log(1.26)).all()
    never_negative = slice(2048, -300)
    assert torch.equal(back[never_negative] == 0, values[never_negative] == 0)
    torch.testing.assert_close(
        back[-300:], values[-300:], rtol=0, atol=0, equal_nan=True
    )


def test_every_implementation_writes_the_same_codes():
    values = awkward_values()
    runs = [round_trip(values, implementation) for implementation in IMPLEMENTATIONS]
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.inductor
def test_inductor_writes_them_too():
    values = awkward_values()
    torch.testing.assert_close(
        round_trip(values, "fused"),
        round_trip(values, "native"),
        rtol=0,
        atol=0,
        equal_nan=True,
    )


def test_coding_again_changes_nothing():
    once = dequantize(*quantize(torch.randn(5000)))
    assert torch.equal(dequantize(*quantize(once)), once)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e12])
def test_an_outlier_does_not_blow_up_its_neighbours(outlier, implementation):
    p = torch.zeros(8192)
    adamw = make(
        "AdamW",
        [p],
        lr=1.0,
        weight_decay=0,
        state_dtype=torch.int8,
        implementation=implementation,
    )
    for step in range(20):
        before, p.grad = p.clone(), torch.randn(8192) * (step < 10)
        p.grad[::256] = outlier
        adamw.step()
        assert (p - before).abs().max() < 3


def saved_bytes(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return len(file.getvalue())


def test_adamw_takes_at_most_027_of_its_bytes():
    small, full = (
        make("AdamW", random_tensors([(512, 600), (600,), (70001,)]), state_dtype=d)
        for d in (torch.int8, None)
    )
    for each in (small, full):
        take_steps(each, range(1))
    assert state_bytes(small) <= 0.27 * state_bytes(full)
    assert saved_bytes(small) <= 0.27 * saved_bytes(full)


@pytest.mark.inductor
@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param(x, marks=[pytest.mark.wide] * (x == "fused"))
        for x in IMPLEMENTATIONS
    ],
)
@pytest.mark.parametrize(
    "dtype, keywords",
    [
        (torch.float32, {}),
        (torch.bfloat16, {"rounding": "kahan", "state_dtype": torch.int8}),
    ],
    ids=["plain", "compact"],
)
def test_a_step_makes_no_full_size_copy(dtype, keywords, implementation):
    p = torch.zeros(9_000_000, dtype=dtype)
    p.grad = torch.ones_like(p)
    adamw = make("AdamW", [p], implementation=implementation, **keywords)
    adamw.step()
    assert peak_bytes(adamw.step) <= 32e6


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.one_in(3)
def test_every_spec_trains_alike_in_8_bits(name):
    (shape,) = shapes_for(name, [(64, 65)])
    for implementation in IMPLEMENTATIONS if WIDE else ("native",):
        (start,) = random_tensors([shape])
        moved = []
        for dtype in (torch.int8, None):
            each = make(
                name,
                [p := start.clone()],
                state_dtype=dtype,
                implementation=implementation,
            )
            take_steps(each, range(6))
            moved.append(p - start)
        assert (moved[0] - moved[1]).norm() <= 0.2 * moved[1].norm()


def dtypes(name, shape, **keywords):
    each = make(name, random_tensors([shape]), **keywords)
    take_steps(each, range(2))
    (entry,) = each.state.values()
    return {
        key: x.dtype
        for key, x in entry.items()
        if key != "step" and not key.endswith(".scale")
    }


def test_what_cannot_bear_it_stays():
    assert set(dtypes("AdamW", (4095,), state_dtype=torch.int8).values()) == {
        torch.float32
    }
    assert dtypes("NAdam", (4096,), state_dtype=torch.int8) == {
        "mu_product": torch.float32,
        "exp_avg": torch.int8,
        "exp_avg_sq": torch.int8,
    }
    for blanket in (torch.int8, torch.bfloat16):
        found = dtypes("AdamWScheduleFree", (4096,), state_dtype=blanket)
        assert (found["z"], found["exp_avg_sq"]) == (torch.float32, blanket)
    assert dtypes("ASGD", (4096,), state_dtype=torch.int8)["ax"] == torch.float32


def test_a_dict_names_each_state():
    assert dtypes("AdamW", (4096,), state_dtype={"exp_avg": torch.bfloat16}) == {
        "exp_avg": torch.bfloat16,
        "exp_avg_sq": torch.float32,
    }
    with pytest.raises(ValueError, match="'m', but AdamW's states are"):
        make("AdamW", [torch.zeros(1)], state_dtype={"m": torch.int8})
    with pytest.raises(ValueError, match="not torch.int32"):
        make("AdamW", [torch.zeros(1)], state_dtype=torch.int32)


@pytest.mark.parametrize("target", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("source", ["torch", torch.float16, torch.int8], ids=str)
def test_a_checkpoint_in_another_dtype_is_converted(source, target):
    (p,) = random_tensors([(70, 70)])
    saver = (
        torch.optim.AdamW([p])
        if source == "torch"
        else make("AdamW", [p], state_dtype=source)
    )
    take_steps(saver, range(3))
    loader = make("AdamW", [q := p.clone()], state_dtype=target)
    loader.load_state_dict(saver.state_dict())
    assert loader.state[q]["exp_avg"].dtype == (target or torch.float32)
    assert ("exp_avg.scale" in loader.state[q]) == (target is torch.int8)
    start = p.clone()
    for each in (saver, loader):
        take_steps(each, range(3, 4))
    assert (p - q).norm() < 0.05 * (p - start).norm()


def test_blocks_follow_the_indices_whatever_the_layout():
    (p,) = random_tensors([(16, 32, 3, 3)])
    q = p.contiguous(memory_format=torch.channels_last)
    for each in (p, q):
        take_steps(make("AdamW", [each], state_dtype=torch.int8), range(3))
    assert torch.equal(p, q)
