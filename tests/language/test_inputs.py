"""Further inputs of a step."""

import sys

import pytest
import torch

from optgen import optim
from optgen.compiler import IMPLEMENTATIONS, build_plain_class
from tests.compiler.helpers import load
from tests.language.support import OWN, assert_identical, contents, started, take_steps
from tests.support import params_of, random_tensors, set_gradients

each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def by_hand(params, hessians):
    pairs = zip(params, hessians, strict=True)
    return [p - 0.1 * p.grad / (0.9 + 0.1 * h.double().abs() + 0.1) for p, h in pairs]


@each_implementation
@pytest.mark.parametrize(
    "form",
    [
        lambda p: p.cos(),
        lambda p: p.cos().float(),
        lambda p: p.cos().t().contiguous().t(),
        lambda p: p.new_full((), 2.0).expand_as(p),
        lambda p: p.cos().requires_grad_(),
        lambda p: p.grad,
        lambda p: p,
    ],
)
def test_any_dense_tensor_will_do_and_is_left_as_it_is(implementation, form):
    optimizer = started("Curved", implementation=implementation)
    set_gradients(optimizer, 0)
    params = params_of(optimizer)
    hessians = list(map(form, params))
    expected, versions = by_hand(params, hessians), [x._version for x in hessians]
    optimizer.step(hessian=iter(hessians))
    torch.testing.assert_close(params, expected)
    assert hessians[0] is params[0] or versions == [x._version for x in hessians]
    assert all(entry.keys() == {"step", "v"} for entry in optimizer.state.values())
    assert "<hessian>" not in optimizer.param_groups[0]


@each_implementation
def test_a_dict_may_leave_out_a_group_and_parameters_with_no_gradient(implementation):
    a, b, idle = random_tensors([(3,), (4,), (2,)], dtype=torch.float64)
    groups = [{"params": [idle, a]}, {"params": [b]}]
    optimizer = OWN["Curved"].build()(groups, implementation=implementation)
    a.grad, b.grad = a.sin(), b.sin()
    expected = by_hand([a, b], [a.cos(), torch.ones(4)])
    optimizer.step(hessian={a: a.cos()})
    torch.testing.assert_close([a, b], expected)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({}, "reads `loss`"),
        ({"loss": 1.0}, "reads `other`"),
        ({"loss": torch.ones(2)}, "must be one number"),
        ({"loss": "1"}, "must be one number"),
        ({"loss": 1, "other": [torch.ones(3, 4)]}, "2 parameters, but `other` has 1"),
        ({"loss": 1, "other": [torch.ones(3, 4), None]}, "None for parameter 1"),
        ({"loss": 1, "other": [torch.ones(3, 4), torch.ones(1)]}, r"shape \(1,\)"),
        ({"loss": 1, "other": [torch.ones(3, 4), torch.ones(5).long()]}, "int64"),
        ({"loss": 1, "other": [torch.ones(3, 4), torch.ones(5).to_sparse()]}, "dense"),
        ({"loss": 1, "other": torch.ones(2)}, "takes a list"),
        ({"loss": 1, "other": {"weight": torch.ones(5)}}, "parameters themselves"),
        ({"lose": 1}, "lose"),
    ],
)
def test_a_missing_or_bad_input_changes_nothing(inputs, message):
    optimizer = take_steps(started("Polyak"), range(1))
    before = contents(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(**inputs)
    assert_identical(contents(optimizer), before)


@pytest.mark.parametrize(
    "body",
    [
        "if not given(h):\n        skip()\n    p = p + h",
        "if norm(g) > 0 and given(h):\n        p = p + h",
        "p = p + h if given(h) and norm(h) > 0 else p",
        "x = 0 * g\n    for _ in range(n):\n        if given(h):\n            x = x + h\n    p = p + x",
    ],
)
def test_each_way_to_guard_an_input_lets_it_be_left_out(tmp_path, body):
    head = f"@optimizer\ndef Trial(p, g, t, h=Input('h'), *, n=1):\n    {body}\n"
    spec = load(tmp_path, head)
    ways = [(spec.build(), name) for name in IMPLEMENTATIONS]
    for cls, implementation in [*ways, (build_plain_class(spec), "single")]:
        p = torch.zeros(2)
        p.grad, optimizer = torch.ones(2), cls([p], implementation=implementation)
        optimizer.step()
        optimizer.step(h=[torch.full((2,), 3.0)])
        assert p.tolist() == [3, 3]


def test_plain_code_too_refuses_a_missing_input_first():
    optimizer = build_plain_class(OWN["Polyak"])(random_tensors([(3,)]))
    set_gradients(optimizer, 0)
    optimizer.step(lambda: torch.tensor(1.0))
    before = contents(optimizer)
    with pytest.raises(RuntimeError, match="reads `other`"):
        optimizer.step(loss=1.0)
    assert_identical(contents(optimizer), before)


def test_a_closures_result_is_the_loss_unless_one_is_given():
    runs = [started("Polyak") for _ in range(3)]
    for optimizer in runs:
        set_gradients(optimizer, 0)
    loss = torch.tensor(0.25, requires_grad=True)
    runs[0].step(loss=0.25)
    assert runs[1].step(lambda: loss) is loss
    runs[2].step(lambda: 7.0, loss=loss)
    for optimizer in runs[1:]:
        assert_identical(contents(optimizer), contents(runs[0]))


def test_combined_hands_each_member_its_own_inputs():
    def members():
        return [
            started("Curved"),
            optim.SGD(random_tensors([(2,)])),
            started("Polyak", every=1),
        ]

    apart, combined = members(), optim.Combined(*members())
    set_gradients(combined, 0)
    for p, q in zip(params_of(combined), sum(map(params_of, apart), []), strict=True):
        q.grad = p.grad
    given = [p.cos() for p in params_of(combined)]
    with pytest.raises(ValueError, match="reads `other`"):
        combined.step(lambda: 0.5, hessian=given)
    with pytest.raises(TypeError, match="has an input 'hesian'"):
        combined.step(hesian=given)
    assert not combined.state
    combined.step(lambda: 0.5, hessian=given, other=given)
    apart[0].step(hessian=given[:2])
    apart[1].step()
    apart[2].step(loss=0.5, other=given[3:])
    assert_identical(params_of(combined), sum(map(params_of, apart), []))


def test_inspect_and_the_functional_form_take_them_and_backward_steps_do_not():
    optimizer = started("Curved")
    set_gradients(optimizer, 0)
    params = params_of(optimizer)
    hessians = [p.cos() for p in params]
    expected = by_hand(params, hessians)
    torch.testing.assert_close(
        optimizer.inspect(params[1], hessian=hessians)["p"], expected[1]
    )
    module = sys.modules[type(optimizer).rule.trace.__module__]
    module.curved(params, [p.grad for p in params], [], [], hessian=hessians)
    torch.testing.assert_close(params, expected)
    with pytest.raises(ValueError, match="takes inputs"):
        optimizer.step_in_backward()
