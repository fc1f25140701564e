"""The C kernels: threads, odd sizes and layouts, special values, and hostile states."""

import ctypes
import math
import os
import re
import shutil
import subprocess

import pytest
import torch

from optgen import amax, optimizer, sum
from optgen.optim._runtime.native_c import kernels as c_kernels
from optgen.optim._runtime.native_c.threads import ThreadPool
from tests.agreement import disagreement
from tests.support import (
    SPECS,
    WIDE,
    make,
    optimizer_class,
    random_tensors,
    required,
    shapes_for,
    take_steps,
)

SAMPLE = SPECS if WIDE else ["AdamW", "Lamb", "Adafactor", "Prodigy"]
NATIVE = {"native": {"implementation": "native"}}


def test_it_is_the_default_on_the_cpu():
    adamw = make("AdamW", random_tensors([(5,)]))
    take_steps(adamw, range(1))
    assert list(adamw.routes().values()) == [("native", "")]


def test_it_runs_in_torchs_pool_without_the_gil():
    assert ThreadPool.entry()
    library = c_kernels.load_library(
        c_kernels.compiler_command(), "int probe(void) { return 0; }"
    )
    assert not library.probe._flags_ & ctypes._FUNCFLAG_PYTHONAPI


@pytest.mark.parametrize("name", SAMPLE)
def test_results_do_not_depend_on_the_threads(name, two_threads):
    if optimizer_class(name).rule.reach == "matrix":
        shapes = [(8, 8)] * 3  # Large decompositions are torch's, and theirs do.
    else:
        shapes = shapes_for(name, [(150, 700), (70_001,), (90, 5, 3, 30)])
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        runs.append(random_tensors(shapes))
        take_steps(make(name, runs[-1]), range(3))
    assert all(
        torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True)
    )


@pytest.mark.parametrize("name", SAMPLE)
def test_sizes_around_tiles_and_chunks(name, two_threads):
    shapes = [
        (1,),
        (511,),
        (513,),
        (32769,),
        (3, 11000),
        (1100, 33),
        (2, 3, 700),
        (700, 3, 3),
    ]
    if optimizer_class(name).rule.reach == "matrix":
        shapes = [(1, 1), (23, 23), (190, 190)]
    found = disagreement(
        SPECS[name],
        optimizer_class(name),
        required(name),
        NATIVE,
        torch.float32,
        shapes=shapes,
        steps=2,
    )
    assert found["native"].agrees, found


@optimizer
def AlongAnAxis(p, g, t):
    p = sum(g, dim=-2) + 1000 * amax(g, dim=-2) + p


@pytest.mark.parametrize("inner", [2, 9, 31, 32])
@pytest.mark.parametrize("reduced", [2, 7, 130, 4001])
def test_reductions_across_short_runs(reduced, inner, two_threads):
    p = torch.zeros(5, reduced, inner)
    p.grad = g = torch.randint(-999, 999, p.shape).float()
    AlongAnAxis.build()([p], implementation="native").step()
    expected = g.sum(-2, keepdim=True) + 1000 * g.amax(-2, keepdim=True)
    assert torch.equal(p, expected.expand_as(p))


def test_dense_layouts_take_the_fast_way_and_others_a_right_one():
    def params():
        a, b, c = random_tensors([(4, 6, 3, 3), (7, 9), (40,)])
        return [a.contiguous(memory_format=torch.channels_last), b.T, c[::2]]

    ours, theirs = params(), params()
    adamw = make("AdamW", ours)
    for each, tensors in ((adamw, ours), (torch.optim.AdamW(theirs), theirs)):
        for p in tensors:
            p.grad = p.cos()
        each.step()
        each.step()
    torch.testing.assert_close(ours, theirs)
    assert [bool(route.reason) for route in adamw.routes().values()] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str
)
@pytest.mark.parametrize("name", ["AdamW", "Adamax", "Lion", "Rprop", "MADGRAD"])
def test_nan_and_infinity_go_where_they_go_in_torchs_operations(name, dtype):
    results = []
    for implementation in ("native", "single"):
        p = torch.ones(100, dtype=dtype)
        p.grad = torch.tensor([math.nan, math.inf, -math.inf, 0, 1] * 20, dtype=dtype)
        make(name, [p], implementation=implementation).step()
        results.append(p)
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_converts_and_rounds_as_in_torch(dtype):
    p = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).repeat(3)
    p.grad = torch.cat(
        [p[: 2**16] * scale for scale in (0, 2**-8, 0.77)]
    ).nan_to_num(0, 0, 0)
    expected = (p.float() - 0.5 * p.grad.float()).to(dtype)
    make("SGD", [p], lr=0.5, implementation="native").step()
    torch.testing.assert_close(p, expected, rtol=0, atol=0, equal_nan=True)


def test_the_vector_cube_root_is_right_over_the_whole_range():
    @optimizer
    def Root(p, g, t):
        p = g ** (1 / 3)

    p = torch.zeros(20_005)
    p.grad = torch.cat(
        [
            torch.logspace(-44.8, 38.5, 20_000),
            torch.tensor([0, -1, math.inf, -math.inf, math.nan]),
        ]
    )
    Root.build()([p], implementation="native").step()
    torch.testing.assert_close(
        p, (p.grad.double() ** (1 / 3)).float(), rtol=3e-7, atol=0, equal_nan=True
    )


