"""Faults with memory, layouts and compiling that hand-written optimizers have had."""

import copy
import functools
import itertools
import subprocess

import pytest
import torch
from torch.testing import assert_close

from tests.dropin.cases import (
    WITH_LARGE,
    Pair,
    assert_alike,
    busy_settings,
    each_implementation,
    fresh,
    is_dense,
    parameters,
    rule_of,
    snapshot,
    specs_where,
    stands_alone,
    stepped,
    sweep,
)
from tests.support import (
    IMPLEMENTATIONS,
    SPECS,
    fed_step,
    fresh_class,
    inputs_for,
    make,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

MARK = 77.0


@each_implementation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_block_or_tail_is_skipped(implementation, dtype):
    shapes = [(n,) for n in (1, 7, 8, 9, 15, 16, 17, 33, 1025, 65537)]
    for together in (shapes, *([shape] for shape in shapes)):
        for p, _ in stepped(
            "SGD",
            implementation,
            1.0,
            [1.0, 1.0],
            together,
            dtype,
            lr=0.25,
            momentum=0.5,
        ):
            assert p.eq(0.375).all()


def every_second(x):
    return torch.stack([x, torch.full_like(x, MARK)], -1)[..., 0]


LAYOUTS = [
    torch.clone,
    lambda x: x.mT.contiguous().mT,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),  # channels_last, in 4-D
    every_second,
]


def assert_layouts_do_not_matter(plain, implementation):
    """`plain` has a contiguous parameter for each pair of layouts."""
    pairs = list(itertools.product(LAYOUTS, LAYOUTS))
    sources = params_of(plain)
    params = [lay(p.detach()) for p, (lay, _) in zip(sources, pairs, strict=True)]
    name = type(plain).__name__
    optimizer = make(name, params, implementation=implementation, **busy_settings(name))
    strides = [p.stride() for p in params]
    for step in range(3):
        set_gradients(plain, step)
        for p, source, (_, lay) in zip(params, sources, pairs, strict=True):
            p.grad = source.grad if source.grad.is_sparse else lay(source.grad)
        fed_step(plain)
        fed_step(optimizer)
    assert_alike(optimizer, plain)
    assert [p.stride() for p in params] == strides
    assert all(p._base[..., 1].eq(MARK).all() for p in params[-len(LAYOUTS) :])


@sweep()
def test_layouts_do_not_matter(name, implementation):
    shape = shapes_for(name, [(3, 4, 2, 5), (5, 5)])[0]
    plain = fresh(name, implementation, [shape] * 16, **busy_settings(name))
    assert_layouts_do_not_matter(plain, implementation)


@each_implementation
def test_layouts_of_large_tensors_are_as_in_torch(implementation):
    params = parameters("AdamW", [(9, 8, 31, 33)] * 16)
    plain = torch.optim.AdamW(params, **busy_settings("AdamW"))
    assert_layouts_do_not_matter(plain, implementation)


@each_implementation
@pytest.mark.parametrize(
    "more", [{}, {"weight_decay": 0.1}, {"maximize": True}], ids=str
)
def test_nesterov_leaves_the_gradient(implementation, more):
    settings = dict(momentum=0.9, nesterov=True, **more)
    for p, _ in stepped("SGD", implementation, 1.0, [3.0, 3.0], **settings):
        assert p.grad.eq(3).all()


@sweep(turn=1)
def test_a_step_writes_in_place_tells_autograd_and_leaves_gradients(
    name, implementation
):
    for settings in ({}, busy_settings(name)):
        optimizer = fresh(name, implementation, **settings)
        params = params_of(optimizer)
        places = [p.data_ptr() for p in params]
        for step in range(3):
            set_gradients(optimizer, step)
            grads = [p.grad for p in params]
            before = [(p.detach().clone(), p._version, p.grad.clone()) for p in params]
            fed_step(optimizer)
            for p, grad, (old, version, slope) in zip(
                params, grads, before, strict=True
            ):
                assert p.grad is grad and torch.equal(grad.to_dense(), slope.to_dense())
                assert p._version > version or torch.equal(p, old)
        assert [p.data_ptr() for p in params] == places
        kept = snapshot(optimizer)  # No state is the gradient under another name.
        optimizer.zero_grad(set_to_none=False)
        assert_close(snapshot(optimizer), kept, rtol=0, atol=0)


@sweep(specs_where(stands_alone), 2)
def test_a_parameter_listed_twice_takes_two_steps(name, implementation):
    once = fresh(name, implementation, [(4, 6)], **busy_settings(name))
    (p,), (q,) = params_of(once), copy.deepcopy(params_of(once))
    with pytest.warns(UserWarning, match="duplicate parameters"):
        twice = make(name, [q, q], implementation=implementation, **busy_settings(name))
    places = once.param_groups[0]["params"]
    for step in range(3):
        take_steps(once, [step])
        places.insert(0, torch.zeros_like(p))  # Random numbers follow the position.
        fed_step(once)
        del places[0]
        q.grad = p.grad
        fed_step(twice)
    assert_close(snapshot(twice)[:1], snapshot(once))


