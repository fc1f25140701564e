"""The Triton kernels' values: in Triton's interpreter, and on a GPU if there is one."""

import math

import pytest
import torch

from optgen.checking.agreement import DTYPES
from optgen.optim._runtime.native.shared_text import TRITON_HEADER
from optgen.optim._runtime.native_triton import kernels as triton_kernels
from optgen.optim._runtime.native_triton.programs import TRITON_TILE, TritonProgram
from tests.agreement import disagreement
from tests.configurations import configurations
from tests.gpu.support import Extremes, assert_same, busy_settings, sampled, tensors_of
from tests.support import (
    SPECS,
    WIDE,
    algorithm,
    fed_step,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

SHAPES = [(65, 40), (7,), (3, 4, 5), (), (9, 4)]
SAMPLE = ("AdamW", "SGD", "CautiousAdamW", "Adafactor", "Muon")


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], triton_kernels.launch_program
    monkeypatch.setattr(
        triton_kernels, "launch_program", lambda *a: (seen.append(a), launch(*a))
    )
    return seen


def pair(name, params, **keywords):
    """The optimizer on Triton, and on torch's operations. `params` makes each its own."""
    return [
        make(name, params(), implementation=implementation, **keywords)
        for implementation in ("native", "single")
    ]


@pytest.mark.parametrize("name", sampled(*SAMPLE))
def test_kernels_agree_with_the_reference(name, triton_device, launches):
    cls, busy = optimizer_class(name), busy_settings(name)
    runs = [(busy, dtype) for dtype in (DTYPES if WIDE else DTYPES[1:2])]
    runs += [(s, DTYPES[0]) for s in configurations(algorithm(name), cls, 0) if WIDE]
    for settings, dtype in runs:
        variants = {"plain": {"implementation": "native"}}
        if settings is busy and not algorithm(name).decomposes:
            variants["capturable"] = variants["plain"] | {"capturable": True}
        found = disagreement(
            SPECS[name], cls, settings, variants, dtype, triton_device, SHAPES, 3
        )
        assert all(f.agrees for f in found.values()), (settings, dtype, found)
    assert launches


@pytest.mark.parametrize("name", sampled("CautiousAdamW"))
def test_layouts_and_sizes(name, triton_device):
    sizes = [(23, 89), (32, 64), (63, 65), (64, 64), (17, 241)]
    assert {math.prod(s) % TRITON_TILE for s in sizes} == {0, 1, TRITON_TILE - 1}
    shapes = shapes_for(name, [(0, 3), (1, 1), *sizes, (0, 2)])

    def params():
        *plain, shifted, turned, gapped = random_tensors(
            [*shapes, (64 * 40 + 1,), (40, 64), (12, 10)], 0, DTYPES[0], triton_device
        )
        return [*plain, shifted[1:].view(64, 40), turned.T, gapped[::2, ::2]]

    ours, theirs = pair(name, params)
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(2))
    if algorithm(name).has_matrices:  # Rounding decides much in their results.
        assert_same(ours, theirs, rtol=0, atol=1e-2)
    else:
        assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nothing_is_written_around_a_tensor(dtype, triton_device):
    memory = torch.ones(3 * TRITON_TILE, dtype=dtype, device=triton_device)
    parts = [memory[16 : 17 + TRITON_TILE], memory[2 * TRITON_TILE - 7 : -1]]
    for part in parts:
        part.grad = torch.ones_like(part)
    make("SGD", parts, lr=1.0, implementation="native").step()
    assert not any(part.any() for part in parts)
    assert memory.count_nonzero() == len(memory) - sum(map(len, parts))


@pytest.mark.parametrize(
    "dtype, options",
    [
        *(
            (d, {"rounding": r})
            for d in DTYPES[2:]
            for r in (None, "stochastic", "kahan")
        ),
        (torch.bfloat16, {"rounding": "master"}),
        (torch.float32, {"state_dtype": torch.int8}),
        (torch.float32, {"state_dtype": torch.bfloat16}),
        (torch.float64, {"state_dtype": torch.int8}),
        (torch.bfloat16, {"state_dtype": torch.float32}),
    ],
    ids=str,
)
def test_rounding_gives_the_bits_that_torch_gives(dtype, options, triton_device):
    """With powers of two as factors, only the rounding of stores could differ."""
    options = {key: value for key, value in options.items() if value}

    def params():
        return random_tensors([(4096 + 300,), (4096,), (5,)], 0, dtype, triton_device)

    optimizers = pair("SGD", params, lr=2**-6, momentum=0.5, **options)
    for optimizer in optimizers:
        for step in range(3):
            set_gradients(optimizer, step)
            first, second, _ = params_of(optimizer)
            first.grad[:3] = torch.tensor([math.nan, math.inf, 0.0])
            first.grad[256:1024] *= 2**-16
            second.grad.abs_()
            optimizer.step()
    assert_same(*optimizers, rtol=0, atol=0)


