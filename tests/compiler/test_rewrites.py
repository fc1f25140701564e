"""SymPy proves that each rewrite, and the regrouping of products, keeps a term's value."""

import itertools
import operator

import pytest
import sympy

from optgen.ir.build import elementwise, where
from optgen.ir.nodes import ONE, Kind, make
from optgen.ir.rewrites import REWRITES, without_division, without_select
from optgen.ir.simplify import gather_scalars
from optgen.ir.statements import Let

MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "step": lambda: sympy.Symbol("t"),
    "square": lambda a: a**2,
    "matmul": sympy.Function("matmul"),
    "lerp": lambda a, b, w: a + w * (b - a),
    "add_scaled": lambda a, b, s: a + s * b,
    "addcmul": lambda a, b, c, s: a + s * b * c,
    "addcdiv": lambda a, b, c, s: a + s * b / c,
    "addmm": lambda a, b, c, r, s: r * a + s * sympy.Function("matmul")(b, c),
}


def meaning(node):
    if node.op == "const":
        return sympy.Rational(node.attr)
    if node.op == "var":
        return sympy.Symbol(node.attr[0])
    return MEANINGS[node.op](*map(meaning, node.args))


def variables(names, kind):
    return [make("var", attr=(name, 0), kind=kind) for name in names]


def sums():
    """Each sum and difference of two terms of the forms that the rewrites look for."""
    (w,) = variables("w", Kind.HOST)
    scales = [ONE, w, elementwise("sub", ONE, w)]
    for kind in (Kind.PARAM, Kind.SHAPED):
        a, b = variables("ab", kind)
        terms = [a, b, elementwise("square", b), make("matmul", a, b, kind=Kind.SHAPED)]
        terms += [
            elementwise(op, *pair)
            for op in ("sub", "mul", "div")
            for pair in ((a, b), (b, a))
        ]
        scaled = [
            elementwise("mul", scale, term)
            for scale in scales
            for term in terms
            if term.kind is kind
        ]
        for op, left, right in itertools.product(("add", "sub"), scaled, scaled):
            yield elementwise(op, left, right)


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.__name__)
def test_a_rewrite_keeps_the_value_wherever_it_fits(rewrite):
    pairs = [(node, result) for node in sums() if (result := rewrite(node))]
    assert {result.op for _, result in pairs} == {rewrite.__name__}
    for node, result in pairs:
        assert sympy.expand(meaning(node) - meaning(result)) == 0, node


def test_gathering_scalars_keeps_a_product():
    a, b = variables("ab", Kind.PARAM)
    factors = [
        a,
        b,
        elementwise("neg", a),
        *variables("w", Kind.HOST),
        *variables("n", Kind.SCALAR),
        ONE,
    ]
    operations = ("mul", "div")
    for outer, inner, x, y, z in itertools.product(
        operations, operations, *[factors] * 3
    ):
        part = elementwise(inner, y, z)
        for node in (elementwise(outer, x, part), elementwise(outer, part, x)):
            if node.kind is Kind.PARAM:
                (let,) = gather_scalars((Let(a, node),))
                assert meaning(let.value) == meaning(node), node


@pytest.mark.parametrize("holds", [True, False])
def test_a_select_between_a_value_and_its_multiple_becomes_a_product(holds):
    (s, c), (x,) = variables("sc", Kind.HOST), variables("x", Kind.PARAM)
    select = where(elementwise("ne", c, ONE), elementwise("mul", s, x), x)
    factor, value = without_select(select).args
    arm = 1 if holds else 2
    assert factor.args[0] is select.args[0]
    assert meaning(factor.args[arm]) * meaning(value) == meaning(select.args[arm])
    other = where(select.args[0], elementwise("add", s, x), x)
    assert without_select(other) is other


def test_only_a_division_by_a_power_of_the_step_becomes_a_product():
    (b,), (x,) = variables("b", Kind.HOST), variables("x", Kind.PARAM)
    correction = elementwise("sub", ONE, elementwise("pow", b, make("step")))
    quotient = elementwise("div", x, correction)
    assert without_division(quotient).op == "mul"
    assert meaning(without_division(quotient)) == meaning(quotient)
    assert without_division(by_number := elementwise("div", x, b)) is by_number
