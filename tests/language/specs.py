"""Specs from outside the catalogue, which between them use each part of the language."""

from sympy import Abs, Max, Min, ceiling, oo, sqrt, tanh

from optgen import (
    Input,
    Shared,
    State,
    amax,
    argsort,
    blocks,
    cholesky,
    concat,
    diag,
    dims,
    eye,
    first,
    fold,
    given,
    isfinite,
    leading,
    mean,
    ndim,
    norm,
    numel,
    old,
    optimizer,
    permute,
    put,
    rand,
    randn,
    reduced_shape,
    reshape,
    shape,
    skip,
    solve,
    split,
    sum,
    take,
    trace,
    triu,
    unblocks,
    unfold,
)

# fmt: off
TABLE = ((1.5, -0.5), (1.25, -0.25), (1.1, -0.1))


@optimizer
def Langevin(p, g, t, m=State("m"), *, lr=0.1, keep=0.7):
    m = 0.5 * m + (g if rand(shape(p)) < keep else 0)
    p = p - lr * m + sqrt(2 * lr) * randn(shape(p))


@optimizer
def NormalizedNoise(p, g, t, start=State("start", init=lambda p: randn(shape(p))), *, lr=0.1, seed=3):
    noise = randn(shape(p), key=(t - 1) // 2)
    start = 0.9 * start
    p = p - lr * (g + noise / (norm(noise) + 1) + start)


@optimizer
def Projected(
    p, g, t,
    m=State("m", shape=lambda p, rank: (shape(p)[0], rank), init=lambda p, rank: rand((shape(p)[0], rank))),
    *, lr=0.1, rank=2, gap=2,
):
    G = reshape(g, (shape(p)[0], -1))
    P = randn((numel(p) // shape(p)[0], rank), key=(t - 1) // gap) / sqrt(rank)
    if rand(()) < 0.7:
        m = 0.9 * m + G @ P
    p = p - lr * reshape(m @ P.T, shape(p))


@optimizer
def Curved(p, g, t, h=Input("hessian"), v=State("v", init=1), *, lr=0.1):
    if given(h) and norm(h) > 0:
        v = 0.9 * v + 0.1 * Abs(h)
    p = p - lr * g / (v + 0.1)


@optimizer
def Polyak(p, g, t, loss=Input("loss", shape="scalar"), other=Input("other"), *, lr=0.5, every=2):
    rate = Min(lr, Abs(loss) / (sum(g**2, over="optimizer") + 1e-3))
    p = p - rate * (g - other if t % every == 0 else g)


@optimizer
def Extrapolated(p, g, t, m=State("m"), level=State("level", shape="scalar"), *, lr=0.1, lagging=True):
    m = 0.9 * m + g
    level = level + mean(Abs(g))
    p = p - lr * m
    if lagging:
        p = p + 0.5 * (p - old(p)) - lr * tanh(level - old(level)) * (m - old(m))


@optimizer
def SkipsAll(p, g, t, m=State("m", init=lambda g: g), *, lr=0.1):
    if amax(0 if isfinite(g) else 1, over="optimizer") > 0:
        skip()
    m = g if first(m) else 0.9 * m + g
    p = p - lr * m / (1 - 0.9**t)


@optimizer
def SkipsSpikes(p, g, t, m=State("m"), size=State("size", shape="scalar"), *, lr=0.1, limit=1.7, averaged=True):
    if averaged:
        m = 0.9 * m + 0.1 * g
    p = 0.99 * p
    if not isfinite(norm(g)) or (t > 1 and norm(g) > limit * size):
        skip()
    size = 0.5 * (size + norm(g)) if t > 1 else norm(g)
    p = p - lr * (m if averaged else g) / (sqrt(mean(g**2, over="group")) + 1)


@optimizer
def GroupNorm(
    p, g, t, r=Shared("r", init=lambda lr: lr, over="group"), calls=Shared("calls"), *, lr=0.1,
):
    calls = calls + 1
    r = r + lr * sum(g**2, over="group")
    p = p - lr * g / sqrt(r + calls)


@optimizer
def Tabled(p, g, t, *, lr=0.1, coefficients=TABLE, rounds=4):
    X = reshape(g, (shape(p)[0], -1)) / (norm(g) + 1e-7)
    for a, b in coefficients:
        X = a * X + b * (X @ X.T) @ X
    for i in range(rounds):
        a, b = TABLE[Min(i, len(TABLE) - 1)]
        X = a * X + b * X**3
    for i in range(rounds):
        X = X * (1 + 0 * TABLE[i][0] if i < len(TABLE) else 1)
    p = p - lr * TABLE[Min(t - 1, 2)][0] / 1.5 * reshape(X, shape(p))


@optimizer
def Halves(p, g, t, *, lr=0.1):
    assert ndim(p) > 1 and shape(p)[0] > 1 and shape(p)[-1] > 1
    top, bottom = split(g, (1, shape(p)[0] - 1), 0)
    G = concat((bottom / (norm(bottom) + 1), 2 * top), 0)
    left, right = split(reshape(G, (shape(p)[0], -1)), ceiling(numel(p) / shape(p)[0] / 2), 1)
    cube = reshape(concat([right, left], -1), (1, shape(p)[0], -1))
    p = p - lr * reshape(permute(cube, (2, 0, 1)), shape(p))


def block_factors(p, size):
    rows = shape(p)[0]
    count = ceiling(rows / size) * ceiling(numel(p) / rows / size)
    return count, size, size


@optimizer
def Blocked(p, g, t, L=State("L", shape=block_factors, init=lambda size: eye(size)), *, lr=0.1, size=4):
    rows = shape(p)[0]
    G = blocks(reshape(g / (norm(g) + 1e-3), (rows, -1)), size)
    L = L + G @ G.T
    D = solve(cholesky(L), G, triangular="lower") / trace(L)
    p = p - lr * reshape(unblocks(D, (rows, numel(p) // rows)), shape(p))


@optimizer
def Triangular(p, g, t, *, lr=0.1):
    G = reshape(g / (norm(g) + 1e-3), (shape(p)[0], -1))
    A = G @ G.T + eye(shape(p)[0])
    D = solve(A, G) + solve(A, G, triangular="upper") + diag(diag(A)) @ triu(G, 1)
    p = p - lr * reshape(D, shape(p))


@optimizer
def TopRows(p, g, t, m=State("m"), *, lr=0.1, count=2):
    m = m + g
    M = reshape(m, (shape(p)[0], -1))
    rows = leading(argsort(-norm(M, dim=-1).T), count)
    chosen = take(M, rows, dim=-2)
    m = reshape(put(M, rows, 0.5 * chosen, dim=-2), shape(p))
    columns = leading(argsort(norm(M, dim=-2)), 1)
    p = p - lr * reshape(put(put(0 * M, rows, chosen, dim=-2), columns, 0), shape(p))


def longest(p):
    found = 0
    for dim in dims(p):
        found = dim if shape(p)[dim] > shape(p)[found] else found
    return found


@optimizer
def AlongTheLongest(p, g, t, v=State("v", shape=lambda p: reduced_shape(p, longest(p))), *, lr=0.1):
    v = 0.9 * v + mean(g**2, dim=longest(p))
    p = p - lr * g / (sqrt(v) + norm(p, dim=longest(p)) + amax(v, dim=longest(p) - 1))


@optimizer
def SM3(p, g, t, cover=State("cover", per_dim=True, shape=lambda p, dim: (shape(p)[dim], 1)), *, lr=0.1):
    bound = oo
    for dim in dims(p):
        bound = Min(bound, fold(cover[dim], dim, shape(p)))
    v = bound + g**2
    for dim in dims(p):
        cover[dim] = Max(cover[dim], amax(unfold(v, dim), dim=-1))
    p = p - lr * g / (sqrt(v) + 1e-12)


# fmt: on