@pytest.mark.parametrize("name", sampled("AdamW", "Adafactor"))
def test_nan_and_infinity_spread_as_in_torch(name, triton_device):
    if algorithm(name).decomposes or optimizer_class(name).rule.sparse == "only":
        pytest.skip("it takes no dense gradient with a NaN")
    optimizers = pair(
        name, lambda: random_tensors([(4, 5)] * 3, 0, DTYPES[0], triton_device)
    )
    for optimizer in optimizers:
        set_gradients(optimizer, 0)
        for p, value in zip(params_of(optimizer), (math.nan, math.inf, 0), strict=True):
            p.grad[1, 2] = value
        fed_step(optimizer)
    ours, theirs = ([t["p"].isfinite() for t in tensors_of(o)] for o in optimizers)
    torch.testing.assert_close(ours, theirs)


def test_maxima_ignore_the_tail_and_keep_a_nan(triton_device):
    shapes = [(3, 41, 20), (3, 41, 20), (2, 3, 4)]
    optimizers = [
        Extremes.build()(
            random_tensors(shapes, device=triton_device), implementation=name
        )
        for name in ("native", "single")
    ]
    for optimizer in optimizers:
        set_gradients(optimizer, 0)
        params_of(optimizer)[1].grad[2, 40, 19] = math.nan
        optimizer.step()
    assert_same(*optimizers)
    assert [bool(p.isnan().all()) for p in params_of(optimizer)] == [False, True, False]


@pytest.mark.parametrize(
    "reduced, inner", [(3, 5), (2049, 1), (7, 2**31 + 1), (2**33, 3), (1, 2048)]
)
def test_broadcast_places_beyond_32_bits(reduced, inner, triton_device):
    source = f"""{TRITON_HEADER}
def stage_0(out, start, outer, per_outer, inner, per_inner):
    part = part_of(start.to(tl.int64), TILE, True)
    places = broadcast_places((outer, per_outer, inner, per_inner), part)
    tl.store(pointer(out, tl.int64) + part[1], places)
"""
    program, outer = TritonProgram(source, 0, torch.float32, (), ()), reduced * inner
    runs = [x for n in (outer, inner) for x in (n, (2**63 - 1) // n)]
    places = torch.empty(TRITON_TILE, dtype=torch.int64, device=triton_device)
    for start in (0, outer, 5 * outer - 9, 3 * inner - 1, 2**45 + 11):
        triton_kernels.launch_program(program, 1, [places, start, *runs], places.device)
        n = torch.arange(TRITON_TILE) + start
        assert torch.equal(places.cpu(), n // outer * inner + n % inner)


def test_one_launch_steps_all_tensors_and_bumps_versions(triton_device, launches):
    params = random_tensors([(n,) for n in range(1, 12)], device=triton_device)
    take_steps(make("AdamW", params, implementation="native"), range(2))
    assert len(launches) == 2
    assert all(p._version >= 2 for p in params)


def test_an_overflow_skips_the_step_on_the_device(triton_device):
    params = random_tensors([(TRITON_TILE + 3,)], device=triton_device)
    optimizer = make("AdamW", params, implementation="native", capturable=True)
    take_steps(optimizer, range(1))
    before = tensors_of(optimizer)
    optimizer.grad_scale = torch.tensor(8.0, device=triton_device)
    optimizer.found_inf = torch.tensor(1.0, device=triton_device)
    take_steps(optimizer, range(1, 2))
    torch.testing.assert_close(tensors_of(optimizer), before, rtol=0, atol=0)
    optimizer.found_inf.zero_()
    optimizer.step()
    assert not torch.equal(params[0].cpu(), before[0]["p"])


def test_a_captured_step_makes_tables_of_its_own(triton_on_cpu, monkeypatch, launches):
    ours, theirs = pair("AdamW", lambda: random_tensors([(5,), (9,)]), capturable=True)
    take_steps(ours, range(3))
    with monkeypatch.context() as patch:
        patch.setattr(triton_kernels, "is_capturing", lambda device: True)
        patch.setattr(triton_kernels, "upload", None)
        take_steps(ours, range(3, 4))
    take_steps(ours, range(4, 5))
    before, captured, after = (arguments[1] for _, _, arguments, _ in launches[2:])
    assert before is after and captured is not before
    take_steps(theirs, range(5))
    assert_same(ours, theirs)
