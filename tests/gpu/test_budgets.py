"""Foreach's launches and temporaries on real models' shapes, counted on meta tensors."""

import functools

import pytest
import torch

from benchmarks.launches import ROWS, Meter, metered_step, table_line
from tests.gpu.support import CONVERTING_SETTINGS, Waits, busy_settings, sampled
from tests.support import ROOT, WIDE, algorithm, inputs_for, make, optimizer_class

MIB = 2**20


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    "call, lists, launches",
    [
        ("mul_", lambda: ([meta(5)] * 110, 2), 1),
        ("mul_", lambda: ([meta(5)] * 111, 2), 2),
        ("mul", lambda: ([meta(5)] * 65, 2), 2),
        ("addcmul_", lambda: [[meta(5)] * 97] * 3, 3),
        ("mul_", lambda: ([meta(320, 65536)], 2), 1),
        ("mul_", lambda: ([meta(320, 65536), meta(1)], 2), 2),
        ("mul_", lambda: ([meta(5)] * 9, meta()), 1),
        ("mul_", lambda: ([meta(5)] * 9, [meta()] * 9), 9),
        ("mul_", lambda: ([meta(3, 3)] * 9, [meta(3, 3).T] * 9), 9),
        ("mul_", lambda: ([meta(8)[::2]] * 9, 2), 9),
        ("mul_", lambda: ([meta(5)] * 9, [meta(5, dtype=torch.half)] * 9), 9),
        ("copy_", lambda: ([meta(5)] * 9, [meta(5, dtype=torch.half)] * 9), 1),
    ],
)
def test_the_meter_counts_a_foreach_call_as_cuda_launches_it(call, lists, launches):
    arguments = lists()
    with Meter() as meter:
        getattr(torch, f"_foreach_{call}")(*arguments)
    assert meter.launches.total() == launches


def test_the_meter_counts_memory_until_its_last_view_is_gone():
    x = meta(MIB // 4)
    with Meter() as meter:
        for _ in range(3):
            (x + 1).add_(1)
        assert meter.peak == MIB
        view = (x + 1)[:1]
        torch._foreach_mul([x, x], view[0])
    assert meter.peak == 3 * MIB and meter.launches.total() == 8


def test_torchs_adamw_takes_eight_operations_of_seven_launches_and_one_copy():
    assert ROWS[0].torchs_cost() == (56, pytest.approx(124_439_808 * 4 / MIB))


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_step_keeps_to_its_budget(row):
    cost = row.cost()
    assert 0 < cost.launches <= row.budget.launches
    assert 0 < cost.mebibytes <= row.budget.mebibytes


@pytest.mark.wide
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_the_docs_have_todays_counts(row):
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the docs count with torch 2.13")
    assert table_line(row) in (ROOT / "docs" / "gpu.md").read_text()


@pytest.mark.wide
@pytest.mark.parametrize("row", [x for x in ROWS if x.model != "gpt2"], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        [(4096, 4096)] * 64,
        [(1024, 1024)] * 1024,
        [(50257, 2048)]
        + [(2048, 6144), (6144,), (2048, 2048), (2048, 8192), (8192,), (8192, 2048)]
        * 19
        + [(2048,)] * 116,
    ],
    ids=["large", "many", "gpt"],
)
def test_other_models_of_a_billion_parameters_keep_to_it_too(row, shapes):
    meter = metered_step(functools.partial(make, row.name), shapes, row.dtype)
    assert meter.launches.total() <= row.budget.launches
    assert meter.peak <= row.budget.mebibytes * MIB


def with_inputs(name, params, **keywords):
    """They are made here, so that the meter does not count them."""
    optimizer = make(name, params, **keywords)
    optimizer.step = functools.partial(optimizer.step, **inputs_for(optimizer))
    return optimizer


def assert_bounded(build, dtype=torch.float32, shape=(4096, 4096), count=5):
    """There are enough tensors to fill a piece, and then twice as many."""
    few, many = (metered_step(build, [shape] * n, dtype) for n in (count, 2 * count))
    assert many.launches and many.peak < few.peak + MIB


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("name", sampled("Lamb", "Adafactor"))
@pytest.mark.parametrize("implementation", ["foreach", "single"][: 1 + WIDE])
@pytest.mark.parametrize(
    "setting",
    [
        "float32",
        "bfloat16",
        *(
            pytest.param(x, marks=pytest.mark.wide)
            for x in ("busy", "capturable", "kahan", "int8")
        ),
    ],
)
def test_temporaries_do_not_grow_with_the_model(name, implementation, setting):
    if optimizer_class(name).rule.sparse == "only":
        pytest.skip("meta tensors have no sparse gradients")
    if setting == "capturable" and algorithm(name).decomposes:
        pytest.skip("it refuses `capturable`")
    dtype, keywords = CONVERTING_SETTINGS.get(setting, (torch.float32, {}))
    if setting == "busy":
        keywords = busy_settings(name) | {"maximize": True}
    elif setting == "capturable":
        keywords = {"capturable": True}
    build = functools.partial(
        with_inputs, name, implementation=implementation, **keywords
    )
    assert_bounded(build, dtype, count=8)


@pytest.mark.parametrize("holds", ["nothing", "a result", "an old value", "maximize"])
def test_nothing_piles_up_before_a_total(holds):
    built = []

    def build(params):
        settings = {"holds": holds, "maximize": holds == "maximize"}
        built.append(Waits.build()(params, **settings))
        return built[-1]

    assert_bounded(build, count=8)
    ways = {route.implementation for route in built[-1].routes().values()}
    assert ways == {"foreach" if holds == "nothing" else "stages"}


@pytest.mark.wide
def test_packs_of_small_matrices_do_not_pile_up():
    build = functools.partial(make, "Adafactor", capturable=True)
    assert_bounded(build, shape=(250, 250), count=2400)
