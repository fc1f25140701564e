"""Writes random valid specs, and breaks them."""

import re
from itertools import pairwise

NAMES = (
    "a b beta S E torch group state self β1 int real s stack tmp mask zero x i".split()
)
NUMBERS = ("lr", "rho", "decay", "beta1", "beta2")
STORED = ("p", "m", "v", "n")
HOST, SCALAR, SHAPED, TENSOR = range(4)
HELPERS = """\
import sympy

HALF = 0.5
TABLE = ((0.9, 0.2), (1.1, -0.3), (0.7, 0.1))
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
MOVES = (
    "({0} if {2} else {1})", "({0} if fast else {1})", "({0} if t % 2 == 0 else {1})",
    "({0} + ({1} if slow else 0))", "({0} * (1 if fast else tanh({1})))",
)  # fmt: skip
HOST_TESTS = (
    "fast", "not slow", "decay != 0", "t > 2", "t % 2 == 0", "fast and t < 3",
    "slow or decay > 0", "mode == 'b'", "ndim(p) > 1", "first(m)",
)  # fmt: skip

REDUCED_TESTS = ("mean(g) > 0.137", "amax(p) < 0.937", "norm(g) > 2.137 and t > 1")
FURTHER_ARGUMENTS = {
    "h": 'Input("hessian")',
    "loss": 'Input("loss", shape="scalar")',
    "own": 'Shared("own", init=0.5, over="group")',
    "part": 'State("part", per_dim=True, shape=lambda p, dim: (shape(p)[dim], 1))',
}
FURTHER_LEAVES = {
    HOST: ("loss", "(loss if given(loss) else 0.3)", "len(TABLE)"),
    SCALAR: ("old(level)", "own"),
    TENSOR: (
        "old(p)", "old(m)", "h", "(h if given(h) else g)", "randn(shape(p), key=t)",
        "rand(shape(p), key=t // 2)", "(g if isfinite(1 / g) else p)",
    ),
}  # fmt: skip
_ROWS, _COLUMNS = "shape(p)[0]", "(numel(p) // shape(p)[0])"
ON_MATRICES = (
    f"X = solve(X @ X.T + eye({_ROWS}), X)",
    f"X = solve(cholesky(X @ X.T + eye({_ROWS})), X, triangular='lower')",
    "X = triu(X) + diag(diag(X @ X.T)) @ X / (1 + trace(X @ X.T))",
    f"top, rest = split(X, (1, {_ROWS} - 1), 0)\nX = concat((rest, tanh(top)), -2)",
    f"B = blocks(X, 2)\nX = unblocks(B @ B.T @ B / 4, ({_ROWS}, {_COLUMNS}))",
    "X = permute(permute(X, (1, 0)) * 2, (-1, -2))",
    f"order = argsort(rand((1, {_ROWS})))\nX = put(X, leading(order, 1), 0.5, dim=-2) + take(X, order, dim=-2)",
    f"X = X @ randn(({_COLUMNS}, {_COLUMNS}), key=7) / 3",
    "for scale, shift in table:\n    X = scale * X + shift",
    "for turn in range(rounds + 2):\n    X = TABLE[Min(turn, 2)][0] * X",
)


class _Writer:
    """Tracks each name's extent, so that what it writes is in the language."""

    def __init__(self, random, elementwise, whole_language):
        self.random, self.whole_language = random, whole_language
        self.reducing, self.along, self.grouped = (
            random.random() < x and not elementwise for x in (0.7, 0.3, 0.2)
        )
        self.unary = [u for u in UNARY if not (elementwise and "clip" in u)]
        self.states = {"m": TENSOR, "v": TENSOR, "n": TENSOR, "level": SCALAR}
        self.names = {"p": TENSOR, "g": TENSOR} | self.states

    def leaf(self, extent):
        if self.whole_language and self.random.random() < 0.25:
            return self.random.choice(FURTHER_LEAVES[extent])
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
                [u for u in self.unary if extent > HOST or "clip" not in u]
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

    def uneven_choice(self):
        """A reduction of a choice whose arms differ in extent, which reaches `level`."""
        random = self.random
        extents = [TENSOR, HOST, SCALAR, *([SHAPED] if self.along else [])]
        if random.random() < 0.8:
            extents = [TENSOR, random.choice(extents[1:])]
        then, otherwise = (self.value(x, 1) for x in random.sample(extents, 2))
        test = random.choice([*HOST_TESTS, *REDUCED_TESTS])
        if random.random() < 0.5:
            lines = [f"uneven = {then} if {test} else {otherwise}"]
        else:
            lines = [f"uneven = {otherwise}", f"if {test}:", f"    uneven = {then}"]
        term = random.choice(["uneven", "tanh(uneven)", "lr * uneven + 0.3"])
        reduction = random.choice(["sum", "sum", "norm", "norm", "mean"])
        return [*lines, f"level = level + tanh({reduction}({term}) / 16)"]

    def moved(self, names):
        """One of `names`, as it is or in a form that a compiler may reduce to it."""
        name, other = self.random.sample(names, 2)
        if self.random.random() < 0.5:
            return name
        return self.random.choice(MOVES).format(
            name, other, self.test(self.random.choice([HOST, TENSOR]), 0)
        )

    def rotation(self, names):
        """A swap, or a longer cycle, in one line or through a spare name."""
        cycle = self.random.sample(names, self.random.randint(2, 4))
        if self.random.random() < 0.5:
            return [f"{', '.join(cycle)} = {', '.join([*cycle[1:], cycle[0]])}"]
        chain = ["spare", *cycle, "spare"]
        return [f"{target} = {source}" for target, source in pairwise(chain)]

    def ending(self):
        """Leaves old values in some states, and lets the stored values change places."""
        random, lines = self.random, []
        for state in random.sample(STORED[1:], random.choice([0, 1, 2, 2, 3])):
            sources = [f"old_{name}" for name in ("p", "g", *STORED) if name != state]
            lines.append(f"{state} = {self.moved(sources)}")
        if random.random() < 0.4:
            lines += self.rotation(STORED)
        return [f"    {line}" for line in lines]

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
        if roll < 0.28:
            return self.rotation(tensors)
        if roll < 0.33:
            a, b = random.sample(tensors, 2)
            value = random.choice([self.moved(tensors), self.value(TENSOR, 1)])
            return [f"{a}, {b} = {b}, {value}"]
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

    def further_statement(self, depth):
        random, roll = self.random, self.random.random()
        target = random.choice(
            [x for x, extent in self.names.items() if extent == TENSOR]
        )
        if roll < 0.3:
            tests = [
                "t == 2 and slow",
                "mean(g) > 0.537",
                f"not isfinite(sum({target}))",
            ]
            tests += ["t > 1 and amax(g, over='optimizer') > 47.3"] * (not depth)
            return [f"if {random.choice(tests)}:", "    skip()"]
        if roll < 0.4 and not depth:
            return ["own = tanh(own + lr * mean(tanh(g), over='group'))"]
        if roll < 0.5:
            return ["for dim in dims(p):",
                    f"    part[dim] = tanh(part[dim] + mean(unfold({target} + 0 * p, dim), dim=-1))",
                    f"    {target} = {target} + fold(part[dim], dim, shape(p))"]  # fmt: skip
        start = f"X = reshape(tanh({self.value(TENSOR, 1)} + 0 * p), (shape(p)[0], -1))"
        lines = [
            line for _ in range(2) for line in random.choice(ON_MATRICES).split("\n")
        ]
        return [start, *lines, f"{target} = {target} + reshape(X, shape(p))"]

    def block(self, depth):
        count = self.random.randint(1, 3) if depth else self.random.randint(3, 8)
        lines = []
        for _ in range(count):
            further = self.whole_language and self.random.random() < 0.15
            lines += self.further_statement(depth) if further else self.statement(depth)
        return [f"    {line}" for line in lines]


