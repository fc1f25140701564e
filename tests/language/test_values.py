"""What the words mean, against the same written by hand in torch."""

import pytest
import torch

from optgen import State, argsort, optimizer, take
from optgen.checking.reference import Reference
from optgen.compiler import IMPLEMENTATIONS, build_plain_class
from tests.compiler.helpers import load
from tests.language.specs import TABLE
from tests.language.support import OWN, assert_identical, contents, started
from tests.support import params_of, random_tensors, set_gradients


def one_step(spec, g, **keywords):
    """From zeros: in the reference, in two implementations and in plain code."""
    for make in (
        lambda p: Reference(spec, p, **keywords),
        lambda p: spec.build()(p, implementation="single", **keywords),
        lambda p: spec.build()(p, implementation="foreach", **keywords),
        lambda p: build_plain_class(spec, ["foreach"])(p, **keywords),
    ):
        params = [torch.zeros_like(g), torch.zeros_like(g)]
        for p in params:
            p.grad = g
        make(params).step()
        yield params[1]


def definite(g):
    return g @ g.mT + torch.eye(g.shape[-1])


def block_means(g):
    return torch.nn.functional.pad(g, (0, 1, 0, 1)).view(2, 3, 4, 2).mean((1, 3))


# fmt: off
MEANINGS = [
    ("a, b = split(g, (1, 2), 1); p = concat((b, 2 * a), 1)", (2, 3, 4), lambda g: torch.cat([g[:, 1:], 2 * g[:, :1]], 1)),
    ("a, b, c = split(g, 2); p = concat([c, a, b])", (5,), lambda g: g.roll(1)),
    ("p = concat((split(g, 3, -1)[-1], leading(g, 3)), -1)", (2, 5), lambda g: g.roll(2, -1)),
    ("a, b = split(reshape(g, (6, 4)), 3, 0); p = reshape(concat((b, a), 0), shape(p))", (2, 3, 4), lambda g: g.flip(0)),
    ("p = reshape(permute(g, (2, 0, -2)), shape(p))", (2, 3, 4), lambda g: g.permute(2, 0, 1).reshape(2, 3, 4)),
    ("B = blocks(g, (3, 2)); p = unblocks(0 * B + mean(B, dim=(-2, -1)), shape(p))", (5, 7), lambda g: torch.kron(block_means(g), torch.ones(3, 2))[:5, :7]),
    ("p = unblocks(blocks(g, 2).T, shape(p))", (3, 2, 2), lambda g: g.mT),
    ("U = unfold(g, 1); p = fold(U @ U.T @ U, 1, shape(p))", (2, 3, 4), lambda g: torch.einsum("aib,ajb,cjd->cid", g, g, g)),
    ("p = triu(g) + 2 * triu(g, 2) + trace(g) + diag(diag(g)) + diag(g)", (4, 4), lambda g: g.triu() + 2 * g.triu(2) + g.trace() + g.diag().diag() + g.diag()),
    ("p = cholesky(g @ g.T + eye(3))", (2, 3, 3), lambda g: torch.linalg.cholesky(definite(g))),
    ("p = solve(g, g.T) + solve(g, g.T, triangular='lower') + solve(triu(g), g.T, triangular=True)", (3, 3), lambda g: (g.inverse() + g.tril().inverse() + g.triu().inverse()) @ g.T),
    ("p = solve(g.T @ g + eye(4), g)", (4,), lambda g: torch.linalg.solve(g.outer(g) + torch.eye(4), g)),
    ("p = cholesky(-g @ g.T) if isfinite(sum(solve(0 * g, g))) else 7 + cholesky(-g @ g.T)", (2, 2), lambda g: g * torch.nan),
    ("p = take(g, argsort(sum(g, dim=-1).T), dim=-2)", (4, 3), lambda g: g[g.sum(1).argsort()]),
    ("order = leading(argsort(g), 2); p = put(g, order, 3 * take(g, order))", (5,), lambda g: torch.where(g <= g.sort().values[1], 3 * g, g)),
    ("p = 1 if isfinite(log(g)) else 2", (9,), lambda g: 2.0 - (g > 0).double()),
    ("p = g; p = 2 * p; p = p + 5 * old(p) + 1", (3,), lambda g: 2 * g + 1),
]
# fmt: on


