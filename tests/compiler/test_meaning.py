"""Tricky specs against values written out in plain torch. The reference is held to them too."""

import textwrap

import pytest
import torch
from torch import where

from optgen.checking.reference import Reference
from tests.compiler.helpers import load, variants
from tests.support import IMPLEMENTATIONS, random_tensors

SHAPES = [(3, 4), (3, 4), (2, 5)]
PRELUDE = """
import sympy

THIRD = 1 / 3
x, y, rate = sympy.symbols("x y rate")
slope = sympy.Lambda((x,), sympy.diff(sympy.log(1 + x**2), x))
implicit = sympy.Lambda((x, rate), sympy.solve(y - x + rate * y, y)[0])
z = sympy.Symbol("z", real=True)
huber = sympy.Piecewise((z**2 / 2, Abs(z) < 1), (Abs(z), True))
kinked = sympy.Lambda(z, sympy.diff(huber + Max(z, 0) + sqrt(z**2 + 1), z))

def shrunk(x, on, by=0.5):
    if not on:
        return x
    if norm(x) > 3:
        return x / norm(x)
    x = x * by
    return x

def crossed(a, b):
    return b, a + b

def check(lr):
    awkward = option("foreach") and is_tensor(lr)
    assert lr > 0 and not awkward

@optimizer
def Trial(p, g, t, m=State("m", init=1), v=State("v", init=2), *, lr=0.1, k=1.5, off=0.0, on=True):
"""


def shrunk(x):
    return x / x.norm() if x.norm() > 3 else x / 2


def kinked(x):
    return x.clamp(-1, 1) + (x > 0) + x / (x * x + 1).sqrt()


def thrice(x):
    return (((x / 2).cos() / 2 + 1).cos() / 2 + 2).cos()


