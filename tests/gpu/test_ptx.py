"""The kernels compile for GPUs that are not here. Only Triton's driver is replaced."""

import re
from types import SimpleNamespace

import pytest
import torch

from optgen.operations import OPERATIONS
from optgen.runtime import triton_kernels
from optgen.runtime.triton_programs import triton_kernel
from tests.gpu.support import Extremes, busy_settings, sampled
from tests.support import WIDE, algorithm, make, random_tensors, take_steps

WIDE_LOAD, WIDE_STORE = (
    re.compile(rf"\b{op}\.global[.\w:]*\.(v4\.[bfu]32|v2\.[bfu]64)")
    for op in ("ld", "st")
)


@pytest.fixture(
    params=[pytest.param(80, marks=pytest.mark.wide), 90], ids="sm_{}".format
)
def compiled(request, monkeypatch, tmp_path, triton_on_cpu):
    """A function from an optimizer to the programs of its steps, each with its PTX."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found, launch = {}, triton_kernels.launch_program

    def compile_and_interpret(program, tiles, arguments, device):
        kernel = triton_kernel(program, False).warmup(
            *arguments, grid=(tiles,), **triton_kernels.compile_options(program)
        )
        assert kernel.asm["cubin"] and f"sm_{request.param}" in kernel.asm["ptx"]
        found[program] = kernel.asm["ptx"]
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
    return compiled


@pytest.mark.parametrize("name", sampled("AdamW", "Adafactor"))
def test_every_kernel_compiles_with_wide_loads_and_stores(name, compiled):
    capturable = name != "AdamW" and not algorithm(name).decomposes
    found = compiled(name, **busy_settings(name) | {"capturable": capturable})
    for program, ptx in found.items():
        if any(program.formats[slot] for slot in program.stage.reads):
            assert WIDE_LOAD.search(ptx)
        if set(program.outputs) - {None, "sum", "amax"}:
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
    (ptx,) = compiled("AdamW", dtype, **options).values()
    assert (len(WIDE_LOAD.findall(ptx)), len(WIDE_STORE.findall(ptx))) == vectors
    assert ".param .f64" in ptx  # Scalars arrive unrounded.
    assert not re.findall(r"\S*(?:\.approx|div\.full|\.ftz)\S*", ptx)


@pytest.mark.wide
def test_maxima_compile(compiled):
    params = random_tensors([(4, 5, 6)])
    take_steps(Extremes.build()(params, implementation="native"), range(1))
    assert any("amax" in program.outputs for program in compiled("SGD"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64][: 1 + WIDE], ids=str)
def test_every_function_compiles_and_gives_torchs_values(dtype, compiled):
    found = compiled("SGD", dtype, lr=1.0)
    program, expected = next(iter(found)), []
    a, b = random_tensors([(64,)] * 2, dtype=dtype)
    lines = []
    for row in OPERATIONS.values():
        if row.triton[0].isalpha() and row.arity < 3:
            lines.append(row.triton.format("tl.abs(x)", "y"))
            expected.append(getattr(torch, row.name)(*(a.abs(), b)[: row.arity]))
    source = f"@jit\ndef stage_0(x, y):\n    return {' + '.join(lines)},\n"
    stage = type(program.stage)(0, None, (0, 1), program.stage.outputs[:1])
    tables = {"sizes": [64], "firsts": [0, 1]}
    tables |= {"data_0": [a.data_ptr()], "data_1": [b.data_ptr()]}
    arguments = {"count": 1} | {k: torch.tensor(v) for k, v in tables.items()}
    program = program._replace(
        source=source,
        stage=stage,
        switches=(),
        outputs=("store",),
        arguments=tuple((k, type(v)) for k, v in arguments.items()),
    )
    triton_kernels.launch_program(program, 1, [*arguments.values()], a.device)
    torch.testing.assert_close(a, sum(expected))
