"""Each private name of torch that the runtime leans on still means what it did."""

import re
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from optgen.optim._runtime.core import torch_private as private
from optgen.optim._runtime.fused import torch_private as compiler
from optgen.optim._runtime.sharded.torch_private import (
    local_shard,
    pieces_before_sharding,
)
from tests.support import ROOT


def test_no_other_module_uses_one():
    pattern = re.compile(r"\btorch(\.\w+)*\._(?!_|foreach_)")
    files = (
        path
        for path in (ROOT / "optgen").rglob("*.py")
        if path.name != "torch_private.py"
    )
    assert [path.name for path in files if pattern.search(path.read_text())] == []


@pytest.mark.inductor
def test_outside_dynamo():
    hidden = private.outside_dynamo(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + hidden(), backend="eager")(torch.zeros(())) == 0


@pytest.mark.parametrize(
    "other",
    [
        torch.zeros(3, 2), torch.zeros(3, 2).T, torch.zeros(2, 3, 1), torch.zeros(2, 3).double(),
        torch.zeros(2, 3, device="meta"), torch.zeros(2, 3).to_sparse(), torch.zeros(2, 3)._neg_view(),
        torch.nn.Parameter(torch.zeros(2, 3), requires_grad=False), None, 1.0,
    ],
)  # fmt: skip
def test_same_metadata(other):
    same = private.same_metadata([torch.zeros(2, 3)])
    assert same(torch.ones(2, 3)) and not same(other)


def test_local_shard_and_the_marks_of_flattening(tmp_path):
    from torch.distributed.fsdp import FlatParameter
    from torch.distributed.tensor import DTensor, init_device_mesh

    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        part = torch.ones(3)
        assert local_shard(
            DTensor.from_local(part, init_device_mesh("cpu", (1,)))
        ).is_set_to(part)
    finally:
        torch.distributed.destroy_process_group()
    assert private.is_flattened(FlatParameter(part)) and not private.is_flattened(part)


def test_pieces_before_sharding():
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    assert pieces_before_sharding(Shard(0)) == 1
    assert pieces_before_sharding(_StridedShard(0, split_factor=3)) == 3


def test_without_autocast():
    with torch.autocast("cpu"):
        with private.without_autocast():
            assert not torch.is_autocast_enabled("cpu")
        assert torch.is_autocast_enabled("cpu")


def test_set_grad_enabled():
    with torch.no_grad():
        private.set_grad_enabled(True)
        assert torch.is_grad_enabled()


def test_is_fake():
    with FakeTensorMode():
        fake = torch.zeros(1)
    assert private.is_fake(fake) and not private.is_fake(torch.zeros(1))


@pytest.mark.inductor
def test_mark_length_dynamic():
    graphs = []
    double = torch.compile(
        lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiler.mark_length_dynamic(first := torch.zeros(5))
    double(first), double(torch.zeros(9))
    assert len(graphs) == 1


def test_compiler_stance():
    for stance in ("force_eager", "default"):
        with torch.compiler.set_stance(stance):
            assert compiler.compiler_stance() == stance


def test_inductor_cpp_obstacle():
    assert compiler.inductor_cpp_obstacle() is None
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert "C++ compiler" in compiler.inductor_cpp_obstacle()


def test_inductor_compile():
    graph = torch.fx.symbolic_trace(lambda x: (x.view(-1),))
    compiled = compiler.inductor_compile(graph, [torch.ones(1, 2)])
    assert compiled(torch.ones(1, 2))[0].tolist() == [1, 1]


def test_inductor_compile_bare():
    def store(x, y):
        x.copy_(y)
        return ()

    x, y = torch.zeros(2), torch.ones(2)
    with torch.no_grad():
        compiler.inductor_compile_bare(torch.fx.symbolic_trace(store), [x, y])([x, y])
    # Autograd's wrappers would have counted a new version.
    assert x.tolist() == [1, 1] and x._version == 0


def test_only_a_store_from_an_overwritten_input_gets_a_clone():
    def stores(a, b, c, d):
        values = b, a.view(-1), a + 1, d.view(-1)
        for target, value in zip((a, b, c, d), values, strict=True):
            target.copy_(value)

    graph = make_fx(stores)(*(torch.zeros(2) for _ in range(4))).graph
    compiler._copy_overwritten_sources(graph)
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    cloned = [node.args[1].target is torch.ops.aten.clone.default for node in copies]
    assert cloned == [False, True, False, False]


def test_note_step_for_schedulers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    private.note_step_for_schedulers(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


def test_count_versions_and_version_of():
    private.count_versions([x := torch.zeros(1)])
    assert private.version_of(x) == 1


def test_is_zero_tensor():
    x = torch.ones(2, requires_grad=True)
    x.sgn().sum().backward()
    assert private.is_zero_tensor(x.grad) and not private.is_zero_tensor(x)


def test_as_plain_tensors():
    lazy = torch.nn.UninitializedParameter()
    with private.as_plain_tensors():
        assert not lazy.requires_grad_(False).requires_grad


def test_fake_mode():
    with FakeTensorMode() as mode:
        assert private.fake_mode() is mode
    assert private.fake_mode() is None


def test_is_wrapped():
    x = torch.ones(2)
    assert torch.vmap(lambda row: row * private.is_wrapped(row))(x).all()
    assert private.is_wrapped(torch._to_functional_tensor(x))
    assert not private.is_wrapped(x)


def test_after_backward_waits_for_the_outermost_pass():
    x, inner = (torch.ones(2, requires_grad=True) for _ in range(2))
    seen = []
    inner.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad)))
    checkpoint(lambda y: y * inner, 2 * x, use_reentrant=True).sum().backward()
    assert [grad.tolist() for grad in seen] == [[2, 2]]


def test_has_step_pre_hooks():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with optimizer.register_step_pre_hook(print):
        assert private.has_step_pre_hooks(optimizer)
    assert not private.has_step_pre_hooks(optimizer)


@pytest.mark.inductor
def test_compile_errors():
    with pytest.raises(compiler.compile_errors()):
        torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))
