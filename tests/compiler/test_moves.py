"""A step that stores the old value of something that the same step overwrites."""

import copy

import pytest
import torch

from tests.compiler.helpers import load, variants
from tests.support import DEVICES

HEAVY_BALL = """
@optimizer
def HeavyBall(p, g, t, prev=State("prev", init=lambda p: p), *, lr=0.1):
    old = p
    p = p - lr * g + 0.9 * (p - prev)
    prev = old
"""
# Every state but the first gets, in some disguise, the old value of the one before it.
MOVES = """
@optimizer
def Moves(
    p, g, t,
    a=State("a", init=1), b=State("b", init=2), c=State("c", init=3),
    d=State("d", init=4), e=State("e", init=5), f=State("f", init=6),
    h=State("h", init=7), x=State("x", init=8), y=State("y", init=9),
    seen=State("seen"), before=State("before"),
    *, lr=1.0, on=True,
):
    x, y = y, x
    before, seen = seen, g
    h = f * (1 if on else g)
    f = e + (0 if on else g)
    e = d if g > 0 else c
    d = c if t % 2 == 0 else b
    c = b if on else g
    p, a, b = b - lr * g, p, a
"""
SWAP = """
@optimizer
def Swap(p, g, t, other=State("other", init=lambda g: g, exact=True), *, lr=1.0):
    p, other = other, p
"""
SMALL = """
def turn(p, x, y):
    p, x, y = y, p, x


@optimizer(methods=(turn,))
def Small(
    p, g, t,
    x=State("x", init=1), y=State("y", init=2),
    a=State("a", shape="scalar", init=3), b=State("b", shape="scalar", init=4),
    r=State("r", shape="row", init=5), s=State("s", shape="row", init=6),
    now=Shared("now", 7), last=Shared("last", 8),
    *, lr=1.0,
):
    x, y = y, x
    a, b = b + sum(g), a
    r, s = s + sum(g, dim=-1), r
    now, last = now + sum(g, over="optimizer"), now
    p = p - lr * g
"""


def moved(old, g, t):
    """What `Moves` stores, from the old values alone."""
    return {
        "p": old["b"] - g, "a": old["p"], "b": old["a"], "c": old["b"],
        "d": old["c"] if t % 2 == 0 else old["b"],
        "e": torch.where(g > 0, old["d"], old["c"]), "f": old["e"], "h": old["f"],
        "x": old["y"], "y": old["x"], "seen": g, "before": old["seen"],
    }  # fmt: skip


def assert_moves(cls, dtype=torch.float32, device="cpu", **keywords):
    """Small whole numbers are exact in every dtype. Two of the tensors share a pack."""
    params = [torch.randint(-9, 9, (n,)).to(device, dtype) for n in (5, 37, 70_001)]
    optimizer = cls(params, **keywords)
    starts = dict(zip("abcdefhxy", range(1, 10), strict=True)) | {"seen": 0}
    expected = [
        {"p": p.clone()} | {key: torch.full_like(p, x) for key, x in starts.items()}
        for p in params
    ]
    for t in range(1, 5):
        for index, p in enumerate(params):
            p.grad = torch.randint(-9, 9, p.shape).to(p)
            expected[index] = moved(expected[index], p.grad.clone(), t)
        optimizer.step()
        for p, values in zip(params, expected, strict=True):
            found = optimizer.state[p] | {"p": p}
            wrong = [k for k, x in values.items() if not torch.equal(found[k].to(x), x)]
            assert wrong == [], (t, len(p), keywords)


def test_every_implementation_moves_old_values(tmp_path):
    spec = load(tmp_path, MOVES)
    for keywords in variants(spec).values():
        assert_moves(spec.build(), **keywords)


@pytest.mark.inductor
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "dtype, keywords",
    [
        (torch.float32, {}),
        pytest.param(torch.float32, {"capturable": True}, marks=pytest.mark.wide),
        pytest.param(torch.bfloat16, {}, marks=pytest.mark.wide),
        pytest.param(torch.float64, {}, marks=pytest.mark.wide),
        pytest.param(torch.float16, {}, marks=pytest.mark.wide),
        pytest.param(torch.float32, {"state_dtype": torch.bfloat16}, marks=pytest.mark.wide),
        pytest.param(torch.bfloat16, {"rounding": "stochastic"}, marks=pytest.mark.wide),
        pytest.param(torch.bfloat16, {"rounding": "kahan"}, marks=pytest.mark.wide),
    ],
    ids=str,
)  # fmt: skip
def test_compiled_kernels_move_old_values(tmp_path, dtype, keywords, device):
    cls = load(tmp_path, MOVES).build()
    assert_moves(cls, dtype, device, implementation="fused", **keywords)


@pytest.mark.inductor
def test_heavy_ball_with_the_previous_weights_trains_as_torchs_momentum(tmp_path):
    theirs = torch.nn.Sequential(
        torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)
    ).double()
    ours = copy.deepcopy(theirs)
    inputs = torch.randn(32, 4, dtype=torch.float64)
    labels = inputs[:, :3].argmax(1)
    cls = load(tmp_path, HEAVY_BALL).build()
    for model, optimizer in (
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9)),
        (ours, cls(ours.parameters(), implementation="fused")),
    ):
        for _ in range(20):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    torch.testing.assert_close(
        ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-12
    )


@pytest.mark.inductor
def test_a_compiled_swap_keeps_every_bit(tmp_path):
    start = torch.tensor([-0.0, torch.inf, torch.nan, 1e-42, 1 / 3] * 5)
    p = start.clone()
    p.grad = torch.arange(25.0)
    optimizer = load(tmp_path, SWAP).build()([p], implementation="fused")
    optimizer.step()
    assert torch.equal(p, p.grad)
    optimizer.step()
    assert torch.equal(p.view(torch.int32), start.view(torch.int32))


@pytest.mark.inductor
@pytest.mark.wide
def test_a_compiled_kernel_moves_old_values_between_8_bit_states(tmp_path):
    text = """
    @optimizer
    def Queue(p, g, t, a=State("a"), b=State("b"), old=State("old", exact=True), *, lr=1.0):
        p, old, a, b = p - lr * b, p, g, a
    """
    p = torch.zeros(5000)
    optimizer = load(tmp_path, text).build()(
        [p], implementation="fused", state_dtype=torch.int8
    )
    # The code holds these values exactly.
    grads = [2.0 ** torch.randint(-3, 3, p.shape) for _ in range(4)]
    for grad in grads:
        p.grad = grad
        optimizer.step()
    assert optimizer.state[p]["b"].dtype is torch.int8
    assert torch.equal(p, -grads[0] - grads[1])
    assert torch.equal(optimizer.state[p]["old"], -grads[0])


def test_small_states_shared_numbers_and_methods_move_old_values(tmp_path):
    spec = load(tmp_path, SMALL)
    for name, keywords in variants(spec).items():
        params = [torch.zeros(2, 3), torch.zeros(2, 3)]
        optimizer = spec.build()(params, **keywords)
        for p in params:
            p.grad = torch.ones(2, 3)
        for _ in range(3):
            optimizer.step()
        optimizer.turn()
        group = optimizer.param_groups[0]
        assert (float(group["now"]), float(group["last"])) == (43, 31), name
        for p in params:
            found = optimizer.state[p] | {"p": p}
            assert {key: x.unique().item() for key, x in found.items()} == {
                "p": 1, "x": -3, "y": 2, "a": 16, "b": 9, "r": 12, "s": 8, "step": 3,
            }, name  # fmt: skip