@pytest.mark.parametrize(
    "body, shape, expected", MEANINGS, ids=[x[0] for x in MEANINGS]
)
def test_meanings(tmp_path, body, shape, expected):
    spec = load(tmp_path, f"@optimizer\ndef Trial(p, g, t):\n    {body}\n")
    (g,) = random_tensors([shape], dtype=torch.float64)
    for p in one_step(spec, g):
        torch.testing.assert_close(p, expected(g), equal_nan=True)


@pytest.mark.parametrize("table", [(), [[2.0, 1.0]], (*TABLE, *TABLE)])
def test_a_table_may_have_any_length(table):
    (g,) = random_tensors([(3, 4)], dtype=torch.float64)
    x = g / (g.norm() + 1e-7)
    for a, b in table:
        x = a * x + b * x @ x.T @ x
    for a, b in (*TABLE, TABLE[-1]):
        x = a * x + b * x**3
    for p in one_step(OWN["Tabled"], g, coefficients=table):
        torch.testing.assert_close(p, -0.1 * x)


@pytest.mark.parametrize("default", ["", "=None", "=()", "=((1.0, 2.0),)"])
def test_each_row_of_a_table_is_checked_whatever_the_default(tmp_path, default):
    text = f"""
    @optimizer
    def Trial(p, g, t, *, table{default}):
        for a, b in table:
            g = a * g + b
        p = g
    """
    spec, good = load(tmp_path, text), [[2, 3.0]]
    for cls in (spec.build(), build_plain_class(spec, ["single"])):
        optimizer = cls([p := torch.zeros(1)], table=good, implementation="single")
        for row in ((1.0,), (1.0, 2.0, 3.0), 1.0, (1.0, "2")):
            with pytest.raises((TypeError, ValueError), match=r"table\[1\]"):
                cls([p], table=[*good, row])
            with pytest.raises((TypeError, ValueError), match=r"table\[0\]"):
                optimizer.add_param_group({"params": [p + 1], "table": [row]})
        p.grad = torch.ones(1)
        optimizer.step()
        assert p.item() == 5 and len(optimizer.param_groups) == 1


def test_a_short_row_and_an_index_beyond_a_table_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"coefficients\[1\] must be 2 values"):
        started("Tabled", coefficients=[(1, 2), (3,)])
    text = """
    @optimizer
    def Trial(p, g, t, *, rounds=2, factors=(1.0, 2.0, 3.0)):
        for i in range(rounds):
            g = g * factors[i + 1]
        p = g
    """
    spec = load(tmp_path, text)
    assert [p.item() for p in one_step(spec, torch.ones(1).double())] == [6] * 4
    with pytest.raises(ValueError, match="within its table"):
        spec.build()([torch.ones(1)], rounds=3)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sm3_keeps_a_part_for_each_dimension(implementation):
    optimizer = started("SM3", [(2, 3, 4)], implementation=implementation)
    (p,) = params_of(optimizer)
    expected, cover = p.clone(), [torch.zeros(n).double() for n in p.shape]
    for seed in range(3):
        set_gradients(optimizer, seed)
        optimizer.step()
        v = (
            cover[0][:, None, None].minimum(cover[1][:, None]).minimum(cover[2])
            + p.grad**2
        )
        cover = [v.amax((1, 2)), v.amax((0, 2)), v.amax((0, 1))]
        expected -= 0.1 * p.grad / v.sqrt()
    torch.testing.assert_close(p, expected)
    parts = {key: x.flatten() for key, x in optimizer.state[p].items() if key != "step"}
    torch.testing.assert_close(parts, {f"cover_{i}": x for i, x in enumerate(cover)})
    with pytest.raises(ValueError, match=r"ndim\(p\) <= 5"):
        type(optimizer)([torch.zeros([1] * 6)])


