"""The C products. Small whole numbers have exact products, so no tolerance is needed."""

import os
from random import Random
from unittest import mock

import pytest
import torch

from optgen.optim._runtime.native.product_text import C_PRODUCT
from optgen.optim._runtime.native_c import products
from optgen.optim._runtime.native_c.products import CProducts, c_products
from optgen.optim._runtime.native_c.threads import ThreadPool
from tests.agreement import disagreement
from tests.support import (
    SPECS,
    WIDE,
    make,
    optimizer_class,
    random_tensors,
    take_steps,
)

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")
    or not ThreadPool.entry(),
    reason="the C products need AVX2 and torch's threads",
)
needs_amx = pytest.mark.skipif(
    not getattr(torch.cpu, "get_capabilities", dict)().get("amx_bf16"),
    reason="the CPU has no AMX",
)
SIZES = (1, 5, 6, 8, 17, 63, 64, 65, 96, 97, 130, 255, 256, 257, 300, 523)
"""Around a tile, a panel, a band, a patch and the depth of a sum."""
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "within wider rows": lambda x: torch.cat([x, x * torch.nan], -1)[
        ..., : x.shape[-1]
    ],
    "every other": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
}
TRIANGLES = {"": torch.clone, "upper": torch.triu, "lower": torch.tril}


@pytest.fixture
def kernel():
    return c_products(C_PRODUCT)


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape).float()


def random_case(random, dtype):
    lead = random.choice([(), (1,), (3,), (2, 2)])
    rows, terms, columns = random.choices(SIZES, k=3)
    symmetric = random.random() < 0.3
    left, right = random.choices(list(TRIANGLES), k=2)
    a = TRIANGLES[left](whole_numbers(*lead, rows, terms))
    b = TRIANGLES[right](whole_numbers(*lead, terms, columns))
    if symmetric:
        b, right, columns = a.mT, "", rows
    base = random.choice([None, whole_numbers(*lead, rows, columns)])
    laid_out = (
        x if x is None else random.choice(list(LAYOUTS.values()))(x.to(dtype))
        for x in (base, a, b)
    )
    return *laid_out, 0.5, -2.0, symmetric, (left, right)


@pytest.mark.parametrize(
    "dtype, compiler, flags",
    [
        (torch.float32, "gcc", ""),
        (torch.float32, "gcc", "-mno-avx512f"),
        pytest.param(torch.bfloat16, "gcc", "", marks=needs_amx),
        pytest.param(torch.float32, "clang", "", marks=pytest.mark.wide),
        pytest.param(torch.bfloat16, "clang", "", marks=[needs_amx, pytest.mark.wide]),
    ],
    ids=str,
)
def test_any_sizes_layouts_and_triangles(
    dtype, compiler, flags, monkeypatch, two_threads
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv(
        "OPTGEN_CFLAGS", f"{os.environ.get('OPTGEN_CFLAGS', '')} {flags}"
    )
    kernel, random = c_products(C_PRODUCT), Random(flags)
    assert kernel.takes(None, *torch.ones(2, 128, 128, dtype=dtype))
    for _ in range(1500 if WIDE else 120):
        base, a, b, keep, scale, *_ = case = random_case(random, dtype)
        torch.set_num_threads(random.choice([1, 2]))
        expected = scale * (a.float() @ b.float())
        expected += 0 if base is None else keep * base
        found = kernel.product(*case)
        assert torch.equal(found, expected.to(dtype)), (a.shape, b.shape, case[5:])


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_amx)], ids=str
)
def test_threads_change_no_bit(kernel, dtype, symmetric, two_threads):
    base, a = random_tensors([(3, 330, 330), (3, 330, 300)], dtype=dtype)
    assert kernel.takes(base, a, a.mT)
    results = []
    for threads in (1, 2, 7, 40):
        torch.set_num_threads(threads)
        results.append(kernel.product(base, a, a.mT, 0.9, 0.1, symmetric, ("", "")))
    assert all(torch.equal(x, results[0]) for x in results)
    expected = 0.9 * base.double() + 0.1 * a.double() @ a.double().mT
    torch.testing.assert_close(results[0], expected.to(dtype))


def test_a_factor_of_zero_passes_a_nan_on(kernel):
    base, a = whole_numbers(130, 130), whole_numbers(130, 130)
    base[3, 4], a[7, 7] = torch.nan, torch.inf
    found = kernel.product(base, a, a, 0.0, 0.0, False, ("", ""))
    assert torch.equal(found.isnan(), (0.0 * base + 0.0 * (a @ a)).isnan())


def test_it_takes_only_what_it_can_read(kernel):
    x = torch.ones(2, 128, 128)
    assert kernel.takes(x, x, x) and kernel.takes(None, x[0], x[0].T)
    for other in (
        x.double(), x.bfloat16(), x.to("meta"), x[0], x[:1], x[:, :127], x[0, 0], x._neg_view(),
    ):  # fmt: skip
        for operands in ((other, x, x), (x, other, x), (x, x, other)):
            assert not kernel.takes(*operands)
    assert not kernel.takes(None, x[:0], x[:0])


@pytest.mark.parametrize(
    "name, settings",
    [
        ("SOAP", {}),
        ("Kron", {}),
        ("MuonAdamW", {"ns_dtype": "float32", "ns_gram": True}),
        pytest.param("Muon", {}, marks=needs_amx),
    ],
    ids=str,
)
def test_a_step_with_them_agrees_with_the_reference(name, settings):
    with mock.patch.object(
        CProducts, "product", autospec=True, side_effect=CProducts.product
    ) as product:
        found = disagreement(
            SPECS[name],
            optimizer_class(name),
            settings,
            {"native": {"implementation": "native"}},
            torch.float32,
            shapes=[(130, 150), (150, 130)],
            steps=3,
        )
    assert found["native"].agrees, found
    assert product.called


@pytest.mark.parametrize("source", ["#error", "int other(void) { return 0; }"])
def test_torch_multiplies_where_they_cannot_be_built(source, monkeypatch):
    implementations = optimizer_class("Kron").rule.implementations
    native = next(x for x in implementations if x.name == "native")
    monkeypatch.setattr(native, "_c_product", source)
    ours, theirs = (random_tensors([(130, 150), (150, 130)]) for _ in range(2))
    with mock.patch.object(
        products, "load_library", wraps=products.load_library
    ) as load:
        take_steps(make("Kron", ours, implementation="native"), range(2))
    assert load.call_count == 1
    take_steps(make("Kron", theirs, implementation="foreach"), range(2))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "name, shape, dtype",
    [
        ("Kron", (20, 30), torch.float32),
        ("Kron", (130, 150), torch.float64),
        ("GaLore", (130, 150), torch.float32),  # It has no `rank`.
    ],
    ids=str,
)
def test_they_are_not_built_for_a_model_that_has_no_use_for_them(name, shape, dtype):
    with mock.patch.object(products, "_built_products") as build:
        take_steps(make(name, random_tensors([shape], dtype=dtype)), range(1))
    assert not build.called