# Each function gives the new p, m and v.
CASES = {
    "a product that is scaled only in one arm": (
        """
        q = p - 0.01 * (g @ g.T @ g)
        if t > 1:
            q = 0.5 * q
        p, m, v = q, v, m
        """,
        lambda p, g, t, m, v: ((p - 0.01 * (g @ g.T @ g)) / (2 if t > 1 else 1), v, m),
    ),
    "a swap": (
        "m, v = v + g, m; p = p - m * v",
        lambda p, g, t, m, v: (p - (v + g) * m, v + g, m),
    ),
    "a rotation through the parameter": (
        "p, m, v = m, v, p + g",
        lambda p, g, t, m, v: (m, v, p + g),
    ),
    "an old value after overwriting": (
        "old = m; m = m / 2 + g; before = p; p = p - old; v = before - old + p",
        lambda p, g, t, m, v: (p - m, m / 2 + g, p - m + (p - m)),
    ),
    "aliases": (
        "a = b = g; a += 1; m = b; v = m; m *= 2; g = g * g; p -= a * b + v + g",
        lambda p, g, t, m, v: (p - ((g + 1) * g + g + g * g), 2 * g, g),
    ),
    "a hyperparameter's power": (
        "v = Abs(g)**k; m = k**g; p = p - v**-k / 100 * lr**t",
        lambda p, g, t, m, v: (p - g.abs() ** -2.25 / 100 * 0.1**t, 1.5**g, g.abs() ** 1.5),
    ),
    "a reduction of a reduction": (
        "m = mean(g); v = norm(g - mean(g)) + mean(norm(p)); p = p - g / mean(Abs(g - norm(g - m)))",
        lambda p, g, t, m, v: (
            p - g / (g - (g - g.mean()).norm()).abs().mean(),
            g.mean() + 0 * m,
            (g - g.mean()).norm() + p.norm() + 0 * v,
        ),
    ),
    "reductions along dimensions": (
        "m = g - mean(g, dim=0); v = amax(sum(g, dim=-1), dim=-2); p = p / norm(m, dim=1) + amin(g)",
        lambda p, g, t, m, v: (
            p / (g - g.mean(0)).norm(dim=1, keepdim=True) + g.min(),
            g - g.mean(0),
            g.sum(1).max() + 0 * v,
        ),
    ),
    "a NaN in the arm not taken": (
        """
        m = sqrt(g) if g > 0 else log(-g)
        v = v * (sqrt(t - 2) if t > 2 else 1) + (g / off if off != 0 else 0)
        if norm(g) < 0:
            p = p / 0
        """,
        lambda p, g, t, m, v: (p, where(g > 0, g.sqrt(), (-g).log()), v * max(t - 2, 1) ** 0.5),
    ),
    "division by a zero scalar": (
        "m = g / off; v = Min(lr / off, 3) + g; p = p - tanh(m) + 0 * sign(off)",
        lambda p, g, t, m, v: (p - g.sign(), g * torch.inf, 3 + g),
    ),
    "what SymPy would cancel": (
        "m = (g + 1e17) - 1e17 - g; v = (g - g) / (g - g); p = p + sign(g - g)",
        lambda p, g, t, m, v: (p, -g, g * torch.nan),
    ),
    "helpers": (
        "check(lr); m, v = crossed(shrunk(g, on), shrunk(m, False)); p = p - THIRD * g",
        lambda p, g, t, m, v: (p - g / 3, m, shrunk(g) + m),
    ),
    "a choice between tuples": (
        "m, v = crossed(g, m) if t > 2 else crossed(v, lr); p = p - m",
        lambda p, g, t, m, v: (p - m, m, g + m) if t > 2 else (p - 0.1, 0.1 + 0 * m, v + 0.1),
    ),
    "derived in SymPy": (
        "m = slope(slope(g)); v = slope(v); p = implicit(p - g, lr)",
        lambda p, g, t, m, v: (
            (p - g) / 1.1,
            4 * g * (1 + g * g) / ((1 + g * g) ** 2 + 4 * g * g),
            2 * v / (1 + v * v),
        ),
    ),
    "derived from pieces": (
        "m = kinked(g); p = p - m * v",
        lambda p, g, t, m, v: (p - kinked(g) * v, kinked(g), v),
    ),
    "loops": (
        """
        for i in range(3):
            m = cos(m / 2 + i)
        copy = g
        for i in range(2 * k):
            copy = cos(copy / 2 + i)
        v = copy
        for a, b in ((1, 2), (3, 4)):
            p = p / b + a
        """,
        lambda p, g, t, m, v: ((p / 2 + 1) / 4 + 3, thrice(m), thrice(g)),
    ),
    "branches on the step and on reductions": (
        """
        if t % 2 == 1 and not off:
            m = g
        elif mean(g) > 0 or t // 2 > 5:
            m = -m
        else:
            m = 7
        v = v + (1 if 0 < g < 1 or not p > 0 else 0)
        p = p - v
        """,
        lambda p, g, t, m, v: (
            p - (v + ((0 < g) & (g < 1) | (p <= 0))),
            g if t % 2 else -m if g.mean() > 0 else 7 + 0 * m,
            v + ((0 < g) & (g < 1) | (p <= 0)),
        ),
    ),
    "a hyperparameter chosen by the step count": (
        "rate = lr if t % 2 == 0 else 1 / t; p = p - rate * m * v",
        lambda p, g, t, m, v: (p - (1 / t if t % 2 else 0.1) * m * v, m, v),
    ),
    "arms that never run": (
        """
        if on:
            if not on:
                m = m / norm(g)
        if t > 5:
            if amin(norm(g, dim=0)) > 1:
                v = v + 1
        p = p - m * v
        """,
        lambda p, g, t, m, v: (p - m * v, m, v),
    ),
}  # fmt: skip


def runs(spec, **settings):
    """The reference and every implementation, each with the same parameters of its own."""
    for name, keywords in {"reference": None, **variants(spec)}.items():
        params = random_tensors(SHAPES, dtype=torch.float64)
        groups = [{"params": params[:2]}, {"params": params[2:]}]
        if keywords is None:
            yield name, params, Reference(spec, groups, **settings)
        else:
            yield name, params, spec.build()(groups, **settings, **keywords)


def step(optimizer, params, t):
    grads = random_tensors(SHAPES, t, torch.float64)
    for p, g in zip(params, grads, strict=True):
        p.grad = g.clone()
    optimizer.step()
    assert all(torch.equal(p.grad, g) for p, g in zip(params, grads, strict=True))
    return grads


