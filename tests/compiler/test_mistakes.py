"""A mistake gets its file, line and column, a caret and a remedy. `§` marks the place."""

import pytest

from optgen import limits
from tests.compiler.helpers import optgen, spec_file

HEAD = "import torch\nfrom sympy import sqrt\nfrom optgen import *\n"
START = "@optimizer\ndef Trial(p, g, t, *, lr=0.1, momentum=0.9, on=True):\n"

IN_THE_BODY = [
    ("p = p - §momentun * g", "did you mean `momentum`?"),
    ("β = 2; p = p - β * §lrr", "did you mean `lr`?"),
    ("p = p - (g) §^ 2", "write `**`"),
    ("p = p - (§lr or 0.5) * g", "only true or false"),
    ("p = p - §g.sqrt()", "write `sqrt(...)`, with `from sympy import sqrt`"),
    ("p = p - §torch.sqrt(g)", "write `sqrt(...)`, with `from sympy import sqrt`"),
    ("p = p - §torch.where(g > 0, g, 0)", "a if test else b"),
    (
        "p = p - §torch.randn_like(p)",
        "`randn(shape(p))`, with `from optgen import randn, shape`",
    ),
    (
        "p = p - §g.clamp(0, 1)",
        "`Min(Max(x, low), high)`, with `from sympy import Max, Min`",
    ),
    ("p = p - §torch.linalg.cholesky(g)", "`from optgen import cholesky`"),
    ("p = p - §torch.linalg.inv(g)", "solve(a, eye(n))"),
    ("p = p - §torch.fft.fft(g)", "the language has no `fft"),
    ("p = p - g[§:2]", "no slices; write `a, b = split("),
    ("p = p - g[§:, 1:]", "no slices"),
    ("p = §p - g[0]", "`take(x, order)`"),
    ("p = §old(g)", "the parameter or of a state"),
    ("p = §g if given(lr) else p", "an `Input`"),
    ("p = §skip()", "a statement of its own"),
    ("§skip()\np = g", "under a test"),
    (
        "for i in range(lr):\n    if on:\n        §skip()\np = g",
        "outside any counted loop",
    ),
    (
        "for i in range(lr):\n    g = §g + rand((1,))\np = g",
        "same numbers in each round",
    ),
    ("p = §randn(3)", "a tuple of sizes"),
    ("p = §randn(shape(p), key=g)", "is one number"),
    ("for a in §lr:\n    g = a * g\np = g", "only a tuple has a length"),
    ("p = §g * (1, 2)[norm(g)]", "index of a counted loop"),
    ("p = §permute(g, (0, 0))", "each dimension once"),
    ("p = §concat(g)", "a tuple of tensors"),
    ("§p.add_(g)", "`.add_`"),
    ("p = p - §Max(g, 0)", "add `from sympy import Max`"),
    ("p = p - §lr(g)", "is a `*` missing?"),
    ("if on:\n    u = g\np = p - §u", "only one branch of the `if` on line 6"),
    ("m = §m + g\np = p - m", 'm=State("m")'),
    ("§while t > 0:\n    p = p - g", "for _ in range"),
    ("§return p - g", "assign the parameter"),
    ("§p - g", "write `name = ...`"),
    ("if §g > 0:\n    p = p - g", "element by element"),
    ("assert §norm(g) > 0\np = p - g", "not tensors"),
    ("§p[0] = g", "only a name can be assigned"),
    ("a, b = §lr\np = p - a", "only a tuple"),
    ("p = p - §mean(g, dim=(0, lr))", "must be a constant"),
    ("p = §p - mean(g, dim=t)", "follow from hyperparameters and shapes"),
    ("p = p - §sqrt(g, 2)", "takes 1 argument"),
    ("p = §p - 'g'", "a string"),
    ("p = p - §(g", "syntax error"),
    (
        f"for _ in §range({10**12}):\n    p = p - g",
        f"the limit is {limits.UNROLLED} rounds",
    ),
]
IN_THE_FILE = [
    ("@optimizer\ndef Trial(p, g, t, §m=State('m')):\n    p = p - g", "`m` is never used"),
    ("@optimizer\ndef Trial(p, g, t, §h=Input('h')):\n    p = g", "`h` is never used"),
    ("@optimizer\ndef Trial(p, g, t, h=Input('h')):\n    h = §2 * h\n    p = h", "read-only"),
    ("@optimizer\ndef Trial(p, g, t, §h=Input('closure')):\n    p = h", "'closure' is taken"),
    ("@optimizer\ndef Trial(p, g, t, q=State('q', per_dim=True)):\n    p = §q[t]", "for dim in dims(p)"),
    ("@optimizer\ndef Trial(p, g, t, q=State('q', per_dim=True)):\n    §q = p = g", "assign a part"),
    ("@optimizer\ndef Trial(p, g, t, §r=Shared('r'), s=Shared('s', over='group')):\n    r = s\n    p = g", "is shared"),
    ("@optimizer\n§def Trial(p, g, t):\n    u = p - g", "never updated"),
    ("@optimizer\n§def Trial(p, g):\n    p = p - g", "three arguments"),
    ("@optimizer\ndef Trial(p, g, t, §lr=0.1):\n    p = p - g", "come after a `*`"),
    ("@optimizer\ndef Trial(p, g, t, *, §fused=1):\n    p = p - g", "`fused` is taken"),
    ("@optimizer\ndef Trial(p, g, t, *, §params=1):\n    p = p - g", "`params` is taken"),
    ("@optimizer\ndef Trial(p, g, t, m=State('m'), §v=State('m')):\n    p = m + v", "'m' is taken"),
    ("@optimizer\ndef Trial(p, g, t, m=State('m', init=§p)):\n    p = m", "init=lambda p: p"),
    ("@§optimizer(papers='')\ndef Trial(p, g, t):\n    p = g", "did you mean `paper`?"),
    ("§@optimizer\nasync def Trial(p, g, t):\n    p = g", "a plain `def`"),
    ("@optimizer(methods=(1,))\n§def Trial(p, g, t):\n    p = g", "expected a function"),
    ("from sympy import diff\n" + START + "    p = §diff(g, g)", "`sympy.Lambda`"),
    ("from sympy import *\nx = Symbol('x')\nf = Lambda(x, diff(Abs(x)))\n" + START + "    p = §f(g)", "real=True"),
    ("§import no_such_module", "install it"),
    ("§from optgen import Stat", "did you mean `State`?"),
    ("def f(x):\n    return §f(x)\n" + START + "    p = f(g)", "calls itself"),
    ("§def f(x):\n    x = 2 * x\n" + START + "    p = f(g)", "must return a value"),
    ("from optgen.specs import AdamW\n@§patch(after='step')\ndef f(g):\n    g = -g\nA = AdamW.patched(f)", "AdamW has: p, g, t, m, v"),
    ("from optgen.specs import AdamW\n@patch(after='g')\ndef f(g, *, §eps=1):\n    g = -g\nA = AdamW.patched(f)", "AdamW has: p, g, t, m, v"),
]  # fmt: skip


