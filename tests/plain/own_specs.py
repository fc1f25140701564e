"""Specs that use what the catalogue does not."""

OWN_SPECS = {
    "totals of several kinds, under switches": """
        @optimizer
        def Trial(p, g, t, seen=Shared("seen", init=1), *, lr=0.1, centred=True, clip=None):
            if centred:
                g = g - mean(g, over="group")
            if clip is not None and norm(g) > clip:
                g = g * clip / norm(g)
            seen = Max(seen, amax(Abs(g), over="optimizer"))
            p = p - lr * g / seen / sum(norm(p), over="group")
    """,
    "matrices that trade places": """
        @optimizer
        def Trial(
            p, g, t,
            A=State("A", shape=lambda p: (shape(p)[-1], shape(p)[-1]), init=lambda p: eye(shape(p)[-1])),
            B=State("B", shape=lambda p: (shape(p)[-1], shape(p)[-1]), init=0.5),
            m=State("m", init=lambda p, g: p + g),
            *, lr=0.1,
        ):
            old = reshape(m, shape(p))
            m = m / 2 + g
            flat = reshape(g, (-1, shape(p)[-1]))
            A, B = B.T, A
            p = p - lr * (g @ A + old) + reshape(flat @ B @ (B + A), shape(p)) / 100
    """,
    "a loop with two values and a choice": """
        @optimizer
        def Trial(p, g, t, *, lr=0.1, rounds=2, left=True):
            assert ndim(p) == 2
            x, size = g / norm(g), 1
            for i in range(rounds):
                if left:
                    gram = x @ x.T
                    x = 1.5 * x - 0.5 * (gram @ gram) @ x
                else:
                    gram = x.T @ x
                    x = 1.5 * x - 0.5 * x @ (gram @ gram)
                size = size + norm(x) / (i + 1)
            p = p - lr * x / size
    """,
    "states that exist only under a switch": """
        @optimizer
        def Trial(
            p, g, t,
            late=State("late"), level=State("level", shape="scalar", init=2),
            count=State("count", shape="scalar"), row=State("row", shape="row", keepdim=False, init=1),
            wide=State("wide", dtype="float64"),
            *, lr=0.1, on=False, pair=None,
        ):
            wide = wide / 2 + g
            if on and t > 1:
                late = late / 2 + g * g + wide
                level = level / 2 + norm(g)
                count = count + lr
                row = row / 2 + mean(g**2, dim=-1)
                g = g / (1 + Abs(late)) / level * count / row
            if pair is not None:
                g = g * pair[0] + pair[1]
            p = p - lr * g - wide / 8
    """,
    "numbers that Python would refuse": """
        @optimizer
        def Trial(p, g, t, *, lr=0.1, off=0.0, on=True):
            rate = sqrt(t - 2) + log(t - 2) + (t - 3) ** 0.5 + t % off + t // off
            big = exp(1000 * t) + (t - 1) ** -2.5 + sign(off) + (t + lr) ** 2
            p = p - lr * (g if t < 9 or g > 0 else rate) - g / big - on * (g % 0.37) + g // 0.37
    """,
    "no state and no step count": """
        @optimizer(step=None)
        def Trial(p, g, t, *, lr=0.1):
            p = p - lr * sign(g)
    """,
    "light, with numbers that differ by parameter and states that trade places": """
        @optimizer(step=None, sparse="also")
        def Trial(p, g, t, a=State("a"), b=State("b", init=lambda p: p), *, lr=0.1, on=False):
            rate = lr / (1 + ndim(p))
            old = p
            if on:
                share = 1 if first(a) else 0.5
                g = g + share * (a - b)
                a, b = b, old
            p = old - rate * g
    """,
    "choices that a counter makes": """
        @optimizer
        def Trial(p, g, t, m=State("m"), n=State("n", shape="scalar"), *, lr=0.1):
            n = n + 1
            m = g if n == 1 else m + (g - m) / n
            old = m if n > 2 else p
            m = m / 2 if n % 2 == 0 else m
            g = g if n < 2 else (old if n < 3 else g + m)
            p = p - lr * (g + old)
    """,
    "only the rows of a sparse gradient": """
        @optimizer(sparse="only", step=None)
        def Trial(p, g, t, b=State("b"), *, lr=0.1, momentum=0.0):
            if momentum != 0:
                b = momentum * b + g
                g = b
            p = p - lr * g / ndim(p)
    """,
}

SWAPPING = """
    def train(p, average, training):
        if not training:
            p, average = average, p
        training = True

    def eval(p, average, training):
        if training:
            p, average = average, p
        training = False

    @optimizer(methods=(train, eval))
    def Trial(
        p, g, t,
        average=State("average", init=lambda p: p), training=Shared("training", init=True),
        *, lr=1.0,
    ):
        assert training, "call train() before step()"
        p = p - lr * g
        average = average + (p - average) / (t + 1)
"""

OLD_VALUES = """
    @optimizer
    def Trial(p, g, t, prev=State("prev", init=lambda p: p), older=State("older"), *, lr=0.1):
        old = p
        p = p - lr * g + 0.9 * (p - prev) + older / 10
        older = prev
        prev = old
"""
