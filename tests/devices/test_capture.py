"""Replays of a captured step equal ordinary steps, or the capture is refused."""

import copy
import gc
import sys
import warnings

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from optgen import Shared, State, norm, optim, optimizer, skip
from optgen.optim._runtime.native_triton import kernels as triton
from tests.devices.recorded_graph import RecordedGraph, WarmUp
from tests.devices.support import capturable_specs, sample, snapshot
from tests.gpu.support import BETAS_DECIDE_A_STATE, busy_settings
from tests.support import (
    fed_step,
    make,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

SHAPES = [(70, 64), (9, 4), (9, 4), (7,), (3, 2, 2), (5, 3)]
IN_TORCH = ["foreach", "single", "fused"]
"""The implementations whose operators the recorded graph sees."""
LOW_MEMORY = [
    {"rounding": "stochastic"},
    {"rounding": "kahan"},
    {"state_dtype": torch.int8},
    {"rounding": "master"},
]


@pytest.fixture(autouse=True)
def _not_on_the_cpu(monkeypatch):
    never = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr(torch.Tensor, "is_cpu", never, raising=False)
    for title, module in list(sys.modules.items()):
        if title.startswith("optgen.optim._runtime.") and hasattr(module, "on_cpu"):
            monkeypatch.setattr(module, "on_cpu", lambda device: False)


def twins(name, dtype=torch.float32, warm_up=2, **keywords):
    """One to capture and one to step as ever, with gradients that stay where they are."""
    made = []
    for _ in range(2):
        params = random_tensors(shapes_for(name, SHAPES), dtype=dtype)
        made.append(make(name, params, **{"implementation": "foreach"} | keywords))
        with WarmUp():
            take_steps(made[-1], range(warm_up))
        set_gradients(made[-1], warm_up)
    return made


def captured_step(stepped):
    with RecordedGraph().capture() as graph:
        fed_step(stepped)
    return graph


def assert_replays_follow(graph, captured, eager, seeds=range(5, 7)):
    for seed in seeds:
        take_steps(eager, [seed])
        for ours, theirs in zip(params_of(captured), params_of(eager), strict=True):
            ours.grad.copy_(theirs.grad)
        graph.replay()
    torch.testing.assert_close(snapshot(captured), snapshot(eager), rtol=0, atol=0)


def step_without(stepped, index):
    p = params_of(stepped)[index]
    grad, p.grad = p.grad, None
    fed_step(stepped)
    p.grad = grad


def assert_outlives_ordinary_steps(captured, eager):
    graph = captured_step(captured)
    for each in (captured, eager):
        fed_step(each)  # Before any replay has filled what the graph allocated.
        step_without(each, 1)
        step_without(each, 2)
    gc.collect(1)
    assert_replays_follow(graph, captured, eager)


@pytest.mark.parametrize("implementation", sample(IN_TORCH, "foreach"))
@pytest.mark.parametrize(
    "name", sample(capturable_specs(), "AdamW", "Prodigy", "Adafactor")
)
def test_a_graph_outlives_ordinary_steps_of_other_parameters(name, implementation):
    keywords = busy_settings(name) | {"implementation": implementation}
    assert_outlives_ordinary_steps(*twins(name, capturable=True, **keywords))


@pytest.mark.one_in(11)
@pytest.mark.parametrize("warm_up", [1, 2])
@pytest.mark.parametrize("implementation", IN_TORCH)
@pytest.mark.parametrize("keywords", LOW_MEMORY, ids=str)
def test_replays_draw_new_random_bits(keywords, implementation, warm_up):
    keywords = keywords | {"implementation": implementation, "capturable": True}
    assert_outlives_ordinary_steps(*twins("Lion", torch.bfloat16, warm_up, **keywords))


@pytest.mark.wide
@pytest.mark.parametrize("keywords", [{}, *LOW_MEMORY], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_interpreted_triton_kernels(name, keywords, triton_on_cpu, monkeypatch):
    launch = triton.launch_program

    def launch_or_record(program, tiles, arguments, device):
        def kernel(*arguments):
            launch(program, tiles, list(arguments), device)

        if isinstance(graph := _get_current_dispatch_mode(), RecordedGraph):
            return graph.record(kernel, *arguments)
        kernel(*arguments)

    monkeypatch.setattr(triton, "launch_program", launch_or_record)
    keywords = keywords | {"implementation": "native", "capturable": True}
    assert_outlives_ordinary_steps(*twins(name, torch.bfloat16, **keywords))


@pytest.mark.parametrize("implementation", IN_TORCH)
@pytest.mark.parametrize("name", ["SGD", "Lion"])
def test_what_counts_no_steps_needs_no_capturable(name, implementation):
    assert_outlives_ordinary_steps(*twins(name, implementation=implementation))


@pytest.mark.parametrize("name", sample(capturable_specs(), "AdamW"))
def test_replays_follow_tensor_hyperparameters(name):
    pair, changing = twins(name, warm_up=0, capturable=True), []
    for each in pair:
        group = each.param_groups[0]
        keys = ["lr"] if name in BETAS_DECIDE_A_STATE else ["lr", "betas"]
        for key in filter(group.get, keys):
            changing.append(value := torch.tensor(group[key]))
            group[key] = tuple(value) if value.ndim else value
        take_steps(each, range(1))
    graph = captured_step(pair[0])
    torch._foreach_mul_(changing, 0.9)
    assert_replays_follow(graph, *pair)


def test_a_second_graph_needs_no_replay_of_the_first():
    pair = twins("AdamW", warm_up=1, capturable=True, implementation="fused")
    first, second = captured_step(pair[0]), captured_step(pair[0])
    assert_replays_follow(second, *pair)
    assert_replays_follow(first, *pair)


def test_a_replay_skips_an_overflow():
    captured, eager = twins("Prodigy", capturable=True)
    captured.grad_scale, captured.found_inf = torch.ones(1), torch.ones(1)
    graph = captured_step(captured)
    graph.replay()
    captured.found_inf.zero_()
    assert_replays_follow(graph, captured, eager)


def assert_refused(stepped, action, message, module=torch.cuda, kind=RuntimeError):
    before = snapshot(stepped)
    with pytest.raises(kind, match=message), RecordedGraph().capture(module):
        action()
    torch.testing.assert_close(snapshot(stepped), before, rtol=0, atol=0)


def assert_warned(stepped):
    """The warning comes before any change, so a filter can make it a refusal."""
    with warnings.catch_warnings(action="error"):
        assert_refused(stepped, stepped.step, "before capturing", kind=UserWarning)


COUNTING = [
    ("AdamW", {}),
    ("SGD", {"rounding": "stochastic"}),
    ("Lion", {"rounding": "kahan"}),
    ("Lion", {"state_dtype": torch.int8}),
]


@pytest.mark.parametrize("name, keywords", COUNTING, ids=str)
def test_a_count_on_the_host_is_refused(name, keywords):
    stepped, _ = twins(name, torch.bfloat16, 1, **keywords)
    assert_refused(stepped, stepped.step, "capturable=True")


def test_so_it_is_in_the_functional_form_and_in_combined():
    from optgen.optim.adamw import adamw

    stepped, _ = twins("AdamW")
    params = params_of(stepped)
    grads = [p.grad for p in params]
    assert_refused(stepped, lambda: adamw(params, grads, [], [], [], []), "capturable")
    combined = optim.Combined(twins("SGD")[0], stepped)
    assert_refused(stepped, combined.step, "capturable=True")


def test_so_it_is_on_another_accelerator(monkeypatch):
    xpu = torch.device("xpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: xpu)
    stepped, _ = twins("AdamW")
    assert_refused(stepped, stepped.step, "capturable=True", torch.xpu)


@pytest.mark.parametrize("name, keywords", [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_states_that_each_replay_would_start_again_are_warned_of(name, keywords):
    stepped, _ = twins(name, warm_up=0, capturable=True, **keywords)
    assert_warned(stepped)


@optimizer(step=None)
def Tally(p, g, t, total=Shared("total"), *, lr=0.125):
    """Its shared number is made of Python's numbers alone, and it counts no steps."""
    total = total + lr
    p = p - total * g


def test_a_shared_number_goes_on_in_replays():
    captured, eager, on_host = (
        Tally.build()(random_tensors(SHAPES), foreach=True, capturable=capturable)
        for capturable in (True, True, False)
    )
    set_gradients(captured, 0)
    assert_warned(captured)
    for each in (captured, eager, on_host):
        take_steps(each, range(1))
    assert_refused(on_host, on_host.step, "capturable=True")
    assert_replays_follow(captured_step(captured), captured, eager)
    assert captured.param_groups[0]["total"] == 0.375


@optimizer(step=None)
def Fading(p, g, t, rate=State("rate", init=1.0, shape="scalar")):
    rate = rate / 2
    p = p - rate * g


def test_so_does_a_scalar_state():
    captured, eager, on_host = (
        Fading.build()(random_tensors(SHAPES), foreach=True, capturable=capturable)
        for capturable in (True, True, False)
    )
    for each in (captured, eager, on_host):
        take_steps(each, range(1))
    assert_refused(on_host, on_host.step, "capturable=True")
    assert_replays_follow(captured_step(captured), captured, eager)


@optimizer(step=None)
def Wary(p, g, t):
    if norm(g, over="optimizer") > 1000:
        skip()
    p = p - g


def test_a_skip_is_decided_anew_in_each_replay():
    captured, eager, on_host = (
        Wary.build()(random_tensors(SHAPES), foreach=True, capturable=capturable)
        for capturable in (True, True, False)
    )
    for each in (captured, eager, on_host):
        take_steps(each, range(1))
    assert_refused(on_host, on_host.step, "capturable=True")
    graph = captured_step(captured)
    params_of(captured)[0].grad.fill_(1000)
    graph.replay()
    assert_replays_follow(graph, captured, eager)


@optimizer
def Guarded(p, g, t, *, lr=0.125):
    assert lr * p.ndim < 1000
    p = p - lr * g


def test_asserts_on_the_device_are_not_read_in_capture():
    captured, eager = (
        Guarded.build()(
            random_tensors(SHAPES), lr=torch.tensor(0.5), foreach=True, capturable=True
        )
        for _ in range(2)
    )
    for each in (captured, eager):
        take_steps(each, range(1))
    assert_replays_follow(captured_step(captured), captured, eager)


def test_loaded_shared_numbers_need_a_step_to_reach_the_device():
    captured, eager = twins("Prodigy", capturable=True)
    saved = copy.deepcopy(captured.state_dict())
    saved["param_groups"][0]["d"] = float(saved["param_groups"][0]["d"])
    captured.load_state_dict(saved)
    assert_warned(captured)
    captured.step(), eager.step()
    assert_replays_follow(captured_step(captured), captured, eager)


def stepping_in_backward(name, **keywords):
    params = [p.requires_grad_() for p in random_tensors(SHAPES, dtype=torch.bfloat16)]
    stepped = make(name, params, foreach=True, **keywords)
    stepped.step_in_backward()

    def backward():
        sum(p.square().sum() for p in params).backward()

    backward()
    return stepped, backward


@pytest.mark.parametrize("name, keywords", COUNTING[:2], ids=str)
def test_steps_inside_a_captured_backward(name, keywords):
    assert_refused(*stepping_in_backward(name, **keywords), "capturable=True")
    (captured, backward), (eager, eager_backward) = (
        stepping_in_backward(name, capturable=True, **keywords) for _ in range(2)
    )
    with RecordedGraph().capture() as graph:
        backward()
    for _ in range(2):
        graph.replay()
        eager_backward()
    torch.testing.assert_close(snapshot(captured), snapshot(eager), rtol=0, atol=0)
