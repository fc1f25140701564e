"""The kernels compile for GPUs that are not here. Only Triton's driver is replaced."""

import contextlib
import io
import re
from types import SimpleNamespace

import pytest
import torch

from optgen import State, amax, mean, optimizer
from optgen.operations import OPERATIONS
from optgen.optim._runtime.core.optimizer import rehearse
from optgen.optim._runtime.native.shared_text import TRITON_HEADER
from optgen.optim._runtime.native_triton import kernels, programs
from tests.gpu.support import SETTINGS, Extremes, assert_same, busy_settings
from tests.support import (
    SPECS,
    WIDE,
    inputs_for,
    make,
    optimizer_class,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

WIDE_LOAD, WIDE_STORE = (
    re.compile(rf"\b{op}\.global[.\w:]*\.(v4\.[bfu]32|v2\.[bfu]64)")
    for op in ("ld", "st")
)


@pytest.fixture
def driver(monkeypatch, tmp_path, triton_on_cpu):
    """That of a GPU with an empty cache, sm_90 unless `arch` is set. It notes launches."""
    import triton
    from triton.backends.compiler import GPUTarget

    def launcher(source, metadata):
        driver.signatures.append(list(source.signature.values()))
        return lambda *arguments: driver.launches.append(arguments)

    driver = SimpleNamespace(
        arch=90,
        signatures=[],
        launches=[],
        get_current_target=lambda: GPUTarget("cuda", driver.arch, 32),
        get_current_device=lambda: str(tmp_path),
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
            load_binary=lambda *_: (0, 0, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    return driver


@pytest.fixture
def compiled(driver, monkeypatch):
    """By program, the PTX of each kernel that is built, and what `ptxas -v` says of it."""
    found = {}

    def build(program, device):
        if program in found:
            return
        with contextlib.redirect_stdout(io.StringIO()) as log:
            asm = programs.compile_program(program).asm
        assert asm["cubin"] and f"sm_{driver.arch}" in asm["ptx"]
        found[program] = SimpleNamespace(
            ptx=asm["ptx"],
            registers=int(re.search(r"Used (\d+) registers", log.getvalue())[1]),
            spilled=max(map(int, re.findall(r"(\d+) bytes spill", log.getvalue()))),
        )

    monkeypatch.setattr(kernels, "load_program", build)
    return found


def prepare(name, dtype=torch.float32, shapes=((64, 64), (4096,)), **keywords):
    """Takes a step as far as its first change, by which all its kernels are built."""
    params = random_tensors(shapes_for(name, shapes), dtype=dtype)
    optimizer = make(name, params, implementation="native", **keywords)
    set_gradients(optimizer, 0)
    rehearse(optimizer, inputs_for(optimizer))


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize(
    "name, setting, arch",
    [
        pytest.param(
            *case, marks=[pytest.mark.wide] * (case != ("Adafactor", "kahan", 90))
        )
        for name in SPECS
        for case in [(name, "float32", 80), *((name, each, 90) for each in SETTINGS)]
    ],
)
def test_every_kernel_is_vectorised_and_spills_nothing(
    name, setting, arch, driver, compiled
):
    driver.arch = arch
    dtype, keywords = SETTINGS[setting]
    prepare(name, dtype, **busy_settings(name) | keywords)
    assert compiled
    for program, kernel in compiled.items():
        stage = optimizer_class(name).rule.stages.each[program.stage]
        wide = [bool(x and not x.blockwise) for x in program.storages]
        assert not kernel.spilled, (program[1:], kernel.registers)
        assert not re.findall(r"\b(?:div|rem)\.[su]64", kernel.ptx)
        assert WIDE_LOAD.search(kernel.ptx) or not any(wide[i] for i in stage.reads)
        assert WIDE_STORE.search(kernel.ptx) or not stage.stores


@pytest.mark.parametrize(
    "dtype, options, vectors, registers",
    [
        (torch.float32, {}, (8, 6), 64),
        (torch.bfloat16, {"rounding": "kahan"}, (5, 4), 96),
        (torch.float32, {"state_dtype": torch.int8}, (4, 2), 128),
        *[
            (torch.bfloat16, {"rounding": "stochastic"}, (4, 3), 96),
            (torch.bfloat16, {"rounding": "master"}, (7, 6), 96),
            (torch.float64, {}, (16, 12), 128),
            (torch.float16, {}, (6, 5), 64),
            (torch.float16, {"rounding": "stochastic"}, (6, 5), 96),
        ]
        * WIDE,
    ],
    ids=str,
)
def test_adamws_registers_and_vectors(dtype, options, vectors, registers, compiled):
    """`vectors` is a thread's share of the bytes that it reads and writes, over 16. Its
    eight 8-bit codes go as 64 bits."""
    prepare("AdamW", dtype, **options)
    (kernel,) = compiled.values()
    ptx = kernel.ptx
    assert kernel.registers <= registers and not kernel.spilled
    assert (len(WIDE_LOAD.findall(ptx)), len(WIDE_STORE.findall(ptx))) == vectors
    assert ".param .f64" in ptx  # Scalars arrive unrounded.
    assert not re.findall(r"\S*(?:\.approx|div\.full|\.ftz)\S*", ptx)


def test_a_launch_takes_the_kernel_that_was_loaded_before(driver, monkeypatch):
    """The runtime's branches for CUDA, and Triton's own path down to its launcher."""
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for function in (programs.load_program.__wrapped__, programs.launch_program):
        monkeypatch.setattr(
            kernels,
            function.__name__,
            lambda *a, function=function: function(*a[:-1], gpu),
        )
    prepare("SGD")
    (signature,) = driver.signatures
    assert not driver.launches
    for keywords in ({}, {"capturable": True, "lr": torch.tensor(0.5)}):
        params = random_tensors([(1,), (programs.TRITON_TILE + 1,)])
        take_steps(make("SGD", params, implementation="native", **keywords), range(1))
    assert len(driver.signatures) == 1 and len(driver.launches) == 2
    for launch in driver.launches:
        kinds = [
            {int: "i64", float: "fp64"}[type(x)] for x in launch[-len(signature) :]
        ]
        assert launch[:3] == (3, 1, 1) and kinds == signature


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
    def count(shapes, dtype=torch.bfloat16, **keywords):
        params = random_tensors(shapes, dtype=dtype)
        settings = {"momentum": 0.5, "implementation": "native"} | keywords
        take_steps(make("SGD", params, **settings), range(3))
        return len(compiled)

    assert count([(1,)], lr=1) == count([(16,)] * 16 + [(5000,)], lr=1e-50) == 1
    assert count([(1,)], capturable=True) == 1
    assert count([(1,)], nesterov=True) == 2
    assert count([(1,)], rounding="stochastic") == 3
    assert count([(1,)], torch.float16) == 4


@pytest.mark.wide
def test_maxima_compile(compiled):
    params = random_tensors([(4, 5, 6)])
    take_steps(Extremes.build()(params, implementation="native"), range(1))
    stages = Extremes.build().rule.stages.each
    outputs = [x for program in compiled for x in stages[program.stage].outputs]
    assert any(x.action == "amax" and x.dim is None for x in outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64][: 1 + WIDE], ids=str)
def test_every_function_compiles_and_gives_torchs_values(dtype, compiled):
    a, b = random_tensors([(64,)] * 2, dtype=dtype)
    lines, expected = [], []
    for row in OPERATIONS.values():
        if row.triton[0].isalpha() and row.arity < 3:
            lines.append(row.triton.format("tl.abs(x)", "y"))
            expected.append(getattr(torch, row.name)(*(a.abs(), b)[: row.arity]))
    source = f"""{TRITON_HEADER}
def stage_0(first, second):
    a, b = pointer(first, REAL), pointer(second, REAL)
    i = tl.arange(0, TILE)
    x, y = tl.load(a + i, mask=i < 64), tl.load(b + i, mask=i < 64)
    tl.store(a + i, {" + ".join(lines)}, mask=i < 64)
"""
    program = programs.TritonProgram(source, 0, dtype, (), ())
    kernels.load_program(program, a.device)
    kernels.launch_program(program, 1, [a, b], a.device)
    torch.testing.assert_close(a, sum(expected))
