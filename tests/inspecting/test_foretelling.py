"""The table of `inspect()` against the step that follows it."""

import copy
import re
import weakref
from random import Random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optgen import optim
from optgen.checking.admission import accepted_shapes
from optgen.optim._runtime.extras import dry_run
from optgen.specs import SGD, clip_global_norm, skip_nonfinite
from tests.compiler.helpers import load
from tests.compiler.random_specs import random_settings, random_spec
from tests.configurations import configurations
from tests.devices.support import sample
from tests.support import (
    SPECS,
    WIDE,
    algorithm,
    fed_step,
    inputs_for,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    required,
    set_gradients,
)

USUAL = (
    "AdamW Adafactor SparseAdam Prodigy SOAP Muon AdamWScheduleFree MoMo SGLD".split()
)


def rms(x):
    x = torch.as_tensor(x, dtype=torch.float64) if isinstance(x, float) else x
    return x.to_dense().abs().double().square().mean().sqrt().item()


def everything(optimizer):
    saved = optimizer.state_dict()
    params = params_of(optimizer)
    tensors = [params, [p.grad for p in params], saved["state"], torch.get_rng_state()]
    return copy.deepcopy(tensors), repr(saved["param_groups"])


def assert_foretells(optimizer, tolerance=1e-9):
    """Also takes the step."""
    params, (tensors, groups) = params_of(optimizer), everything(optimizer)
    table = optimizer.inspect(**inputs_for(optimizer))
    torch.testing.assert_close(everything(optimizer)[0], tensors, rtol=0, atol=0)
    assert everything(optimizer)[1] == groups

    before = list(map(optimizer.full_precision, params))
    fed_step(optimizer)
    saved = optimizer.state_dict(dequantize=True)
    owners = [group for group in saved["param_groups"] for _ in group["params"]]
    assert not table.sources
    for index, (row, p, old) in enumerate(zip(table.rows, params, before, strict=True)):
        kept = owners[index] | saved["state"].get(index, {})
        expected = {key: rms(kept[key]) for key in row.states} | {
            "weights": rms(old),
            "gradient": rms(p.grad),
            "update": rms(optimizer.full_precision(p) - old),
        }
        sizes = {key: getattr(row, key) for key in ("weights", "gradient", "update")}
        assert row.states | sizes == pytest.approx(expected, rel=tolerance, abs=1e-15)
        unlisted = saved["state"].get(index, {}).keys() - row.states.keys()
        assert unlisted <= {"step", "compensation", "master_bits"}


@pytest.mark.parametrize("name", sample(SPECS, *USUAL))
def test_it_foretells_each_step_and_changes_nothing(name):
    cls = optimizer_class(name)
    for settings in (
        configurations(algorithm(name), cls, 1) if WIDE else [required(name)]
    ):
        shapes = accepted_shapes(cls, settings, [(4, 4), (8, 8), (6,), (4, 4, 4, 2)])[
            :3
        ]
        params = random_tensors(shapes, dtype=torch.float64)
        groups = [{"params": params[:1]}, {"params": params[1:]}]
        optimizer = make(name, groups, implementation="single", **settings)
        for seed in range(3):
            set_gradients(optimizer, seed)
            assert_foretells(optimizer, 1e-7)


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(40))
def test_it_foretells_the_steps_of_random_specs(tmp_path, seed):
    random = Random(seed)
    cls = load(tmp_path, random_spec(random, whole_language=True)).build()
    params = random_tensors([(3, 4), (5,), (2, 3, 2)], dtype=torch.float64)
    optimizer = cls(params, implementation="single", **random_settings(random))
    for step in range(3):
        set_gradients(optimizer, step)
        rows = optimizer.inspect(**inputs_for(optimizer)).rows
        if refusal := next(filter(None, (row.refusal for row in rows)), None):
            with pytest.raises(ValueError, match=re.escape(refusal)):
                fed_step(optimizer)
        else:
            assert_foretells(optimizer, 1e-7)


