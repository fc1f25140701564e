"""Where `inspect` says that a NaN or an infinity arose."""

from math import inf, isnan, nan
from unittest import mock

import pytest
import torch

from optgen import optim
from optgen.optim._runtime.extras import dry_run
from optgen.specs import SGD, clip_global_norm, skip_nonfinite
from tests.compiler.helpers import load
from tests.support import make, params_of, random_tensors, take_steps


def named(count=3, dtype=torch.float32, shape=(4,)):
    params = [torch.ones(shape, dtype=dtype) for _ in range(count)]
    for p in params:
        p.grad = torch.ones_like(p)
    return list(zip("abcdef", params, strict=False))


def sources(table):
    return {row.name: str(row.nonfinite) for row in table.sources}


def test_a_cause_is_named_before_its_effects():
    optimizer = optim.AdamW(named(4), implementation="single")
    optimizer.step()
    a, b, c, d = params_of(optimizer)
    assert not optimizer.inspect().sources
    a.grad[1] = 1e30
    assert sources(optimizer.inspect()) == {
        "a": "inf in `v = beta2 * v + (1 - beta2) * g**2`"
    }
    b.grad[0] = c.grad[0] = d.grad[0] = -inf
    assert sources(optimizer.inspect()) == dict.fromkeys("bcd", "inf in the gradient")
    optimizer.state[c]["exp_avg"][3] = nan
    assert sources(optimizer.inspect()) == {
        "c": "NaN in the state `exp_avg`, before the step"
    }
    d[0], d.grad = nan, None
    assert sources(optimizer.inspect()) == {"d": "NaN in the weights, before the step"}
    optimizer.param_groups[0]["lr"] = nan
    assert sources(optimizer.inspect()) == dict.fromkeys(
        "abc", "NaN in the hyperparameter `lr`"
    )


@pytest.mark.parametrize(
    "name, bad, kind",
    [
        ("Prodigy", nan, "gradient"),
        ("MoMo", inf, "gradient"),
        ("Lamb", 1e30, "equation"),
    ],
)
def test_a_sum_does_not_hide_its_source(name, bad, kind):
    optimizer = make(name, named(), implementation="single")
    take_steps(optimizer, range(2))
    params_of(optimizer)[1].grad[:] = bad
    table = optimizer.inspect(**{"loss": 1.0} if name == "MoMo" else {})
    assert [row.nonfinite.kind for row in table.rows] == ["sum", kind, "sum"]
    assert list(sources(table)) == ["b"]


def test_a_sum_that_overflows_by_itself_is_the_source():
    optimizer = optim.Lamb(named(dtype=torch.float64, shape=(1,)))
    for p in params_of(optimizer):
        p.grad[0] = 1e154
    table = optimizer.inspect()
    assert [row.nonfinite.kind for row in table.sources] == ["sum"] * 3
    assert "inf from the sum over parameters in `g = " in str(table)


def test_inputs():
    optimizer = optim.SophiaH(named(2))
    hessian = [torch.ones(4), torch.full((4,), nan)]
    assert sources(optimizer.inspect(hessian=hessian)) == {
        "b": "NaN in the input `hessian`"
    }
    assert sources(optim.MoMo(named(1)).inspect(loss=inf)) == {
        "a": "inf in the input `loss`"
    }
    with pytest.raises(TypeError, match="no input 'hesian'"):
        optimizer.inspect(hesian=hessian)


def test_a_skipped_step_moves_nothing():
    optimizer = SGD.patched(skip_nonfinite, clip_global_norm).build()(named())
    params_of(optimizer)[2].grad[0] = nan
    table = optimizer.inspect()
    assert [(row.status, row.update) for row in table.rows] == [("skipped", 0)] * 3
    assert [bool(row.nonfinite) for row in table.rows] == [False, False, True]
    assert "stay finite" in str(table)
    one = optimizer.inspect(params_of(optimizer)[0])
    assert one.skipped and "p" not in one


SKIPS_ALONE = """
    @optimizer
    def Trial(p, g, t):
        if not isfinite(norm(g)):
            skip()
        p = p - sum(g, over="optimizer")
"""


def test_a_skipped_parameter_adds_nothing_to_a_later_sum(tmp_path):
    optimizer = load(tmp_path, SKIPS_ALONE).build()(named())
    params_of(optimizer)[0].grad[0] = nan
    assert [row.update for row in optimizer.inspect().rows] == [0, 8, 8]


LOOPS = """
    @optimizer
    def Trial(p, g, t, *, rounds=4, limit=9.0):
        x = g
        if amax(p) < limit:
            for i in range(rounds):
                for _ in range(3):
                    for j in range(rounds - 2):
                        if i > 0:
                            x = 1000 * x
        p = p - x
"""


