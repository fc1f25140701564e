"""The kernels compile for GPUs that are not here. Only Triton's driver is replaced."""

import re
from types import SimpleNamespace

import pytest
import torch

from optgen import State, amax, mean, optimizer
from optgen.operations import OPERATIONS
from optgen.optim._runtime.native.shared_text import TRITON_HEADER
from optgen.optim._runtime.native_triton import kernels as triton_kernels
from optgen.optim._runtime.native_triton.programs import TritonProgram, triton_kernel
from tests.gpu.support import Extremes, assert_same, busy_settings, sampled
from tests.support import WIDE, algorithm, make, random_tensors, take_steps

WIDE_LOAD, WIDE_STORE = (
    re.compile(rf"\b{op}\.global[.\w:]*\.(v4\.[bfu]32|v2\.[bfu]64)")
    for op in ("ld", "st")
)


@pytest.fixture(
    params=[pytest.param(80, marks=pytest.mark.wide), 90], ids="sm_{}".format
)
def compiled(request, monkeypatch, tmp_path, triton_on_cpu):
    """A function from an optimizer to the PTX of its kernels, each with a launch of it."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found, launches = {}, [None]
    launch, call = triton_kernels.launch_program, triton_kernels.TritonKernels.launch

    def compile_and_interpret(program, tiles, arguments, device):
        kernel = triton_kernel(program, False).warmup(
            *arguments, grid=(tiles,), **triton_kernels.compile_options(program)
        )
        assert kernel.asm["cubin"] and f"sm_{request.param}" in kernel.asm["ptx"]
        found[kernel.asm["ptx"]] = launches[-1]
        launch(program, tiles, arguments, device)

    def compiled(name, dtype=torch.float32, **keywords):
        params = random_tensors([(64, 64)], dtype=dtype)
        optimizer = make(name, params, implementation="native", **keywords)
        if keywords.get("capturable"):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0])
        take_steps(optimizer, range(1))
        assert found
        return found

    monkeypatch.setattr(triton_kernels, "launch_program", compile_and_interpret)
    monkeypatch.setattr(
        triton_kernels.TritonKernels,
        "launch",
        lambda self, x: (launches.append(x), call(self, x)),
    )
    return compiled


@pytest.mark.parametrize("name", sampled("AdamW", "Adafactor"))
def test_every_kernel_compiles_with_wide_loads_and_stores(name, compiled):
    capturable = name != "AdamW" and not algorithm(name).decomposes
    found = compiled(name, **busy_settings(name) | {"capturable": capturable})
    for ptx, launch in found.items():
        if any(launch.job.operands[slot] for slot in launch.stage.reads):
            assert WIDE_LOAD.search(ptx)
        stores = launch.stage.written(launch.job.scalars.switches)
        if stores or any(window and window.reduced for window in launch.results):
            assert WIDE_STORE.search(ptx)


@pytest.mark.parametrize(
    "dtype, options, vectors",
    [
        (torch.float32, {}, (8, 6)),
        (torch.bfloat16, {"rounding": "kahan"}, (5, 4)),
        (torch.float32, {"state_dtype": torch.int8}, (10, 6)),
        *[
            (torch.float64, {}, (16, 12)),
            (torch.float16, {}, (4, 3)),
            (torch.float16, {"rounding": "stochastic"}, (4, 3)),
        ]
        * WIDE,
    ],
    ids=str,
)
def test_a_whole_tile_moves_only_in_128_bits(dtype, options, vectors, compiled):
    """`vectors` is a thread's share of the bytes that AdamW reads and writes, over 16."""
    (ptx,) = compiled("AdamW", dtype, **options)
    assert (len(WIDE_LOAD.findall(ptx)), len(WIDE_STORE.findall(ptx))) == vectors
    assert ".param .f64" in ptx  # Scalars arrive unrounded.
    assert not re.findall(r"\S*(?:\.approx|div\.full|\.ftz)\S*", ptx)


@optimizer
def Namesakes(
    p,
    g,
    t,
    tile=State("tile"),
    *,
    size=0.5,
    load=0.25,
    start=2.0,
    count=3.0,
    debug=True,
    scalar0=4.0,
):
    """Its names are ones that a kernel or Triton has a use for."""
    tile = size * tile + load * g
    at0 = tile * start + count
    whole = at0 * scalar0 if debug else at0
    store = whole * mean(g, dim=0)
    interpreter_semantic = store * store
    tile_amax = interpreter_semantic + store
    p = p - tile_amax * amax(tile_amax)


@pytest.mark.wide
def test_a_specs_names_do_not_collide_with_the_kernels(compiled):
    pair = [
        Namesakes.build()(random_tensors([(8, 5)]), implementation=name)
        for name in ("native", "single")
    ]
    for each in pair:
        take_steps(each, range(2))
    assert_same(*pair)


@pytest.mark.wide
def test_only_a_switch_or_a_format_compiles_again(compiled):
    def kernels(shapes, dtype=torch.bfloat16, **keywords):
        params = random_tensors(shapes, dtype=dtype)
        settings = {"momentum": 0.5, "implementation": "native"} | keywords
        take_steps(make("SGD", params, **settings), range(3))
        return len(found)

    found = compiled("SGD", torch.bfloat16, momentum=0.5)
    assert kernels([(1,)], lr=1) == kernels([(16,)] * 16 + [(5000,)], lr=1e-50) == 1
    assert kernels([(1,)], nesterov=True) == 2
    assert kernels([(1,)], rounding="stochastic") == 3
    assert kernels([(1,)], torch.float16) == 4


@pytest.mark.wide
def test_maxima_compile(compiled):
    params = random_tensors([(4, 5, 6)])
    take_steps(Extremes.build()(params, implementation="native"), range(1))
    assert any(
        output.action == "amax" and window and not window.reduced
        for launch in compiled("SGD").values()
        for output, window in zip(launch.stage.outputs, launch.results, strict=True)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64][: 1 + WIDE], ids=str)
def test_every_function_compiles_and_gives_torchs_values(dtype, compiled):
    compiled("SGD", dtype, lr=1.0)
    a, b = random_tensors([(64,)] * 2, dtype=dtype)
    lines, expected = [], []
    for row in OPERATIONS.values():
        if row.triton[0].isalpha() and row.arity < 3:
            lines.append(row.triton.format("tl.abs(x)", "y"))
            expected.append(getattr(torch, row.name)(*(a.abs(), b)[: row.arity]))
    source = f"""{TRITON_HEADER}
def stage_0(a, b):
    i = tl.arange(0, TILE)
    x, y = tl.load(a + i, mask=i < 64), tl.load(b + i, mask=i < 64)
    tl.store(a + i, {" + ".join(lines)}, mask=i < 64)
"""
    program = TritonProgram(source, 0, dtype, (), (), (torch.Tensor, torch.Tensor))
    triton_kernels.launch_program(program, 1, [a, b], a.device)
    torch.testing.assert_close(a, sum(expected))
