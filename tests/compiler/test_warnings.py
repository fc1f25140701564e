"""A slip, or Python that means something else here, gets a warning. `§` marks its place."""

import pytest

from optgen import SpecWarning, specs
from optgen.compiler import analyse
from optgen.language.declarations import Patch
from optgen.targets import resolve
from tests.compiler.helpers import optgen, spec_file
from tests.support import SPECS, algorithm

IMPORTS = "from sympy import sqrt\nfrom optgen import State, mean, norm, numel, optimizer, shape\n"
HELPER = "def doubled(x):\n    x *= §2\n    return x\n"


def trial(body, arguments="*, lr=0.1", helper=""):
    lines = "\n".join(f"    {line}" for line in body.split("\n"))
    return f"{IMPORTS}{helper}@optimizer\ndef Trial(p, g, t, {arguments}):\n{lines}\n"


SLIPS = [
    (trial("p = p - lr * g", "*, lr=0.1, §eps=1e-8"), "reads the hyperparameter `eps`"),
    (trial("assert eps > 0\np = p - lr * g", "*, lr=0.1, §eps=1e-8"), "hyperparameter `eps`"),
    (trial("b1, b2 = §betas\nassert b2 < 1\np = p - b1 * g", "*, betas=(0.9, 0.99)"), "value of `b2`"),
    (trial("g_hat = §g / (1 - lr**t)\np = p - lr * g"), "value of `g_hat`"),
    (trial("p = p - lr * g\ng = §g + lr * p"), "value of `g`"),
    (trial("u = §2 * g\nu = 3 * g\np = p - lr * u"), "value of `u`"),
    (trial("m_new = m + g\np = p - m_new", '§m=State("m")'), "`m` is never assigned"),
    (trial("p = §p - (bias_lr or lr) * g", "*, lr=1e-3, bias_lr=None"), "give 1 or 0"),
    (trial("rate = §bias_lr or lr\np = p - rate * g", "*, lr=1e-3, bias_lr=None"), "give 1 or 0"),
    (trial("p = §p - (t > 1 and lr) * g"), "give 1 or 0"),
    (trial("p = p - lr * g / norm(g, §2)"), "2 is a dimension"),
    (trial("p = p - lr * §sum(g)"), "Python's `sum`"),
    (trial("old = p\np -= §lr * g\np = p + (p - old)"), "would change `old` too"),
    (trial("m = g\ng *= §lr\np = p - g", 'm=State("m"), *, lr=0.1'), "would change `m` too"),
    (trial("p = p - lr * doubled(g) - g", helper=HELPER), "would change `g` too"),
    (trial("g = g.T\np = §p - lr * shape(g)[0] * g.T"), "gives the parameter's sizes"),
    (trial("m = mean(g)\np = §p - norm(m)", 'm=State("m")'), "counts it once for each element"),
    (trial("m = m + g\np = p - m", '§m=State("m", init=lambda a: a or a), *, a=None'), "give 1 or 0"),
    (trial("m = m + g\nu = g if on else m\nu *= §2\np = p - u", 'm=State("m"), *, on=True'), "would change `m` too"),
    (trial("m = m + g\nu = m.T\nu *= §2\np = p - u.T", 'm=State("m")'), "would change `m` too"),
    (trial("if t == 1:\n    m = 1\nelse:\n    m = m + g\np = §p - norm(m)", 'm=State("m")'), "counts it once"),
]  # fmt: skip
SOUND = [
    trial("assert numel(p) < largest\np = p - g", "*, largest=100"),
    trial("_, columns = shape(p)\np = p - lr * g / columns"),
    trial("p = p - lr * (g + p - start)", 'start=State("start", init=lambda p: p), *, lr=0.1'),
    trial("m = m + g\np = p - m", 'm=State("m", init=lambda first: first), *, first=0.1'),
    trial("if decay or t > 1:\n    p = p - (t > 2 or on) * g", "*, decay=0.1, on=True"),
    trial("p = p - g / norm(g, dim=1) / mean(g, 0) * lr"),
    trial("m *= lr\nm += g\nu = m\nu = u * 2\np -= u", 'm=State("m"), *, lr=0.1'),
    trial("x = g\nfor i in range(3):\n    p = p - x\n    x = lr * x"),
]  # fmt: skip


def written(text, tmp_path):
    return spec_file(tmp_path, text.replace("§", ""))


@pytest.mark.parametrize("text, words", SLIPS, ids=[words for _, words in SLIPS])
def test_a_slip_gets_one_warning_at_its_place(text, words, tmp_path):
    path = written(text, tmp_path)
    with pytest.warns(SpecWarning) as caught:
        resolve([str(path)])[0].specs[0].build()
    (message,) = [str(each.message) for each in caught]
    *above, before = text.partition("§")[0].split("\n")
    assert message.startswith(f"{path}:{len(above) + 1}:{len(before) + 1}: warning: ")
    assert words in message and message.endswith("^")


@pytest.mark.parametrize("text", SOUND)
def test_a_sound_spec_gets_none(text, tmp_path):
    spec = resolve([str(written(text, tmp_path))])[0].specs[0]
    assert list(map(str, analyse(spec).warnings)) == []


def test_generate_and_verify_warn_and_only_strict_fails(tmp_path, capsys):
    path = written(SLIPS[0][0], tmp_path)
    assert optgen("generate", path, "--out", tmp_path / "out", "--only", "single") == 0
    assert f"{path}:4:31: warning: " in capsys.readouterr().err
    assert optgen("verify", path, "--only", "single") == 0
    assert f"{path}:4:31: warning: " in capsys.readouterr().out
    assert optgen("verify", path, "--only", "single", "--strict") == 1


def test_the_catalogue_is_clean():
    assert [str(each) for name in SPECS for each in algorithm(name).warnings] == []


@pytest.mark.parametrize("base", ["AdamW", "SGD", "Muon"])
def test_its_patches_are_clean(base):
    patches = [getattr(specs, name) for name in dir(specs)]
    patched = [SPECS[base].patched(each) for each in patches if isinstance(each, Patch)]
    assert [str(each) for spec in patched for each in analyse(spec).warnings] == []