@each_implementation
@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_listed_twice_is_as_in_torch(implementation):
    pair = Pair("AdamW", implementation, WITH_LARGE, torch.float32)
    for optimizer in pair:
        optimizer.param_groups[0]["params"] *= 2
    pair.step(3)
    pair.check()


@sweep(turn=3)
def test_complex_is_stepped_as_pairs_of_reals_or_refused(name, implementation):
    shapes = shapes_for(name, [(4, 6), (7,)])
    reals = random_tensors([(*shape, 2) for shape in shapes])
    params = [torch.view_as_complex(p.clone()) for p in reals]
    keywords = busy_settings(name) | {"implementation": implementation}
    if not rule_of(name).complex:
        with pytest.raises((ValueError, RuntimeError), match="not support complex"):
            take_steps(make(name, params, **keywords), range(1))
        return
    real, optimizer = make(name, reals, **keywords), make(name, params, **keywords)
    for step in range(3):
        take_steps(real, [step])
        for p, source in zip(params, reals, strict=True):
            p.grad = torch.view_as_complex(source.grad)
        fed_step(optimizer)
    for found, right in zip(snapshot(optimizer), snapshot(real), strict=True):
        for key, value in right.items():
            paired = torch.is_tensor(value) and value.shape == right["p"].shape
            assert_close(found[key], torch.view_as_complex(value) if paired else value)


def peak_bytes(step):
    """The most that `step` holds at once of what it allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"
    )
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def test_the_peak_is_measured():
    assert peak_bytes(lambda: [torch.ones(1 << 18) for _ in range(64)]) >= 64 << 20


@each_implementation
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.wide] * (name != "AdamW"))
        for name in specs_where(lambda rule: is_dense(rule) and rule.reach != "matrix")
    ],
)
def test_temporaries_are_not_as_large_as_the_model(name, implementation):
    params = [torch.ones(512, 512) for _ in range(64)]
    optimizer = make(name, params, implementation=implementation)
    for p in params:
        p.grad = torch.ones_like(p)
    step = functools.partial(optimizer.step, **inputs_for(optimizer))
    step()
    assert peak_bytes(step) <= 32 << 20


def drift(optimizer):
    """Changes every hyperparameter that is a float."""

    def moved(value):
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return value * 0.97 if type(value) is float and value != 1 else value

    group = optimizer.param_groups[0]
    keys = group.keys() & rule_of(type(optimizer).__name__).defaults
    group.update({key: moved(group[key]) for key in keys})


@sweep(turn=2)
def test_no_hyperparameter_goes_stale(name, implementation):
    optimizer = fresh(name, implementation, **busy_settings(name))
    take_steps(optimizer, range(3))
    for step in range(3, 5):
        drift(optimizer)
        new = copy.deepcopy(optimizer)  # It has no cache.
        for each in (optimizer, new):
            take_steps(each, [step])
        assert_alike(optimizer, new, 1e-12)


@pytest.mark.inductor
@each_implementation
def test_neither_a_schedule_nor_a_larger_model_compiles_again(
    implementation, monkeypatch
):
    # An earlier test may have compiled the shared class's graph.
    graphs, cls = [], fresh_class(SPECS["AdamW"])
    monkeypatch.setattr(SPECS["AdamW"], "build", lambda: cls)

    def record(graph, inputs, **options):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=record):
        pair = Pair("AdamW", implementation, WITH_LARGE, torch.float32)
        pair.step(2)
        count = len(graphs)
        monkeypatch.setattr(
            subprocess, "Popen", lambda *a, **k: pytest.fail("compiled")
        )
        for _ in range(12):
            for optimizer in pair:
                drift(optimizer)
            pair.step()
        pair.check()
        shapes = [(n + 1, n % 7 + 1) for n in range(300)]
        take_steps(fresh("AdamW", implementation, shapes, torch.float32), range(2))
    assert len(graphs) == count == (implementation == "fused")


@pytest.mark.parametrize("implementation", [None, *IMPLEMENTATIONS])
def test_muon_refuses_a_flat_parameter(implementation):
    with pytest.raises(ValueError, match="only supports 2D"):
        make("Muon", [torch.zeros(6)], implementation=implementation)
    optimizer = fresh("Muon", implementation, [(4, 6)])
    with pytest.raises(ValueError, match="only supports 2D"):
        optimizer.add_param_group({"params": [torch.zeros(6)]})
    (p,) = params_of(optimizer)
    p.data = p.data.view(-1)
    with (
        pytest.warns(match="flattened"),
        pytest.raises(ValueError, match="only supports 2D"),
    ):
        take_steps(optimizer, range(1))
