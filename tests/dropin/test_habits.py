"""What torch's optimizers put up with: odd tensors, modes, subclasses and names."""

import copy
import importlib
import pkgutil
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from optgen import optim
from optgen.cli import main
from tests.dropin.cases import (
    Pair,
    assert_alike,
    assert_unchanged,
    each_implementation,
    fresh,
    is_dense,
    parameters,
    snapshot,
    specs_where,
    sweep,
)
from tests.support import make, params_of, set_gradients, take_steps


@each_implementation
@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_zero_tensor_is_a_gradient_of_zeros(name, earlier_steps, implementation):
    pair = Pair(name, implementation, weight_decay=0.1)
    pair.step(earlier_steps)
    for optimizer in [*pair] * 3:
        optimizer.zero_grad()
        sum(p.sgn().sum() for p in params_of(optimizer)).backward()
        assert params_of(optimizer)[0].grad._is_zerotensor()
        optimizer.step()
    pair.step()
    pair.check()


def freed(like, offset=0):
    view = like.new_ones(offset + like.numel())[offset:].view(like.shape)
    view.untyped_storage().resize_(0)
    return view


HOLLOW = {
    "freed": freed,
    "a view of a freed buffer": lambda like: freed(like, 64),
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
}


@each_implementation
@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize(
    "role, kind",
    [(r, k) for r in ("grad", "state") for k in HOLLOW if r == "state" or "freed" in k],
)
def test_a_tensor_with_no_memory_is_refused(role, kind, earlier_steps, implementation):
    optimizer = fresh("SGD", implementation, momentum=0.9)
    take_steps(optimizer, range(earlier_steps))
    set_gradients(optimizer, 9)
    first, p, *_ = params_of(optimizer)
    before = first.detach().clone()
    if role == "grad":
        p.grad = HOLLOW[kind](p.grad)
    else:
        optimizer.state[p]["momentum_buffer"] = HOLLOW[kind](p.grad)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="memory"):
            optimizer.step()
    assert torch.equal(first, before)


@each_implementation
def test_a_step_on_functionalized_tensors(implementation):
    def stepped(p):
        p = p.clone()
        p.grad = p * 2
        make("SGD", [p], lr=0.25, momentum=0.5, implementation=implementation).step()
        return p

    assert torch.func.functionalize(stepped)(torch.ones(3)).tolist() == [0.5] * 3


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "Adafactor", "Muon"])
def test_a_lazy_module(name):
    runs = []
    for early in (True, False):
        torch.manual_seed(0)
        model, x = torch.nn.LazyLinear(3, bias=False), torch.ones(2, 4)
        if not early:
            model(x)
        optimizer = make(name, model.parameters())
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        model(x).square().sum().backward()
        optimizer.step()
        runs.append(optimizer)
    assert_alike(*runs, tolerance=0)


@pytest.mark.parametrize("name", ["AdamW", "AdamWScheduleFree"])
def test_a_subclass_may_use_any_name(name):
    plain = fresh(name, None)
    public = "engine rule implementation"
    names = f"{public} _step _engine _steps _backward _method _choice _admit".split()

    class Own(type(plain)):
        def __init__(self, params):
            super().__init__(params)
            for each in names:
                setattr(self, each, 0)
            self._step_supports_amp_scaling = False

    own = Own(parameters(name))
    getattr(own, "train", lambda: None)()
    for each in (own, plain):
        each.add_param_group({"params": parameters(name)})
        take_steps(each, range(3))
    assert_alike(own, plain, 0)
    assert_alike(copy.deepcopy(own), plain, 0)
    assert own.routes() and own.inspect(params_of(own)[0])
    assert all(getattr(own, each) == 0 for each in names)


def fake_steps(name, implementation):
    with FakeTensorMode():
        params = [torch.nn.Parameter(torch.ones(4, 6)) for _ in range(2)]
        optimizer = make(name, params, implementation=implementation)
        for _ in range(2):
            for p in params:
                p.grad = torch.ones_like(p)
            optimizer.step()
    real = fresh(name, "single", [(4, 6)] * 2, torch.float32)
    take_steps(real, range(2))

    def described(each):
        entries = each.state.values()
        return [
            {k: (x.shape, x.dtype) if torch.is_tensor(x) else x for k, x in e.items()}
            for e in entries
        ]

    assert described(optimizer) == described(real)


@sweep(["AdamW", "NAdam", "Adafactor", "Prodigy"])
def test_steps_under_fake_tensor_mode(name, implementation):
    fake_steps(name, implementation)