def in_body(body):
    return START + "\n".join(f"    {line}" for line in body.split("\n"))


def refusal(text, tmp_path, capsys):
    path = spec_file(tmp_path, text.replace("§", "") + "\n")
    assert optgen("generate", path, "--out", tmp_path / "out") == 1
    assert not (tmp_path / "out").exists()
    return path, capsys.readouterr().err


@pytest.mark.parametrize(
    "text, remedy",
    [(in_body(body), remedy) for body, remedy in IN_THE_BODY] + IN_THE_FILE,
    ids=[remedy for _, remedy in IN_THE_BODY + IN_THE_FILE],
)
def test_a_mistake_gets_its_place_and_remedy(text, remedy, tmp_path, capsys):
    path, error = refusal(HEAD + text, tmp_path, capsys)
    *above, before = (HEAD + text).partition("§")[0].split("\n")
    message, line, caret = error.splitlines()
    assert message.startswith(f"{path}:{len(above) + 1}:{len(before) + 1}: ")
    assert remedy in message
    assert line == "    " + path.read_text().split("\n")[len(above)]
    assert caret == " " * (4 + len(before)) + "^"


DOUBLING = "def f0(x):\n    return x + 1\n" + "".join(
    f"def f{i + 1}(x):\n    return f{i}(x) + f{i}(-x)\n" for i in range(30)
)
TOO_MUCH = {
    "equations": (in_body("p = p - g\n" * (limits.EQUATIONS + 1)), "too large"),
    "nested loops": (in_body("for i in range(99):\n for j in range(99):\n  for k in range(99):\n   p = p - g"), "too large"),
    "doubling helpers": (DOUBLING + in_body("p = f30(g)"), "too large"),
    "a long sum": (in_body("p = g" + " + g" * 300), "nests deeper"),
    "a huge sum": (in_body("p = g" + " + g" * 50_000), "nests too deeply"),
    "brackets": (in_body("p = " + "(" * 500 + "g" + ")" * 500), "nested"),
    "branches": (in_body("".join(" " * i + "if on:\n" for i in range(60)) + " " * 60 + "p = g"), "nest deeper"),
}  # fmt: skip


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_spec_past_the_limits_is_refused(case, tmp_path, capsys):
    text, reason = TOO_MUCH[case]
    path, error = refusal(HEAD + text, tmp_path, capsys)
    assert error.startswith(f"{path}:") and reason in error.splitlines()[0]
    assert len(error) < 1000


@pytest.mark.parametrize("command", ["verify", "explain"])
def test_other_commands_report_mistakes_alike(command, tmp_path, capsys):
    path = spec_file(tmp_path, HEAD + in_body("p = p - g ^ 2"))
    assert optgen(command, path) == 1
    assert capsys.readouterr().err.startswith(f"{path}:6:15: ")


def test_an_unknown_target_gets_the_near_match(capsys):
    assert optgen("explain", "adafactr") == 1
    assert "did you mean `Adafactor`?" in capsys.readouterr().err
