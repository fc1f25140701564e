"""When Triton's kernels are the default, and the check that they must pass first."""

import warnings

import pytest
import torch

from optgen.compiler import module_source
from optgen.optim._runtime.core import choosing
from optgen.optim._runtime.native import implementation as native
from optgen.optim._runtime.native_triton import first_use, kernels
from optgen.output.loaded import run_source
from tests.dropin.cases import assert_alike, assert_unchanged, snapshot
from tests.gpu.support import MEMORY_SETTINGS
from tests.support import SPECS, make, optimizer_class, random_tensors, take_steps

pytestmark = pytest.mark.usefixtures("triton_on_cpu")
wide = pytest.mark.wide


@pytest.fixture(autouse=True)
def _nothing_is_checked_yet(monkeypatch):
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(choosing, "_reported_obstacles", set())


def chosen_on_cuda(monkeypatch, obstacle=None, **keywords):
    optimizer = make("AdamW", [torch.ones(4096, dtype=torch.bfloat16)], **keywords)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(native, "triton_obstacle", lambda device_type: obstacle)
    preference, (group,) = optimizer.engine.preference, optimizer.param_groups
    return choosing.choose(optimizer.rule, preference, (), group, torch.device("cuda"))


@pytest.mark.parametrize(
    "keywords, expected",
    [
        ({}, "foreach"),
        ({"fused": True}, "fused"),
        ({"implementation": "native"}, "native"),
        ({"rounding": "kahan", "foreach": True}, "foreach"),
        ({"rounding": "kahan", "fused": True}, "checked"),
        *((keywords, "checked") for _, keywords in MEMORY_SETTINGS.values()),
    ],
    ids=str,
)
def test_what_cuda_gets(keywords, expected, monkeypatch):
    named = {each.name: each for each in optimizer_class("AdamW").rule.implementations}
    named["checked"] = named["native"].checked
    assert chosen_on_cuda(monkeypatch, **keywords) is named[expected]


def test_without_triton_cuda_gets_foreach(monkeypatch):
    with pytest.warns(UserWarning, match="slower foreach.*no Triton"):
        chosen = chosen_on_cuda(monkeypatch, "no Triton", rounding="kahan")
    assert chosen.name == "foreach"


def assert_falls_back(build, cause):
    """With one warning, to the very bits of an optimizer that had foreach all along."""
    optimizer, expected = build(), build(foreach=True)
    with pytest.warns(UserWarning, match=f"slower foreach.*{cause}") as warned:
        take_steps(optimizer, range(2))
    take_steps(expected, range(2))
    assert_alike(optimizer, expected, 0)
    assert len(warned) == 1


