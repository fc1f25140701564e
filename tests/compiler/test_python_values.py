"""Where a spec is also Python, it has Python's value, or is refused."""

import pytest
import torch

from optgen import SpecError, optimizer
from optgen.checking.reference import Reference
from optgen.specs.muon import orthogonalized
from tests.compiler.helpers import first_step, load, variants
from tests.support import IMPLEMENTATIONS, make, take_steps

ARGUMENTS = (
    "pair=(None, 2.0), floor=0.5, zero=0.0, on=True, a=None, b=None, x='u', y='u'"
)
SETTINGS = {"floor": None}
EXPRESSIONS = [
    "3 if pair[0] else 5",
    "(3 if floor else 5) + (floor is None)",
    "3 if (None if on else 2.0) else 5",
    "3 if zero is False else 5",
    "3 if on is True else 5",
    "3 if (t > 0) is not True else 5",
    "3 if a == b else 5",
    "3 if x != y else 5",
    "3 if pair[0] == a else 5",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_test_has_pythons_answer(expression, tmp_path):
    text = (
        f"@optimizer\ndef Trial(p, g, t, *, {ARGUMENTS}):\n    p = p + ({expression})"
    )
    spec = load(tmp_path, text)
    settings = SETTINGS if "floor" in expression else {}
    expected = eval(expression, eval(f"dict({ARGUMENTS}, t=1)") | settings)
    for keywords in (None, *variants(spec).values()):
        p = torch.zeros(2, dtype=torch.float64)
        p.grad = torch.ones_like(p)
        cls = spec.build() if keywords else lambda *a, **k: Reference(spec, *a, **k)
        cls([p], **settings, **keywords or {}).step()
        assert p.tolist() == [expected] * 2, keywords


def test_a_constant_loop_sets_its_variable_even_if_that_is_an_underscore(tmp_path):
    text = """
        @optimizer
        def Trial(p, g, t):
            _ = 100
            for _ in (1, 2):
                p = p + _
    """
    assert first_step(load(tmp_path, text).build()) == 3


@pytest.mark.parametrize("index", ["i", "t"])
def test_a_counted_loops_index_is_refused_after_it(index, tmp_path):
    text = f"""
        @optimizer
        def Trial(p, g, t, *, rounds=3):
            i = x = 7
            for {index} in range(rounds):
                x = x + 1
            p = p + x + {index}
    """
    with pytest.raises(SpecError, match="has no value after it"):
        load(tmp_path, text).build()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "line",
    ["total = total + lr", "total = lr", "total = total + (1 if lr > 50 else 2)"],
)
def test_groups_that_would_give_a_shared_number_two_values_are_refused(
    line, implementation, tmp_path
):
    text = f"""
        @optimizer
        def Trial(p, g, t, total=Shared("total", 1), *, lr=1.0):
            {line}
            p = p - total * g
    """
    params = [torch.zeros(2), torch.zeros(2)]
    for p in params:
        p.grad = torch.ones(2)
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 100.0}]
    stepped = load(tmp_path, text).build()(groups, implementation=implementation)
    with pytest.raises(ValueError, match=r"one 'total' .* 1\.0.* 100\.0"):
        stepped.step()
    assert not torch.cat(params).any() and stepped.param_groups[0]["total"] == 1
    stepped.param_groups[0]["lr"] = 100.0
    stepped.step()
    assert params[0].any() and torch.equal(*params)


def test_groups_may_differ_in_all_that_reaches_a_shared_number_only_through_a_sum():
    other = {"lr": 0.5, "betas": (0.5, 0.999), "weight_decay": 0.1, "eps": 1e-3}
    groups = [{"params": [torch.ones(3)]}, {"params": [torch.ones(3)], **other}]
    stepped = make("Prodigy", groups)
    take_steps(stepped, [0] * 4)
    assert stepped.param_groups[0]["d"] == stepped.param_groups[1]["d"] > 1e-6


def test_build_follows_a_helper_or_a_constant_that_is_redefined(tmp_path):
    text = """
        RATE = [1.0]
        def inner(g):
            return g
        def other(g):
            return 10 * g
        def outer(g):
            return RATE[0] * inner(g)
        @optimizer
        def Trial(p, g, t):
            p = p - outer(g)
    """
    spec = load(tmp_path, text)
    names, first = spec.source.function.__globals__, spec.build()
    assert spec.build() is first and first_step(first) == -2
    names["inner"] = names["other"]
    assert first_step(spec.build()) == -20
    names["RATE"][0] = 0.5
    assert first_step(spec.build()) == -10
    assert first_step(first) == -2


@optimizer
def Batched(p, g, t):
    p = orthogonalized(g, False, (3.4445, -4.775, 2.0315), 5, 1e-7)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_newton_schulz_gives_each_matrix_of_a_stack_its_own_norm(implementation):
    matrices = torch.randn(3, 4, 6) * torch.tensor([1e-3, 1.0, 1e3]).view(3, 1, 1)
    whole, *parts = params = [
        torch.zeros(3, 4, 6),
        *(torch.zeros(4, 6) for _ in range(3)),
    ]
    for p, grad in zip(params, [matrices, *matrices], strict=True):
        p.grad = grad
    Batched.build()(params, implementation=implementation).step()
    torch.testing.assert_close(whole, torch.stack(parts), rtol=0, atol=0)
    assert torch.linalg.svdvals(whole).min() > 0.6
