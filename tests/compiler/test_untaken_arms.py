"""An arm that is not taken changes no result, whatever its shape."""

import textwrap

import pytest
import torch

from optgen.checking.reference import Reference
from tests.compiler.helpers import load, variants

HEAD = """
def either(test, a, b):
    if test:
        return a
    return b

@optimizer
def Trial(p, g, t, *, on=False, limit=1e3, rounds=2):
"""
TESTS = ["on", "t > 5", "norm(g) > limit"]
CHOICES = [
    "x = {tensor} if {test} else {taken}",
    "if not {test}:\n    x = {taken}\nelse:\n    x = {tensor}",
    "x = {tensor}\nif not {test}:\n    x = {taken}",
    "x = either({test}, {tensor}, {taken})",
]
ROW = "mean(g, dim=-1)"
USES = {
    "norm(x)": lambda x: x.norm(),
    "sum(2 * x + 1)": lambda x: (2 * x + 1).sum(),
    "sum(x > 0)": lambda x: (x > 0).sum(),
    "sum(sum(x, dim=-1))": lambda x: x.sum(),
    "sum(x, over='group') + mean(x, over='optimizer')": lambda x: x.sum() + x.mean(),
    "sum(x * g)": lambda x: (x * GRADIENT).sum(),
    "sum(x) / numel(x)": lambda x: x.mean(),
    "sum(cast(x, 'float64'))": lambda x: x.sum(),
}  # fmt: skip
GRADIENT = torch.arange(1.0, 13.0, dtype=torch.float64).view(3, 4)


def steps(tmp_path, body):
    """What each implementation, and the reference, subtracts from a weight of 0."""
    spec = load(tmp_path, HEAD + textwrap.indent(body, "    "))
    for name, keywords in {"reference": None, **variants(spec)}.items():
        p = torch.zeros(3, 4, dtype=torch.float64)
        p.grad = GRADIENT.clone()
        optimizer = (
            Reference(spec, [p]) if keywords is None else spec.build()([p], **keywords)
        )
        try:
            optimizer.step()
        except ValueError as error:
            assert not p.any()
            yield name, error
        else:
            yield name, -p


def assert_steps(tmp_path, body, expected):
    for name, step in steps(tmp_path, body):
        wanted = expected.double().expand(3, 4)
        torch.testing.assert_close(step, wanted, msg=f"{name}: {step}, not {expected}")


def test_the_norm_of_a_number_is_not_that_of_its_copies(tmp_path):
    text = """
        @optimizer
        def Trial(p, g, t, *, elementwise=False):
            scale = Abs(g) if elementwise else norm(g)
            p = p - g / norm(scale)
    """
    spec = load(tmp_path, text)
    for keywords in variants(spec).values():
        p = torch.zeros(100)
        p.grad = torch.ones(100)
        spec.build()([p], **keywords).step()
        torch.testing.assert_close(p, torch.full((100,), -0.1))


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("turn, use", list(enumerate(USES)))
def test_a_number_counts_once_though_the_other_arm_is_a_tensor(
    turn, use, test, tmp_path
):
    choice = CHOICES[(turn + TESTS.index(test)) % len(CHOICES)]
    tensor = ("g", ROW)[turn % 2]
    line = choice.format(test=test, tensor=tensor, taken="amax(g)")
    assert_steps(tmp_path, f"{line}\np = p - ({use})", USES[use](GRADIENT.max()))


@pytest.mark.parametrize("test", TESTS)
def test_the_tensor_counts_whole_where_its_arm_is_taken(test, tmp_path):
    body = f"x = 2 if {test} else g\np = p - sum(x) - sum(x, dim=0)"
    assert_steps(tmp_path, body, GRADIENT.sum() + GRADIENT.sum(0))


@pytest.mark.parametrize(
    "lines, expected",
    [
        (f"x = g if {{test}} else {ROW}\np = p - sum(x)", GRADIENT.mean(1).sum()),
        (f"x = g if {{test}} else 2\np = p - sum(x * {ROW})", 2 * GRADIENT.mean(1).sum()),
        (f"x = mean(g, dim=0) if {{test}} else {ROW}\np = p - norm(x)", GRADIENT.mean(1).norm()),
        ("x = g if {test} else 2\nfor _ in range(rounds):\n    x = x + 1\np = p - sum(x)", torch.tensor(4.0)),
    ],
    ids=["a row", "a number times a row", "a row or a column", "through a loop"],
)  # fmt: skip
@pytest.mark.parametrize("test", TESTS)
def test_other_shapes_give_their_own_value_or_a_refusal(
    test, lines, expected, tmp_path
):
    """Where tensors decide, code holds both arms in one shape, and cannot sum just one."""
    for name, step in steps(tmp_path, lines.format(test=test)):
        by_tensors = "norm" in test or "t >" in test and "capturable" in name
        if by_tensors and name != "reference":
            assert "do this operation inside each arm" in str(step), name
        else:
            torch.testing.assert_close(step, expected.double().expand(3, 4), msg=name)


def test_arms_of_two_shapes_are_fine_where_nothing_sums_them(tmp_path):
    body = f"x = g if norm(g) > limit else {ROW}\np = p - x / mean(x) - amax(x)"
    rows = GRADIENT.mean(1, keepdim=True)
    assert_steps(tmp_path, body, rows / rows.mean() + rows.max())