FAULTS = {
    "a tail is left out": ("SGD", "kahan", "else left)", "else left - 1)"),
    "a tail runs over": ("SGD", "kahan", "x, mask=inside)", "x)"),
    "other random bits": ("SGD", "stochastic", "* 0x61C88647", "* 0x61C88649"),
    "no compensation": ("SGD", "kahan", "last_place, rest, 0)", "last_place, 0, rest)"),
    "no master bits": ("SGD", "master", "x == 0, 0, lower", "x == 0, lower, 0"),
    "the wrong scale": ("SGD", "int8", "+ (i >> 8)", "+ (i >> 9)"),
    "one scalar for all": ("SGD", "kahan", "+ tensor * stride", ""),
    "an unaligned tile": ("SGD", "kahan", "if WHOLE else length)", "if WHOLE else length % TILE)"),
    "a rough root": ("AdamW", "master", "tl.sqrt_rn(x) if", "1.1 * tl.sqrt_rn(x) if"),
    "a sum loses a piece": ("Lars", "kahan", "so_far + total(", "total("),
    "the wrong row": ("Adafactor", "kahan", "(short - room)", "(short - room + 1)"),
    "bfloat16 inputs": ("Muon", "kahan", "x = widen(read(row,", "x = -widen(read(row,"),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.one_in(len(FAULTS))
def test_a_planted_fault_is_caught_even_at_a_rate_of_zero(fault):
    name, setting, right, wrong = FAULTS[fault]
    cls = run_source(module_source([SPECS[name]], "planted"), name)
    (planted,) = (each for each in cls.rule.implementations if each.name == "native")
    assert right in planted._triton
    planted._triton = planted._triton.replace(right, wrong)
    dtype, options = MEMORY_SETTINGS[setting]
    options = options | ({"momentum": 0.9} if name == "SGD" else {})

    def build(**keywords):
        params = random_tensors([(64, 64)], dtype=dtype)
        return cls(params, lr=0.0, **options | keywords)

    assert_falls_back(build, "failed its check on cpu: .* differs")


def two_kernels(**keywords):
    params = [
        random_tensors([(9,)], dtype=x)[0] for x in (torch.float32, torch.bfloat16)
    ]
    return make("SGD", params, lr=0.5, rounding="kahan", **keywords)


@wide
def test_a_fault_between_the_stages_is_caught_beside_foreach(monkeypatch):
    stages = optimizer_class("SGD").rule.stages
    monkeypatch.setattr(stages, "glue", lambda scalars, launch: None)
    assert_falls_back(two_kernels, "a stepped parameter differs")


@wide
def test_a_package_without_foreach_is_checked_beside_its_stages():
    cls = run_source(module_source([SPECS["SGD"]], "alone", only=["native"]), "SGD")
    take_steps(cls(random_tensors([(9,)])), range(1))
    assert first_use._passed


@pytest.fixture
def no_second_kernel(monkeypatch):
    def load(program, device):
        if program.storages[0].dtype is torch.bfloat16:
            raise OSError("no ptxas")

    monkeypatch.setattr(kernels, "load_program", load)


def test_a_named_kernel_that_does_not_compile_changes_nothing(no_second_kernel):
    optimizer = two_kernels(implementation="native")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="no ptxas"):
        take_steps(optimizer, range(1))
    assert_unchanged(optimizer, before)


@wide
def test_a_default_kernel_that_does_not_compile_falls_back(no_second_kernel):
    assert_falls_back(two_kernels, "no ptxas")


def test_a_default_kernel_that_does_not_launch_falls_back(monkeypatch):
    monkeypatch.setattr(kernels, "launch_program", lambda *_: 1 / 0)
    assert_falls_back(two_kernels, "ZeroDivisionError")


def test_the_kernel_for_an_input_of_another_dtype_is_checked_too(monkeypatch):
    checked = []
    monkeypatch.setattr(kernels, "launch_program", lambda *_: None)
    monkeypatch.setattr(
        first_use.CheckedKernels, "build", lambda _, job, builds: checked.extend(builds)
    )
    optimizer = make("Adahessian", random_tensors([(9,)], dtype=torch.bfloat16))
    take_steps(optimizer, range(2))
    checked.clear()
    optimizer.step(hessian=[torch.ones(9)])
    assert {x.storages[-1].dtype for x in checked} == {torch.float32}


def test_nothing_is_checked_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(first_use, "is_capturing", lambda device: True)
    monkeypatch.setattr(kernels, "load_program", None)
    assert_falls_back(two_kernels, "take a step before capturing")


@pytest.mark.parametrize("name", ["SGD", pytest.param("Prodigy", marks=wide)])
def test_the_check_runs_once_and_leaves_no_trace(name, monkeypatch):
    def stepped(**keywords):
        params = random_tensors([(9,)], dtype=torch.bfloat16)
        optimizer = make(name, params, rounding="kahan", capturable=True, **keywords)
        group = optimizer.param_groups[0]
        group |= {x.key: torch.tensor(group[x.key]) for x in optimizer.rule.shared}
        take_steps(optimizer, range(2))
        assert optimizer.routes()[params[0]].implementation == "native"
        return snapshot(optimizer), params[0]._version, torch.get_rng_state()

    warnings.simplefilter("error", UserWarning)
    unchecked = stepped(implementation="native")
    assert not first_use._passed
    torch.testing.assert_close(stepped(), unchecked, rtol=0, atol=0)
    assert first_use._passed
    monkeypatch.setattr(first_use, "is_capturing", lambda device: True)
    torch.testing.assert_close(stepped(), unchecked, rtol=0, atol=0)