@pytest.mark.parametrize("piece", [1 << 18, 1024])
@pytest.mark.parametrize(
    "dtype, settings",
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"rounding": "master"}),
        (torch.float16, {"rounding": "kahan"}),
        (torch.bfloat16, {"rounding": "stochastic", "state_dtype": "int8"}),
        (torch.float32, {"capturable": True, "maximize": True, "amsgrad": True}),
        (torch.complex64, {}),
    ],
)
def test_it_rounds_as_the_step_does(dtype, settings, piece):
    """Few weights move at this rate, so other random bits would be off by percents."""
    params = [torch.randn(shape, dtype=dtype) for shape in [(70, 64), (9,)]]
    optimizer = optim.AdamW(params, lr=1e-4, implementation="single", **settings)
    with mock.patch.object(dry_run, "CPU_PIECE", piece):
        for _ in range(2):
            for p in params:
                p.grad = torch.randn_like(p)
            assert_foretells(optimizer, 1e-3)


@pytest.mark.parametrize("name", ["SGLD", "NAdam"])
def test_pieces_keep_random_numbers_and_scalar_states(name):
    optimizer = make(name, random_tensors([(9, 7)], dtype=torch.float64))
    set_gradients(optimizer, 0)
    with mock.patch.object(dry_run, "CPU_PIECE", 16):
        assert_foretells(optimizer, 1e-7)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_sparse_gradients(name):
    table = torch.nn.Embedding(9, 3, sparse=True, dtype=torch.float64)
    optimizer = make(name, table.parameters(), implementation="single")
    for rows in ([1, 4, 1], [4, 7], []):
        optimizer.zero_grad()
        table(torch.tensor(rows, dtype=torch.long)).square().sum().backward()
        assert_foretells(optimizer)


def test_combined_with_cycled_momentum():
    matrix, vector = random_tensors([(4, 4), (4,)], dtype=torch.float64)
    optimizer = optim.Combined(
        optim.SGD([matrix], momentum=0.5, implementation="single"),
        optim.AdamW([vector], implementation="single"),
    )
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    for seed in range(3):
        set_gradients(optimizer, seed)
        assert_foretells(optimizer)
        scheduler.step()


def test_autocast_does_not_reach_it():
    optimizer = make("SOAP", random_tensors([(4, 4)]))
    set_gradients(optimizer, 0)
    with torch.autocast("cpu"):
        rows = optimizer.inspect().rows
    assert rows == optimizer.inspect().rows


class Costs(TorchDispatchMode):
    """Counts the operations, and the most bytes that their results held at once."""

    def __init__(self, optimizer):
        super().__init__()
        self.operations = self.peak = 0
        states = [x for entry in optimizer.state.values() for x in entry.values()]
        kept = [x for p in params_of(optimizer) for x in (p, p.grad)] + states
        self._kept = {x.untyped_storage() for x in kept if torch.is_tensor(x)}
        self._alive = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self._alive.update({x.untyped_storage() for x in tensors} - self._kept)
        self.operations += 1
        self.peak = max(self.peak, sum(x.nbytes() for x in self._alive))
        return result


def costs_of(cls, count, size=4096):
    optimizer = cls(random_tensors([(size,)] * count), implementation="single")
    set_gradients(optimizer, 0)
    optimizer.step()
    with Costs(optimizer) as costs:
        optimizer.inspect()
    return costs


@pytest.mark.parametrize(
    "spec", [SPECS["Prodigy"], SGD.patched(skip_nonfinite, clip_global_norm)]
)
def test_sums_cost_linear_work_and_the_memory_of_one_parameter(spec):
    few, many = (costs_of(spec.build(), count) for count in (2, 8))
    assert many.operations <= 4 * few.operations
    assert few.peak <= many.peak < 1.05 * few.peak


def test_values_are_freed_after_their_last_use():
    """Lamb names seven, beside its products."""
    assert costs_of(optim.Lamb, 1).peak < 7.5 * 4 * 4096


def test_an_elementwise_spec_needs_less_memory_than_its_parameter():
    with mock.patch.object(dry_run, "CPU_PIECE", 256):
        assert 0 < costs_of(optim.AdamW, 1, 8192).peak < 4 * 8192