def _free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda p, s: s.update(exp_avg=torch.zeros(10)), "shape"),
        (lambda p, s: s["exp_avg"].resize_(10), "shape"),
        (lambda p, s: s["exp_avg"].set_(torch.zeros(10)), "shape"),
        (lambda p, s: s.update(exp_avg=torch.zeros(5000, device="meta")), "meta"),
        (lambda p, s: s.update(exp_avg=torch.zeros(5000, dtype=torch.uint8)), "uint8"),
        (lambda p, s: s.update(exp_avg=torch.zeros(5000, dtype=torch.int8)), "scales"),
        (lambda p, s: s.update(exp_avg=[0.0]), "list"),
        (lambda p, s: s.update(step=torch.zeros(0)), "step"),
        (lambda p, s: _free(s["exp_avg"]), "freed"),
        (lambda p, s: _free(p.grad), "freed"),
        (lambda p, s: s["exp_avg"].untyped_storage().resize_(64), "freed"),
        (lambda p, s: setattr(p.grad, "data", torch.zeros(10)), "shape"),
        (lambda p, s: setattr(p, "data", torch.zeros(9000)), "shape"),
    ],
)
def test_no_edit_gets_a_bad_pointer_into_c(edit, cause):
    other, p = random_tensors([(5,), (5000,)])
    adamw = make(
        "AdamW", [{"params": [other]}, {"params": [p]}], implementation="native"
    )
    take_steps(adamw, range(3))
    before = other.clone()
    edit(p, adamw.state[p])
    with pytest.raises(RuntimeError, match=cause):
        adamw.step()
    assert torch.equal(other, before)


def test_a_kernel_tells_autograd_that_it_wrote():
    p = torch.ones(4, requires_grad=True)
    loss = (p * p).sum()
    take_steps(make("AdamW", [p], implementation="native"), range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


FORMATS = [
    (torch.bfloat16, {"rounding": "kahan"}),
    (torch.bfloat16, {"rounding": "master"}),
    (torch.float16, {"rounding": "stochastic"}),
]


@pytest.mark.parametrize(
    "name, dtype, keywords",
    [
        (name, *setting)
        for name in (SPECS if WIDE else ["AdamW", "Rprop", "Adopt", "MADGRAD"])
        for setting in [
            (torch.float32, {}),
            *(FORMATS if WIDE or name == "AdamW" else ()),
        ]
    ],
    ids=str,
)
def test_gcc_vectorises_the_stage_that_stores(name, dtype, keywords, monkeypatch):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    sources, load = [], c_kernels.load_library
    monkeypatch.setattr(
        c_kernels, "load_library", lambda *args: sources.append(args) or load(*args)
    )
    params = random_tensors([(8, 8)], dtype=dtype)
    take_steps(make(name, params, implementation="native", **keywords), range(1))
    command, source = next(args for args in sources if "stage_0" in args[1])
    # Entry points that nothing can call are dropped, which leaves the last stage's.
    last = len(optimizer_class(name).rule.stages.each) - 1
    source = re.sub(rf"(?m)^void (?!stage_{last}\()", "static void ", source)
    lines = enumerate(source.split("\n"), 1)
    loops = [number for number, line in lines if "INDEPENDENT for" in line]
    arguments = ["gcc", *command[1:], "-march=native", "-fopt-info-vec", "-xc", "-"]
    report = subprocess.run(
        [*arguments, "-o", os.devnull],
        input=source,
        text=True,
        capture_output=True,
        check=True,
    ).stderr
    vectorised = re.findall(r":(\d+):\d+: .*loop vectorized", report)
    assert set(map(int, vectorised)) & set(loops)


@pytest.mark.wide
def test_a_tensor_of_more_than_two_billion_elements():
    p = torch.ones(2**31 + 77, dtype=torch.bfloat16)
    p.grad = torch.ones_like(p)
    p.grad[-3:] = 2
    make("SGD", [p], lr=0.25, implementation="native").step()
    assert p[-4:].tolist() == [0.75, 0.5, 0.5, 0.5]
    assert [float(x) for x in torch.aminmax(p[:-3])] == [0.75, 0.75]


def test_a_step_on_the_last_plan_follows_every_change_as_torchs_does():
    edits = [
        lambda o, p: o.param_groups[0].update(lr=0.3, betas=(0.5, 0.6), weight_decay=0),
        lambda o, p: o.param_groups[1].update(maximize=True),
        lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
        lambda o, p: o.state[p]["step"].fill_(40),
        lambda o, p: setattr(p, "data", p.data * 2),
        lambda o, p: o.param_groups[0]["params"].reverse(),
        lambda o, p: o.state.clear(),
    ]
    for edit in edits:
        results = []
        for cls in (optimizer_class("AdamW"), torch.optim.AdamW):
            params = random_tensors([(5,), (5,), (3, 3)], dtype=torch.float64)
            each = cls([{"params": params[:2]}, {"params": params[2:]}])
            take_steps(each, range(3))
            assert cls is torch.optim.AdamW or each.engine.plans
            edit(each, params[0])
            take_steps(each, range(3, 6))
            results.append(params)
        torch.testing.assert_close(*results, rtol=1e-12, atol=0)