def assert_close(actual, expected, name):
    torch.testing.assert_close(
        actual,
        expected,
        rtol=1e-11,
        atol=1e-12,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


@pytest.mark.parametrize("case", CASES)
def test_equations_mean_what_plain_torch_computes(case, tmp_path):
    body, rule = CASES[case]
    spec = load(tmp_path, PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
    for name, params, optimizer in runs(spec):
        expected = [(p.clone(), 1 + 0 * p, 2 + 0 * p) for p in params]
        for t in (1, 2, 3, 4):
            grads = step(optimizer, params, t)
            expected = [
                rule(p, g, t, m, v)
                for (p, m, v), g in zip(expected, grads, strict=True)
            ]
        for p, values in zip(params, expected, strict=True):
            wanted = dict(zip("pmv", values, strict=True))
            actual = {"p": p} | {
                k: x for k, x in optimizer.state[p].items() if k != "step"
            }
            assert_close(actual, {key: wanted[key] for key in actual}, name)


def test_reductions_over_a_group_and_over_the_optimizer(tmp_path):
    text = """
        @optimizer
        def Trial(p, g, t, seen=Shared("seen")):
            seen = seen + amax(g, over="optimizer")
            p = p - seen * g / norm(g - mean(g, over="group"), over="optimizer")
    """
    for name, params, optimizer in runs(load(tmp_path, text)):
        expected, seen = [p.clone() for p in params], 0
        for t in (1, 2):
            grads = step(optimizer, params, t)
            groups = [torch.cat(grads[:2]).flatten(), grads[2].flatten()]
            seen += torch.cat(groups).max()
            spread = torch.cat([group - group.mean() for group in groups]).norm()
            expected = [
                p - seen * g / spread for p, g in zip(expected, grads, strict=True)
            ]
        assert_close(params, expected, name)


NAMES = (
    """beta S E I torch group state self β1 int real static at s stack run zero tensors
number where super float tuple Tensor Value i n M_PI NAN index count switches rule Any len
dict grads options _x __x mask tmp tl x""".split()
)


@pytest.mark.parametrize("role", ["hyperparameter", "state", "local"])
def test_any_name_is_an_ordinary_name(role, tmp_path):
    declared = {
        "hyperparameter": ["*", *(f"{name}={i}.0" for i, name in enumerate(NAMES))],
        "state": [f"{name}=State({name!r}, init={i})" for i, name in enumerate(NAMES)],
        "local": [],
    }[role]
    lines = [f"{name} = {i} + 0 * gamma" for i, name in enumerate(NAMES)] * (
        role == "local"
    )
    lines += [f"assert {name} >= 0" for name in NAMES] * (role == "hyperparameter")
    for name in NAMES:
        lines += [
            f"N = N / 2 + ({name} if gamma > 0 else {name} * mean(gamma) * lambda_)"
        ]
    head = f"@optimizer\ndef Trial({', '.join(['N, gamma, lambda_', *declared])}):\n"
    spec = load(tmp_path, head + textwrap.indent("\n".join(lines), "    "))
    for name, params, optimizer in runs(spec):
        expected = [p.clone() for p in params]
        grads = step(optimizer, params, 1)
        for i in range(len(NAMES)):
            expected = [
                p / 2 + where(g > 0, i, i * g.mean())
                for p, g in zip(expected, grads, strict=True)
            ]
        assert_close(params, expected, name)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_scalar_too_large_for_float32_acts_as_infinity(implementation, tmp_path):
    text = """
        @optimizer
        def Trial(p, g, t, *, limit=1e300):
            p = p - Min(g, limit) - Min(limit * norm(g), g) - Max(-1e39, g)
    """
    p = torch.zeros(3)
    p.grad = torch.ones(3)
    load(tmp_path, text).build()([p], implementation=implementation).step()
    assert p.tolist() == [-3, -3, -3]


def test_text_stays_text(tmp_path):
    nasty = 'a "quote", \'another\', """three""", a \\ \\n {brace} %s # \x00 é\nand a line\\'
    text = f"""
        @optimizer(paper={nasty!r}, group_constants={{{nasty!r}: {nasty!r}}})
        def Trial(p, g, t, m=State({nasty!r}), *, mode={nasty!r}, lr=1.0):
            {nasty!r}
            assert lr > 0, {nasty!r}
            assert lr < 9, f"{{exp(0 * lr)}} and {{mode}}"
            m = g if first(m) and mode == {nasty!r} else m
            p = m
    """
    spec = load(tmp_path, text)
    for name, params, optimizer in runs(spec):
        grads = step(optimizer, params, 1)
        assert_close(
            (params[0], optimizer.state[params[0]][nasty]), (grads[0], grads[0]), name
        )
    assert nasty.split("\n")[0] in spec.build().__doc__
    for lr, start in ((-1, nasty), (10, f"1.0 and {nasty}")):
        with pytest.raises(ValueError) as error:
            spec.build()(params, lr=lr)
        assert str(error.value) == f"{start} (got lr={lr})"