@pytest.mark.wide
@each_implementation
@pytest.mark.parametrize("name", specs_where(is_dense))
def test_every_spec_steps_under_fake_tensor_mode(name, implementation):
    fake_steps(name, implementation)


def test_no_kernel_meets_the_fake_temporaries_of_a_step_on_real_tensors():
    optimizer = fresh("Lars", "native")
    take_steps(optimizer, range(3))
    with FakeTensorMode(allow_non_fake_inputs=True):
        optimizer.step()
    assert {x.implementation for x in optimizer.routes().values()} == {"foreach"}


def check_versions(optimizer):
    take_steps(optimizer, range(2))
    before = [
        (key, x, x.detach().clone(), x._version)
        for p in params_of(optimizer)
        for key, x in {"p": p, **optimizer.state[p]}.items()
        if torch.is_tensor(x)
    ]
    take_steps(optimizer, range(2, 3))
    changed = [(k, x._version > v) for k, x, old, v in before if not x.equal(old)]
    assert changed and [key for key, counted in changed if not counted] == []


@sweep(["AdamW", "NAdam", "ASGD", "Adafactor"])
def test_whatever_changes_counts_a_version(name, implementation):
    check_versions(fresh(name, implementation))


@pytest.mark.wide
@pytest.mark.inductor
@each_implementation
@pytest.mark.parametrize(
    "keywords", [{}, {"rounding": "kahan", "state_dtype": torch.int8}], ids=str
)
def test_kernels_count_versions_in_every_format(keywords, implementation):
    shapes = [(64, 64)]
    check_versions(fresh("AdamW", implementation, shapes, torch.bfloat16, **keywords))


@each_implementation
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("start", [2**24 - 2, 2**25])
def test_the_count_goes_on_past_float32(start, capturable, implementation):
    optimizer = fresh("AdamW", implementation, capturable=capturable)
    take_steps(optimizer, range(2))
    for entry in optimizer.state.values():
        entry["step"].fill_(start)
    take_steps(optimizer, range(5))
    assert {entry["step"].item() for entry in optimizer.state.values()} == {start + 5}


def test_a_grad_scaler_that_finds_no_gradient():
    optimizer, scaler = fresh("AdamW", None, capturable=True), torch.amp.GradScaler(
        "cpu"
    )
    before = snapshot(optimizer)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert_unchanged(optimizer, before)


def test_every_thread_flushes_denormals_as_the_caller_does():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for flush in (False, True, False):
            p = torch.zeros(1 << 22)
            p.grad = torch.full_like(p, 1e-30)
            optimizer = make("SGD", [p], lr=1e-10, implementation="native")
            flushes = torch.set_flush_denormal(flush) and flush
            optimizer.step()
            torch.set_flush_denormal(False)
            assert_close(p.count_nonzero().item(), 0 if flushes else len(p))
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def test_what_is_not_generated_is_torchs(monkeypatch):
    monkeypatch.setattr(torch.optim, "Later", torch.optim.LBFGS, raising=False)
    for name in (*torch.optim.__all__, "Later"):
        assert getattr(optim, name) is optim.OPTIMIZERS.get(
            name, getattr(torch.optim, name)
        )
        assert name in dir(optim)
    assert set(torch.optim.__all__) <= set(optim.__all__)
    assert optim.get("later") is torch.optim.LBFGS
    own = {each.name for each in pkgutil.iter_modules(optim.__path__)}
    for name in ("lr_scheduler", "optimizer", "lbfgs", "_functional", "adam"):
        theirs = importlib.import_module(f"torch.optim.{name}")
        found = importlib.import_module(f"optgen.optim.{name}")
        assert (found is theirs) == (name not in own)
        assert theirs.__spec__.name == f"torch.optim.{name}"
    assert not hasattr(optim, "Adamv")
    with pytest.raises(ModuleNotFoundError, match="optgen.optim.adamv"):
        importlib.import_module("optgen.optim.adamv")


@pytest.mark.wide
@pytest.mark.parametrize("options", [[], ["--plain"]], ids=str)
def test_a_vendored_package_passes_torch_through(options, tmp_path):
    script = """
import torch, mine
from optgen.optim import lr_scheduler
from mine import *
from mine.adam import Adam as theirs
from mine.lr_scheduler import StepLR
assert Adam is theirs is mine.get("adam") is torch.optim.Adam
assert SGD is mine.get("sgd") is not torch.optim.SGD and StepLR is lr_scheduler.StepLR
assert set(torch.optim.__all__) <= set(globals())
print("passed")
"""
    assert not main(["generate", "sgd", "--out", str(tmp_path / "mine"), *options])
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "passed\n"
