"""A kernel that does not build leaves no half step, and the default falls back."""

import pytest
import torch

from optgen.optim._runtime.fused import compiled, implementation
from optgen.optim._runtime.native_c import kernels
from tests.dropin.cases import assert_alike, assert_unchanged, fresh, snapshot
from tests.support import SPECS, fresh_class, make, random_tensors, take_steps


def two_dtypes(cls, **keywords):
    dtypes = (torch.float32, torch.bfloat16)
    return cls([random_tensors([(9,)], dtype=x)[0] for x in dtypes], **keywords)


def adamw(params, **keywords):
    return make("AdamW", params, **keywords)


def fail_builds_with(monkeypatch, flag):
    load = kernels.load_library

    def failing(command, source):
        if flag in command:
            raise kernels.BuildError("no space left")
        return load(command, source)

    monkeypatch.setattr(kernels, "load_library", failing)


BFLOAT16 = f"-DFORMAT_0={int(kernels.CFormat.BFLOAT16)}"


def test_a_named_implementation_raises_before_any_change(monkeypatch):
    fail_builds_with(monkeypatch, BFLOAT16)
    optimizer = two_dtypes(adamw, implementation="native")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="no space left"):
        take_steps(optimizer, range(1))
    assert_unchanged(optimizer, before)


def test_the_default_falls_back_with_one_warning(monkeypatch):
    fail_builds_with(monkeypatch, BFLOAT16)
    optimizer, expected = two_dtypes(adamw), two_dtypes(adamw, foreach=True)
    with pytest.warns(UserWarning, match="slower foreach.*no space left") as warned:
        take_steps(optimizer, range(3))
    take_steps(expected, range(3))
    assert_alike(optimizer, expected, 0)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "flags", ["-Dcalloc=no_such_function", "-fvisibility=hidden", "'unclosed"]
)
@pytest.mark.wide
def test_a_compiler_that_passes_the_probe_and_no_more(flags, monkeypatch, tmp_path):
    monkeypatch.setenv("OPTGEN_CFLAGS", flags)
    monkeypatch.setenv("OPTGEN_CACHE_DIR", str(tmp_path))
    optimizer, expected = fresh("SGD", None), fresh("SGD", "foreach")
    with pytest.warns(UserWarning, match="slower foreach"):
        take_steps(optimizer, range(2))
    take_steps(expected, range(2))
    assert_alike(optimizer, expected, 0)


def test_an_input_of_another_dtype_gets_its_kernel_ahead(monkeypatch):
    params = random_tensors([(9,)], dtype=torch.bfloat16)
    optimizer = make("Adahessian", params)
    take_steps(optimizer, range(2))
    monkeypatch.setattr(kernels.CKernels, "launch", None)
    fail_builds_with(monkeypatch, f"-DFORMAT_4={int(kernels.CFormat.FLOAT32)}")
    with pytest.warns(UserWarning, match="slower foreach.*no space left"):
        optimizer.step(hessian=[torch.ones(9)])


def test_the_kernel_for_sparse_rows_is_built_ahead(monkeypatch):
    fail_builds_with(monkeypatch, f"-DFORMAT_2={int(kernels.CFormat.FLOAT32)}")
    shapes, dtype = [(64, 64)], torch.float32
    optimizer = fresh("SparseAdam", "native", shapes, dtype, state_dtype=torch.int8)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="no space left"):
        take_steps(optimizer, range(1))
    assert_unchanged(optimizer, before)


@pytest.fixture
def no_inductor_for_bfloat16(monkeypatch):
    def backend(graph, inputs):
        if any(getattr(x, "dtype", None) is torch.bfloat16 for x in inputs):
            raise OSError("no space left")
        return graph

    def bare(graph, inputs):
        function = backend(graph, inputs)
        return lambda arguments: function(*arguments)

    monkeypatch.setattr(compiled, "inductor_compile_bare", bare)
    monkeypatch.setattr(implementation, "inductor_compile", backend)


@pytest.mark.wide
@pytest.mark.inductor
def test_fused_compiles_an_elementwise_step_ahead(no_inductor_for_bfloat16):
    optimizer = two_dtypes(fresh_class(SPECS["Lion"]), implementation="fused")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="no space left"):
        take_steps(optimizer, range(1))
    assert_unchanged(optimizer, before)


@pytest.mark.wide
@pytest.mark.inductor
def test_fused_finishes_a_step_whose_later_graph_fails(no_inductor_for_bfloat16):
    cls = fresh_class(SPECS["Lamb"])
    optimizer, expected = (two_dtypes(cls, implementation="fused") for _ in range(2))
    with pytest.warns(UserWarning, match="(?s)runs uncompiled.*no space left"):
        take_steps(optimizer, range(2))
    ways = [route.implementation for route in optimizer.routes().values()]
    assert sorted(set(ways)) == ["fused", "stages"]
    with torch.compiler.set_stance("force_eager"):
        take_steps(expected, range(2))
    assert_alike(optimizer, expected, 0)


@pytest.mark.wide
def test_the_kernel_for_gathered_matrices_is_built_ahead(monkeypatch, tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    fail_builds_with(monkeypatch, f"-DFORMAT_0={int(kernels.CFormat.FLOAT32)}")
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        whole = torch.ones(4, 4, dtype=torch.bfloat16)
        p = distribute_tensor(whole, init_device_mesh("cpu", (1,)), [Shard(0)])
        p.grad = p.clone()
        optimizer = make("Muon", [p], implementation="native")
        with pytest.raises(RuntimeError, match="no space left"):
            optimizer.step()
        assert not optimizer.state
    finally:
        torch.distributed.destroy_process_group()