def random_spec(random, elementwise=False, whole_language=False):
    """With `whole_language`, also what the Python oracle lacks, such as random numbers."""
    writer = _Writer(random, elementwise, whole_language)
    body = writer.block(0)
    if writer.reducing and random.random() < 0.6:
        body += [f"    {line}" for line in writer.uneven_choice()]
    tensors = [name for name, extent in writer.names.items() if extent == TENSOR]
    last = f"    p = p - lr * tanh({' + '.join(tensors)})"
    ending = writer.ending()
    words = set(re.findall(r"\w+", " ".join([*body, *ending])))
    return "\n".join([
        HELPERS,
        "@optimizer",
        "def Random(",
        '    p, g, t, m=State("m", init=0.25), v=State("v", init=lambda p: p / 2),',
        '    n=State("n", init=lambda g: g), level=State("level", shape="scalar", init=1),',
        *(f"    {name}={x}," for name, x in FURTHER_ARGUMENTS.items() if name in words),
        "    *, lr=0.1, rho=0.6, decay=0.0, betas=(0.8, 0.7), fast=True, slow=False,",
        '    mode="a", rounds=2,' + " table=TABLE," * ("table" in words),
        "):",
        "    beta1, beta2 = betas",
        "    old_p, old_g, old_m, old_v, old_n = p, g, m, v, n",
        *body,
        "    m, v, n, level = tanh(m + g), v / (1 + Abs(v)), n, tanh(level)",
        last,
        *ending,
        *(random_patch(random) if whole_language and random.random() < 0.4 else ()),
        "",
    ])  # fmt: skip


def random_patch(random):
    """One that follows the step, and has methods."""

    def equation():
        target, other = random.sample(["p", "shadow"], 2)
        value = random.choice(BINARY[:3] + BINARY[5:9]).format(target, other)
        swap = f"{target}, {other} = {other}, {target}"
        return random.choice([swap, f"{target} = tanh({value})", f"{target} = {other}"])

    lines = []
    for method, mode in (("train", True), ("eval", False)):
        lines += [f"def {method}(p, shadow, training):", f"    if {'not ' * mode}training:",
                  f"        {equation()}", f"    training = {mode}"]  # fmt: skip
    return [
        *lines,
        '@patch(after="p", methods=(train, eval))',
        'def shadowed(p, shadow=State("shadow", init=lambda p: p), training=Shared("train_mode", True)):',
        "    assert training",
        "    shadow = blend(shadow, p - old(p))",
        f"    {random.choice(['p = blend(p, shadow)', 'shadow = blend(shadow, p)'])}",
        "Random = Random.patched(shadowed)",
    ]


def random_settings(random):
    switches = {name: random.random() < 0.5 for name in ("fast", "slow", "maximize")}
    return switches | {"decay": random.choice([0.0, 0.1]), "mode": random.choice("ab")}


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