def test_a_line_in_loops_comes_with_its_rounds(tmp_path):
    optimizer = load(tmp_path, LOOPS).build()(named(3), implementation="single")
    a, b, c = params_of(optimizer)
    b.grad[0], c[0], c.grad[0] = 1e30, 10, 1e30
    rows = optimizer.inspect().rows
    # The 13th product overflows from 1, and the third from 1e30.
    assert [row.nonfinite.rounds for row in rows[:2]] == [(4, 1, 1), (2, 2, 1)]
    assert str(rows[1].nonfinite) == (
        "inf in `x = 1000 * x`, in round 1 of round 2 of round 2"
    )
    assert rows[2].nonfinite is None  # Its loop is in an arm that is not taken.
    one = optimizer.inspect(a)
    assert one.first_nonfinite == "x = 1000 * x"
    assert one.nonfinite == rows[0].nonfinite
    products = [x[0].item() for text, x in one.equations if text == "x = 1000 * x"]
    assert len(products) == 18 and products[:2] == [1e3, 1e6]
    optimizer.step()
    assert [bool(p.isfinite().all()) for p in (a, b, c)] == [False, False, True]


@pytest.mark.filterwarnings("ignore:state_dtype puts")
@pytest.mark.parametrize(
    "dtype, settings, size, text",
    [
        (torch.float16, {"lr": 1e3}, 1e3, "the weights in float16"),
        (torch.float16, {"lr": 1e3, "rounding": "kahan"}, 1e3, "the weights in float16"),
        (torch.bfloat16, {"lr": 3.4e38}, 1, "the weights in bfloat16"),
        (torch.float32, {"state_dtype": "float16"}, 1e5, "`momentum_buffer` in float16"),
        (torch.float64, {"state_dtype": "int8"}, 1e39, "`momentum_buffer` in int8"),
    ],
)  # fmt: skip
def test_an_overflow_on_storing(dtype, settings, size, text):
    params = named(2, dtype, (4096,))
    optimizer = optim.SGD(params, momentum=0.9, implementation="single", **settings)
    a, b = params_of(optimizer)
    a.grad[:], b.grad[:], b.grad[7] = 0, 0, size
    assert sources(optimizer.inspect()) == {"b": f"overflow on storing {text}"}
    assert optimizer.inspect(b).first_nonfinite == f"overflow on storing {text}"
    optimizer.step()
    saved = optimizer.state_dict(dequantize=True)["state"]
    stored = [torch.cat([p, saved[i]["momentum_buffer"]]) for i, p in enumerate((a, b))]
    assert [bool(x.isfinite().all()) for x in stored] == [True, False]


def test_the_earliest_equation_of_any_piece_is_first():
    optimizer = optim.AdamW(named(1, shape=(64,)), eps=0.0)
    (p,) = params_of(optimizer)
    p.grad[0], p.grad[40], p.grad[60] = 0, 1e30, 0
    with mock.patch.object(dry_run, "CPU_PIECE", 16):
        (row,) = optimizer.inspect().rows
    assert row.nonfinite.name.startswith("v = ") and isnan(row.update)


MEANT = """
    from sympy import oo

    @optimizer
    def Trial(p, g, t, least=State("least", init=lambda: oo), *, lr=1.0, limit=float("inf")):
        bound = oo
        ratio = 1 / norm(g)
        least = Min(least, Abs(g) if g != 0 else bound)
        p = p - lr * Min(limit, 1) * (ratio if norm(g) > 0 else 1) * g**3
"""


def test_an_infinity_that_is_meant_or_dropped_does_not_take_the_blame(tmp_path):
    optimizer = load(tmp_path, MEANT).build()(named(2))
    a, b = params_of(optimizer)
    assert not optimizer.inspect().sources
    a.grad[:] = 0
    assert sources(optimizer.inspect()) == {"a": "inf in `ratio = 1 / norm(g)`"}


def test_what_reaches_the_weights_comes_before_what_does_not(tmp_path):
    spec = load(tmp_path, MEANT.replace("lambda: oo", "1"))
    optimizer = spec.build()(named(2))
    a, b = params_of(optimizer)
    a.grad[:], b.grad[:] = 0, 1e15
    table = optimizer.inspect()
    assert table.rows[0].nonfinite and list(sources(table)) == ["b"]


@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_sizes_do_not_overflow_or_vanish(size):
    (p,) = random_tensors([(5,)], dtype=torch.float64)
    p.grad = torch.full_like(p, size)
    (row,) = optim.SGD([p]).inspect().rows
    assert row.gradient == pytest.approx(size, abs=0)