@pytest.mark.parametrize(
    "body, message",
    [
        (
            "a, b = split(g, 1); p = a + b",
            r"`split` has no value for \(3, 4\): there are 3 parts",
        ),
        ("a, b = split(g, (1, 1)); p = a + b", "`split` has no value"),
        ("p = concat((g, g.T))", r"`concat` has no value for \(3, 4\) and \(4, 3\)"),
        ("p = cholesky(g)", "`cholesky` has no value"),
        ("p = solve(g, g)", "needs a square matrix"),
        ("p = unblocks(blocks(g, 2), (9, 9))", "25 blocks"),
        ("p = blocks(g, 0)", "at least one row"),
        ("p = permute(g, (0, 2, 1))", "`permute` has no value"),
        ("p = randn((2, 2))", "does not broadcast"),
    ],
)
def test_shapes_that_do_not_fit_change_nothing(tmp_path, body, message):
    spec = load(
        tmp_path,
        f"@optimizer\ndef Trial(p, g, t):\n    p = p + 1; {body}; p = p + old(p)\n",
    )
    optimizer = spec.build()(random_tensors([(3, 4)]), implementation="single")
    set_gradients(optimizer, 0)
    before = contents(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_identical(contents(optimizer), before)


@pytest.mark.parametrize(
    "body, message",
    [
        ("p = p + T[t + 1]", "within its table"),
        ("for i in range(n): g = g * T[i % 4]", "within its table"),
        ("for i in range(n - 2): g = g * T[i + t - 1]", "within its table"),
        (
            "for i in range(n): g = g * ((1, 2), (3, 4))[Min(i, 1)][i]",
            "within its table",
        ),
        (
            "a, b = split(g, 1, 1); g = concat((b, a), 1)",
            "a dimension, 1, that its tensor lacks",
        ),
    ],
)
def test_an_index_or_a_dimension_that_is_not_there_stops_the_step(
    tmp_path, body, message
):
    text = f"T = (1, 2, 3)\n@optimizer\ndef Trial(p, g, t, *, n=5):\n    {body}\n    p = p + n * g\n"
    spec = load(tmp_path, text)
    for cls in (spec.build(), build_plain_class(spec, ["foreach"])):
        params, before = (random_tensors([(2,), (2,)]) for _ in range(2))
        with pytest.raises((ValueError, RuntimeError), match=message):
            optimizer = cls(params, implementation="foreach")
            for seed in range(2):
                before = [p.clone() for p in params]
                set_gradients(optimizer, seed)
                optimizer.step()
        assert all(map(torch.equal, params, before))


def test_a_computed_dim_from_the_front_needs_the_parameters_rank(tmp_path):
    text = """
    @optimizer
    def Trial(p, g, t, *, k=0):
        x = reshape(g, (2, 2, 6))
        p = reshape(x - mean(x, dim=k), shape(p))
    """
    spec, (g,) = load(tmp_path, text), random_tensors([(4, 6)], dtype=torch.float64)
    for p in one_step(spec, g, k=-3):
        torch.testing.assert_close(p, g - g.view(2, 2, 6).mean(0).repeat(2, 1))
    with pytest.raises(ValueError, match="from the end"):
        spec.build()([g])


def test_declarations_may_call_helpers_and_come_from_a_function(tmp_path):
    text = """
    def sides(p):
        rows = shape(p)[0]
        if rows > numel(p) // rows:
            return numel(p) // rows, rows
        return rows, numel(p) // rows

    def factor(key, side):
        return State(key, shape=lambda p: (sides(p)[side], sides(p)[side]))

    def start(p, scale, power=2):
        short, _ = sides(p)
        return scale * short**power

    @optimizer
    def Trial(p, g, t, a=factor("a", 0), b=factor("b", 1), m=State("m", init=start), *, scale=0.5):
        a, b, m = a, b, m
        p = m + sum(a) + sum(b)
    """
    optimizer = load(tmp_path, text).build()(random_tensors([(5, 3)]))
    set_gradients(optimizer, 0)
    optimizer.step()
    (entry,) = optimizer.state.values()
    assert (entry["a"].shape, entry["b"].shape) == ((3, 3), (5, 5))
    assert params_of(optimizer)[0].unique().tolist() == [4.5]


def test_a_star_import_leaves_a_files_own_names_their_meaning(tmp_path):
    names = {}
    exec("from sympy import solve, eye\nfrom optgen import *", names)
    modules = [
        names[name].__module__.partition(".")[0] for name in ("solve", "eye", "trace")
    ]
    assert modules == ["sympy", "optgen", "optgen"]


@optimizer
def Reordered(p, g, t, order=State("order"), *, lr=1.0):
    if t == 1:
        order = argsort(g)
    p = p - lr * take(g, order)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_state_of_indices_is_never_narrowed(state_dtype):
    p = torch.zeros(5000)
    p.grad = torch.randn(5000)
    stepped = Reordered.build()([p], state_dtype=state_dtype)
    stepped.step()
    stepped.step()
    assert torch.equal(p, -2 * p.grad.sort().values)
