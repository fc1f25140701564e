"""Shapes that do not fit are found before any tensor changes."""

import copy
import textwrap

import pytest
import torch

from optgen.compiler import module_source
from tests.compiler.helpers import load, variants
from tests.support import SPECS

HEAD = """
@optimizer
def Trial(p, g, t, m=State("m"), L=State("L"{shape}), *, on=True, rounds=2):
    m = m + g
    p = p - m
"""
SQUARE = ", shape=lambda p: (3, 3)"
MISFITS = [
    ("", "L = L + g @ g.T", "L = L + g @ g.T", "(3, 3)", "(3, 4)"),
    ("", "L = g @ g", "L = g @ g", "(3, 4) and (3, 4)", "matrix product"),
    ("", "x = g.T @ g\nL = L + x", "L = L + x", "(4, 4)", "(3, 4)"),
    ("", "L = reshape(g, (5, -1))", "reshape(g, (5, -1))", "(3, 4)", "(5, -1)"),
    ("", "_, L = eigh(g)", "eigh(g)", "(3, 4)", "not square"),
    ("", "u, s, v = svd(g)\nL = u @ v", "L = u @ v", "(3, 3)", "(4, 3)"),
    ("", "L = L + norm(g.T + mean(g, dim=0))", "L = L + norm(", "(4, 3)", "(1, 4)"),
    ("", "L = take(leading(g, 2), argsort(g))", "L = take(", "(3, 2)", "(3, 4)"),
    ("", "if norm(g @ g) > 1:\n    L = g", "if norm(g @ g) > 1", "(3, 4)", "product"),
    ("", "x = g\nfor _ in range(rounds):\n    x = x.T @ g\nL = x", "x = x.T @ g", "(4, 4)", "(3, 4)"),
    (', shape="row"', "L = g**2", "L = g**2", "(3, 4)", "(3, 1)"),
    (', shape="row"', "L = L + mean(g, dim=-2)", "L = L + mean(", "(3, 4)", "(3, 1)"),
    (SQUARE, "L = g.T @ g", "L = g.T @ g", "(4, 4)", "(3, 3)"),
    (SQUARE + ", init=lambda: eye(2)", "L = g @ g.T + L", "'L'", "(2, 2)", "(3, 3)"),
    (", init=lambda g: g @ g", "L = L + g", "'L'", "3x4 and 3x4"),
    (", init=lambda g: g.T", "L = L + g", "'L'", "(4, 3)", "(3, 4)"),
]  # fmt: skip


def trial(tmp_path, shape, body):
    return load(tmp_path, HEAD.format(shape=shape) + textwrap.indent(body, "    "))


def stepping(spec, keywords, shapes=((3, 4),), **settings):
    params = [torch.ones(shape) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    return params, spec.build()(params, **keywords, **settings)


@pytest.mark.parametrize("case", MISFITS, ids=[case[1] for case in MISFITS])
def test_a_misfit_names_the_equation_and_both_shapes(case, tmp_path):
    shape, body, *words = case
    spec = trial(tmp_path, shape, body)
    for keywords in variants(spec).values():
        (p,), optimizer = stepping(spec, keywords)
        with pytest.raises(ValueError, match="shapes do not fit") as error:
            optimizer.step()
        assert all(word in str(error.value) for word in words), error.value
        assert (p == 1).all() and not optimizer.state


def test_a_parameter_that_fits_is_not_stepped_before_one_that_does_not(tmp_path):
    spec = trial(tmp_path, "", "L = L + g @ g.T")
    for keywords in variants(spec).values():
        params, optimizer = stepping(spec, keywords, [(3, 3), (3, 4)])
        with pytest.raises(ValueError, match="shapes do not fit"):
            optimizer.step()
        assert all((p == 1).all() for p in params) and not optimizer.state


@pytest.mark.parametrize("implementation", ["single", "foreach", "fused", "native"])
def test_an_arm_is_checked_at_the_step_that_takes_it(implementation, tmp_path):
    spec = trial(tmp_path, "", "if on and t > 2:\n    L = g @ g")
    (p,), optimizer = stepping(spec, {"implementation": implementation})
    optimizer.step()
    optimizer.step()
    before = copy.deepcopy((p, optimizer.state[p]))
    with pytest.raises(ValueError, match="L = g @ g"):
        optimizer.step()
    torch.testing.assert_close((p, optimizer.state[p]), before, rtol=0, atol=0)
    optimizer.param_groups[0]["on"] = False
    optimizer.step()
    assert optimizer.state[p]["step"] == 3


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "CAME"])
def test_a_spec_whose_shapes_always_fit_carries_no_check(name):
    assert "check_shapes" not in module_source([SPECS[name]], "trial")
