"""Writes random valid specs, and breaks them."""

import re

NAMES = (
    "a b beta S E torch group state self β1 int real s stack tmp mask zero x i".split()
)
NUMBERS = ("lr", "rho", "decay", "beta1", "beta2")
HOST, SCALAR, SHAPED, TENSOR = range(4)
HELPERS = """\
import sympy

HALF = 0.5
u, w = sympy.symbols("u w")
slope = sympy.Lambda((u, w), sympy.diff(sympy.log(1 + u**2) * w, u))


def blend(x, y, weight=0.25):
    x = x + weight * (y - x)
    return x


def clipped(x, on):
    if on:
        return Max(Min(x, 1), -1)
    if norm(x) > 2.1:
        return x / norm(x)
    return x
"""
UNARY = (
    "-{0}", "Abs({0})", "tanh({0})", "cos({0})", "sqrt(Abs({0}) + 0.5)", "tanh({0})**2",
    "exp(-Abs({0}))", "log(1.5 + {0}**2)", "(Abs({0}) + 1)**rho", "rho**tanh({0})",
    "clipped({0}, fast)", "(1 - {0})", "(2 / (Abs({0}) + 1))", "({0} / 3)",
)  # fmt: skip
BINARY = (
    "({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} + lr * {1})", "({0} - {1} * rho)",
    "({0} / (Abs({1}) + 1))", "Max({0}, {1})", "Min({0}, {1})", "blend({0}, {1})",
    "(beta1 * {0} + (1 - beta1) * {1})", "({0} + rho * ({1} - {0}))", "slope({0}, {1})",
    "({0} - lr * {1} / sqrt({0}**2 + 1))", "atan2({0}, Abs({1}) + 1)",
)  # fmt: skip
HOST_TESTS = (
    "fast", "not slow", "decay != 0", "t > 2", "t % 2 == 0", "fast and t < 3",
    "slow or decay > 0", "mode == 'b'", "ndim(p) > 1", "first(m)",
)  # fmt: skip


class _Writer:
    """Tracks each name's extent, so that what it writes is in the language."""

    def __init__(self, random):
        self.random = random
        self.reducing, self.along, self.grouped = (
            random.random() < x for x in (0.7, 0.3, 0.2)
        )
        self.states = {"m": TENSOR, "v": TENSOR, "n": TENSOR, "level": SCALAR}
        self.names = {"p": TENSOR, "g": TENSOR} | self.states

    def leaf(self, extent):
        if extent == HOST:
            own = [name for name, e in self.names.items() if e == HOST]
            return self.random.choice([*own, *NUMBERS, "HALF", "2", "(1 / t)", "0.3"])
        return self.random.choice(
            [name for name, e in self.names.items() if e == extent]
        )

    def test(self, extent, depth):
        if extent == HOST or self.random.random() < 0.3:
            return self.random.choice(HOST_TESTS)
        # No value lands on this threshold, so rounding decides nothing.
        test = f"{self.value(extent, depth)} {self.random.choice('<>')} 0.137"
        if self.random.random() < 0.25:
            joint = self.random.choice(["and", "or", "and not"])
            return (
                f"({test} {joint} ({self.test(self.random.choice([HOST, extent]), 0)}))"
            )
        return test

    def lower(self, extent, depth):
        choices = [extent, extent, HOST, min(extent, SCALAR)]
        return self.value(
            self.random.choice(choices + [SHAPED] * (extent == TENSOR and self.along)),
            depth,
        )

    def value(self, extent, depth):
        random, roll = self.random, self.random.random()
        reduction = random.choice(["mean", "norm", "amax", "amin", "sum"])
        if extent == SHAPED:
            return f"{reduction}({self.value(TENSOR, depth - 1)}, dim={random.choice([-1, -2, 0, (-1, -2), 'unit'])!r})"
        if extent == SCALAR and self.reducing and roll < 0.4:
            inner = SHAPED if self.along and roll < 0.1 else TENSOR
            return f"{reduction}({self.value(inner, depth - 1)})"
        if depth <= 0 or roll < 0.2:
            return self.leaf(extent)
        if roll < 0.45:
            return random.choice(
                [u for u in UNARY if extent > HOST or "clip" not in u]
            ).format(f"({self.value(extent, depth - 1)})")
        operands = [self.value(extent, depth - 1), self.lower(extent, depth - 1)]
        random.shuffle(operands)
        if roll < 0.88:
            return random.choice(BINARY).format(
                *(f"({x})" if x[0] == "-" else x for x in operands)
            )
        if self.along:
            operands = [self.value(extent, depth - 1) for _ in operands]
        return f"({operands[0]} if {self.test(extent, depth - 1)} else {operands[1]})"

    def statement(self, depth):
        random, roll = self.random, self.random.random()
        tensors = [name for name, extent in self.names.items() if extent == TENSOR]
        if roll < 0.2 and depth < 2:
            lines = [
                f"if {self.test(random.choice([HOST, SCALAR]), 1)}:",
                *self.block(depth + 1),
            ]
            return lines + (["else:", *self.block(depth + 1)] if roll < 0.12 else [])
        if roll < 0.24 and depth < 2:
            return ["for _ in range(2):", *self.block(depth + 1)]
        if roll < 0.32:
            a, b = random.sample(tensors, 2)
            return [f"{a}, {b} = {b}, {random.choice([a, self.value(TENSOR, 1)])}"]
        if roll < 0.38:
            return [
                f"{random.choice(tensors)} {random.choice('+-')}= {self.lower(TENSOR, 1)}"
            ]
        if roll < 0.44 and not depth and self.grouped:
            scope, reduction = random.choice(["group", "optimizer"]), random.choice(
                ["mean", "norm", "amax"]
            )
            return [f"level = {reduction}({self.value(TENSOR, 1)}, over={scope!r})"]
        if roll < 0.49 and not depth and self.along:
            return [f"copy = {self.value(TENSOR, 1)}", "for turn in range(rounds):",
                    f"    copy = tanh(copy * turn + {self.lower(TENSOR, 1)})", f"{random.choice(tensors)} += copy"]  # fmt: skip
        name = random.choice(NAMES if roll < 0.75 and not depth else list(self.names))
        extent = self.names.get(name, random.choice([HOST, SCALAR, TENSOR, TENSOR]))
        line = f"{name} = {self.value(extent, random.randint(0, 2))}"
        self.names[name] = extent
        return [line]

    def block(self, depth):
        count = self.random.randint(1, 3) if depth else self.random.randint(3, 8)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth)]


