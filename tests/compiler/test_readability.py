"""Generated names and checks read as a person's would, and the checks still check."""

import ast
import math
import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from optgen.backends.checks import check_functions
from optgen.compiler import analyse
from optgen.language.printing import block_lines, statement_text
from optgen.optim._runtime.core.terms import Facts
from tests.compiler.helpers import load
from tests.support import ROOT, make, optimizer_class

MODULES = [p for p in (ROOT / "generated").rglob("*.py") if "_runtime" not in p.parts]
UNREADABLE = {
    "a name that says nothing": r"\b(condition|applies)(_\d+)? =|\b(factor|term)_\d+ =",
    "an operation as a name": r"\b(add|sub|mul|div|where|reduce|matmul)(_\d+)?: Value =",
    "a constant named after a variable": r"_(is|above|below)_step_size\b",
    "logic in calls": r"negate\((both|either)\(|violated\((both|either|negate)\(",
    "a helper for a Python bool": r"(both|either|negate)\((truth\(|\"\w+\" in at)",
    "a number run into a name": r"\b(value\d+|__\d+|refined\d+)\b",
    "a part of a guard as a name": r"_part(_\d+)? =",
    "a line that the spec does not have": r"= value(\[\d\]|\n +[a-z_]+, )|, \w+ = value\n",
    "a decomposition with no name": r"\bfactors(_\d+)?: Value =",
    "a guard of nested choices": r"\n +\(\n +\(\n +\(\n",
    "a shape that says nothing": r"\b(value|factors|choice|shape)(_\d+)? = .*\.(check|unless)\(",
}


@pytest.mark.parametrize("fault", UNREADABLE)
def test_the_catalogue_is_free_of(fault):
    assert len(MODULES) > 30
    found = [
        (path.name, match[0])
        for path in MODULES
        for match in re.finditer(UNREADABLE[fault], path.read_text(encoding="utf-8"))
    ]
    assert not found


def test_no_message_shows_a_value_twice():
    messages = [
        [ast.unparse(p.value) for p in node.values if isinstance(p, ast.FormattedValue)]
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.JoinedStr)
    ]
    assert len(messages) > 100
    assert [fields for fields in messages if len(set(fields)) < len(fields)] == []


def test_no_switch_is_listed_twice():
    lists = [
        list(map(ast.unparse, node.value.elts))
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Assign)
        and ast.unparse(node.targets[0]) == "self.switches"
    ]
    assert len(lists) > 30
    assert [each for each in lists if len(set(each)) < len(each)] == []


HELPERS = """
    from optgen import qr

    def halves(x):
        q, _ = qr(x)
        return q, x / 2

    def swapped(x, y):
        return y, x

    @optimizer
    def Trial(p, g, t, *, lr=1.0):
        a, b = halves(g)
        c, d = halves(b)
        a, d = swapped(a, d)
        p = p - lr * (a + 2 * c + 3 * d)
"""


def test_helpers_and_unpacking_show_as_they_were_written(tmp_path):
    body = analyse(load(tmp_path, HELPERS)).program.body
    assert block_lines(body)[:8] == [
        "q, _ = qr(g)",
        "halves_1 = g / 2",
        "a = q",
        "b = halves_1",
        "q_2, _ = qr(b)",
        "halves_2_1 = b / 2",
        "c = q_2",
        "d = halves_2_1",
    ]
    assert statement_text(body[1]) == "q = qr(g)[0]"


def test_a_helper_that_returns_its_arguments_swaps_them(tmp_path):
    p = torch.zeros(2, 2)
    p.grad = g = torch.tensor([[1.0, 2.0], [3.0, 5.0]])
    expected = -(g / 4 + 5 * torch.linalg.qr(g).Q)
    load(tmp_path, HELPERS).build()([p], implementation="single").step()
    torch.testing.assert_close(p, expected)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"lr": -1}, "Invalid learning rate: -1"),
        ({"lr": math.nan}, "Invalid learning rate: nan"),
        ({"lr": torch.tensor(-1.0)}, "Invalid learning rate: -1.0"),
        ({"betas": (0.9, 1.0)}, "Invalid beta parameter at index 1: 1.0"),
        (
            {"lr": torch.empty((), device="meta"), "eps": -1},
            "Invalid epsilon value: -1",
        ),
    ],
)
def test_messages_are_torchs_own(keywords, message):
    with pytest.raises(ValueError) as error:
        make("AdamW", [torch.zeros(2)], **keywords)
    assert str(error.value) == message


TESTS = """
    @optimizer
    def Trial(p, g, t, *, a=1.0, b=2.0, c=None):
        assert 0 <= a < 5 and not a > 4
        assert a / b < 9 or b == 0
        assert b > 1 if a > 2 else b < 3
        if a > 3:
            assert c is not None and c > 0
        p = p - a * b * (1 if c is None else c) * g
"""


def test_checks_use_pythons_own_operators(tmp_path):
    ((_, _, source),) = check_functions(analyse(load(tmp_path, TESTS)), "_trial")
    assert "    a = group['a']\n" in source
    assert "if not (0.0 <= a < 5.0 and " in source
    assert "violated" not in source


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_checks_agree_with_python(tmp_path, kind):
    cls = load(tmp_path, TESTS).build()
    for a in (-1.0, 0.0, 2.5, 3.5, 4.5, math.nan):
        for b in (0.0, 0.1, 2.0, 4.0):
            for c in (None, -1.0, 1.0):
                holds = 0 <= a <= 4 and (b == 0 or a / b < 9)
                holds &= b > 1 if a > 2 else b < 3
                holds &= not a > 3 or c == 1
                group = {"a": kind(a), "b": kind(b), "c": c and kind(c)}
                try:
                    cls([torch.zeros(1)], **group)
                except ValueError:
                    assert not holds, group
                else:
                    assert holds, group


def test_a_tensor_that_holds_no_value_fails_no_check(tmp_path):
    cls = load(tmp_path, TESTS).build()
    for unknown in (
        torch.empty((), device="meta"),
        FakeTensorMode().from_tensor(torch.ones(())),
    ):
        cls([torch.zeros(1)], a=unknown, b=2.0, c=None)
        cls([torch.zeros(1)], a=1.0, b=unknown, c=unknown)
        with pytest.raises(ValueError, match="got a=-1.0"):
            cls([torch.zeros(1)], a=-1.0, b=unknown, c=None)


def test_a_check_at_a_step_reads_no_tensor_where_the_gradient_decides():
    class Unread(torch.Tensor):
        def __bool__(self):
            raise AssertionError("read")

    rule, decay = optimizer_class("Adagrad").rule, torch.ones(()).as_subclass(Unread)
    rule.check_step({"weight_decay": decay}, Facts(sparse=False))
    with pytest.raises(RuntimeError, match="not compatible with sparse"):
        rule.check_step({"weight_decay": torch.ones(())}, Facts(sparse=True))
