"""`rand` and `randn`: what their values depend on, and how random they are."""

import math

import pytest
import torch

from optgen import State, optim, optimizer, rand, randn, shape
from optgen.compiler import IMPLEMENTATIONS, build_plain_class

SIZE = 1 << 18
BOUND = 4.5 / math.sqrt(SIZE)
"""Of a mean of so many numbers of variance 1: chance passes it once in 150,000 tries."""
each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


@optimizer
def Noise(p, g, t, other=State("other"), flat=State("flat"), *, period=1):
    p = randn(shape(p), key=(t - 1) // period)
    other = randn(shape(p), key=(t - 1) // period)
    flat = rand(shape(p))


def drawn(steps=1, params=None, cls=None, **keywords):
    """For each step, and each parameter: its two normal draws and its uniform one."""
    params = params or [torch.zeros(SIZE), torch.zeros(SIZE)]
    noise, found = (cls or Noise.build())(params, **keywords), []
    for _ in range(steps):
        for p in params:
            p.grad = torch.zeros_like(p)
        noise.step()
        each = ((p, noise.state[p]["other"], noise.state[p]["flat"]) for p in params)
        found.append([[x.to(torch.float64, copy=True) for x in xs] for xs in each])
    return found


@pytest.mark.parametrize("seed", [0, 1, 2**63 - 1])
def test_the_moments_are_those_of_the_distributions(seed):
    [[(normal, _, flat), _]] = drawn(seed=seed)
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs(normal.pow(power).mean() - mean) < BOUND * math.sqrt(variance)
    assert 0 < flat.min() and flat.max() < 1
    for uniform in (flat, torch.special.ndtr(normal)):
        gaps = uniform.sort().values - (torch.arange(SIZE) + 0.5) / SIZE
        assert gaps.abs().max() < 2.2 / math.sqrt(SIZE)  # Kolmogorov's test at 0.0001.


def assert_unrelated(a, b):
    """Neither their values nor their sizes go together, at any shift."""
    for x, y in ((a, b), (a.abs(), b.abs())):
        x, y = ((each - each.mean()) / each.std() for each in (x, y))
        correlations = (
            torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y).conj()) / SIZE
        )
        assert correlations[int(a is b) :].abs().max() < 6 / math.sqrt(SIZE)


def test_elements_steps_calls_parameters_and_seeds_are_unrelated():
    (first, second), (later, later_second) = drawn(2, seed=5)
    [[next_seed, _]], [[far_seed, _]] = drawn(seed=6), drawn(seed=5 + 2**32)
    for index in (0, 2):
        for other in (first, second, later, later_second, next_seed, far_seed):
            assert_unrelated(first[index], other[index])
        assert_unrelated(second[index], later[index])
    assert_unrelated(first[0], first[1])
    assert_unrelated(first[0], first[2])


def test_that_check_sees_a_shifted_copy_and_a_weak_generator():
    [[(normal, _, _), _]] = drawn()
    counted = (torch.arange(SIZE) * 0x61C88647 % 2**32).double()
    for a, b in ((normal, normal.roll(1234)), (counted, counted)):
        with pytest.raises(AssertionError):
            assert_unrelated(a, b)


@each_implementation
def test_a_value_goes_by_its_index_whatever_the_layout_dtype_or_cut(implementation):
    size = (3, 100, 32, 33)  # More than one of eager code's pieces.
    [[expected]] = drawn(params=[torch.zeros(size).double()], implementation="single")
    for p in (
        torch.zeros(size),
        torch.zeros(size).contiguous(memory_format=torch.channels_last),
        torch.zeros(*size, 2)[..., 0],
        torch.zeros(size, dtype=torch.bfloat16),
        torch.zeros(size, dtype=torch.float16),
    ):
        [[found]] = drawn(params=[p], implementation=implementation)
        tolerance = max(8e-6, torch.finfo(p.dtype).eps)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_a_key_holds_the_values_and_a_missing_gradient_moves_no_position():
    steps = [step[0][0] for step in drawn(3, [torch.zeros(9)], period=2)]
    assert torch.equal(steps[0], steps[1]) and not torch.equal(steps[1], steps[2])
    [[_, (expected, _, _)]] = drawn(params=[torch.zeros(4), torch.zeros(9)])
    idle, p = torch.zeros(4), torch.zeros(9)
    p.grad = torch.zeros(9)
    Noise.build()([{"params": [idle]}, {"params": [p]}]).step()
    assert torch.equal(p.double(), expected)


@pytest.mark.parametrize("build", [Noise.build, lambda: build_plain_class(Noise)])
def test_the_seed_is_torchs_initial_one_and_its_generator_is_left_alone(build):
    cls = build()
    torch.manual_seed(41)
    before = torch.get_rng_state()
    found = drawn(params=[torch.zeros(9)], cls=cls)
    assert torch.equal(torch.get_rng_state(), before)
    assert cls([torch.zeros(1)]).param_groups[0]["seed"] == 41
    torch.manual_seed(0)
    torch.testing.assert_close(drawn(params=[torch.zeros(9)], cls=cls, seed=41), found)


@optimizer(sparse="also")
def SparseNoise(p, g, t):
    p = p + g * randn(shape(p))


@each_implementation
def test_a_sparse_gradient_meets_the_numbers_of_its_rows(implementation):
    grad, params = torch.zeros(5, 2), [torch.zeros(5, 2), torch.zeros(5, 2)]
    grad[3] = 1
    for p, given in zip(params, (grad, grad.to_sparse(1)), strict=True):
        p.grad = given
        SparseNoise.build()([p], implementation=implementation).step()
    assert torch.equal(*params) and params[0][3].all()


def test_members_of_a_combined_with_one_seed_get_a_warning():
    members = [Noise.build()([torch.zeros(1)]) for _ in range(2)]
    with pytest.warns(UserWarning, match="its own `seed`"):
        optim.Combined(a=members[0], b=members[1])


def test_a_seed_must_be_whole():
    with pytest.raises(ValueError, match="seed must be a whole number"):
        Noise.build()([torch.zeros(1)], seed=0.5)


@pytest.mark.parametrize(
    "implementation",
    ["native", pytest.param("fused", marks=[pytest.mark.inductor, pytest.mark.wide])],
)
def test_kernels_keep_no_noise_in_memory(implementation):
    p = torch.zeros(SIZE)
    p.grad, noise = torch.zeros(SIZE), Noise.build()([p], implementation=implementation)
    for _ in range(2):
        noise.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        noise.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < SIZE