def random_spec(random):
    writer = _Writer(random)
    body = writer.block(0)
    tensors = [name for name, extent in writer.names.items() if extent == TENSOR]
    return "\n".join([
        HELPERS,
        "@optimizer",
        "def Random(",
        '    p, g, t, m=State("m", init=0.25), v=State("v", init=lambda p: p / 2),',
        '    n=State("n", init=lambda g: g), level=State("level", shape="scalar", init=1),',
        "    *, lr=0.1, rho=0.6, decay=0.0, betas=(0.8, 0.7), fast=True, slow=False,",
        '    mode="a", rounds=2,',
        "):",
        "    beta1, beta2 = betas",
        *body,
        "    m, v, n, level = tanh(m + g), v / (1 + Abs(v)), n, tanh(level)",
        f"    p = p - lr * tanh({' + '.join(tensors)})",
        "",
    ])  # fmt: skip


_TOKEN = re.compile(r"\w+|\*\*|[^\w\s]")
_INTRUDERS = (
    "^", "@", ".T", ".sqrt()", "[0]", "[t]", "()", "(1, 2)", "None", "'a'", "while", "-",
    "betas", "mode", "p", "t", "level", "m", "shape(p)", "shape", "eye(2)", "svd(g)",
    "first(g)", "1e999", "1j", "0", "True", "lambda: 0", "blend", "u", "sympy.pi", "*",
    "mean(g, dim=0)", "sum(g, over='group')", "return", "not", "missing", "fast", "",
)  # fmt: skip


def mutated(text, random):
    """`text` with a token replaced or added, or with a line moved."""
    start = text.index("@optimizer") if random.random() < 0.9 else 0
    tokens = list(_TOKEN.finditer(text, start))
    if random.random() < 0.15:
        lines = text.split("\n")
        lines.insert(
            random.randrange(len(lines)), lines.pop(random.randrange(len(lines)))
        )
        return "\n".join(lines)
    words = [token for token in tokens if token[0][0].isalnum()]
    token = random.choice(words if random.random() < 0.85 else tokens)
    kept = token[0] if random.random() < 0.15 else ""
    return (
        text[: token.start()] + kept + random.choice(_INTRUDERS) + text[token.end() :]
    )
