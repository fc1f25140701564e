"""The reference interpreter, and so the reader, against the spec's text run as Python."""

import ast
import dataclasses
import inspect
from random import Random

import pytest
import torch

from optgen import Input, specs
from optgen.checking.reference import Reference
from optgen.language.source import Source
from optgen.specs.orthogonalization import newton_schulz
from tests.compiler.helpers import load
from tests.compiler.python_oracle import PythonOracle
from tests.compiler.random_specs import random_settings, random_spec
from tests.compiler.test_fuzz import EXAMPLES, SEED
from tests.support import ROOT, SPECS, WIDE, params_of, random_tensors

SHAPES = [(3, 5), (4,), (), (4, 2, 2), (5, 3)]
OTHER_VALUES = {
    "adjust_lr_fn": ["match_rms_adamw", "spectral_unclamped"], "mars_type": ["lion"],
    "betas_1d": [(0.5, 0.8)], "beta3": [0.7], "shampoo_beta": [0.7], "rank": [2],
    "t_alpha_beta3": [3], "warmup_steps": [3], "t0": [1], "clip_exp": [None],
    "max_precondition_dim": [2, 4], "preconditioning_compute_steps": [2],
    "momentum": [0, 0.5], "growth_rate": [1.5], "d0": [0.1], "delta": [2.2], "rho": [2.0],
    "scale_type": ["tensor"], "memory_save_mode": ["one_diag", "smart_one_diag"],
    "preconditioner_update_probability": [0.5], "clipping_threshold": [0.9],
}  # fmt: skip
PATCHES = [
    [specs.cautious, specs.clip_update],
    [specs.agc, specs.grams, specs.centralize],
    [specs.orthograd, specs.cautious_weight_decay, specs.trust_ratio],
]
BEYOND_THE_CATALOGUE = """
import sympy
from sympy import Heaviside, Mod, Piecewise, Rational, atan, cbrt, ceiling, erf, floor, oo, pi, sin

PAIRS = ((1, 2), (3, 4))

def spread(x, low=-1, *, high=2):
    return max(x, low, -oo), min(x, high)

@optimizer
def Base(p, g, t, m=State("m", init=1), v=State("v"), *, lr=0.1, mode="b", limit=None):
    a, b = spread(g, high=0.5)
    m *= -(a**2) ** 0.5 / 2 / 3 - 2**-t - -b
    m -= g % 0.7 + g // 0.3 - Mod(t, 2) + pow(abs(g), Rational(1, 3)) + cbrt(Abs(p))
    v = (-0.5 < g <= 0.5) - (not g > 1 or p > 0 and g > -1) + Heaviside(g) * sympy.pi
    v += Piecewise((sin(g), g < 0), (erf(g), g < 1), (atan(g) / pi, True))
    for scale, shift in PAIRS:
        v /= scale + floor(g) ** 2 + ceiling(p) ** 2 + shift
    if mode in ("a", "c"):
        update = m
    elif limit is None or norm(g) < limit:
        update = v = m - v
    else:
        update = g @ (g.T @ g + eye(shape(p)[-1])) if ndim(p) == 2 else -v
    p = p - lr * update + b * cast(g, "bfloat16")

@patch(after="update")
def smoothed(update, t, s=State("smooth", init=lambda g: g), *, keep=0.5):
    b = keep * s
    s = b + update / t
    update = s

Patched = Base.patched(smoothed)
"""


def started(cls, spec, settings, shapes):
    tensors = random_tensors(shapes, dtype=torch.float64)
    groups = [{"params": part} for part in (tensors[:-1], tensors[-1:]) if part]
    optimizer = cls(spec, groups, **settings)
    arguments = inspect.signature(spec.source.function).parameters.values()
    optimizer.input_keys = [
        x.default.key for x in arguments if type(x.default) is Input
    ]
    if spec.conventions.methods:
        optimizer.call("train")
    return optimizer


def step(optimizer, count):
    """The gradients are related, as real ones are, and the second of them goes missing."""
    params = params_of(optimizer)
    shapes = [p.shape for p in params]
    trends, noises = (random_tensors(shapes, x, torch.float64) for x in (99, count))
    for index, p in enumerate(params):
        p.grad = None if (count, index) == (2, 1) else trends[index] + noises[index]
    made_up = {"hessian": [x + 1 for x in noises], "loss": 20 / count}
    optimizer.step(**{key: made_up[key] for key in optimizer.input_keys})
    for group in optimizer.param_groups:
        group["lr"] *= 0.9


def assert_same(reference, oracle, place):
    pairs = [(key, x, oracle.shared[key]) for key, x in reference.shared.items()]
    for ours, python in zip(params_of(reference), params_of(oracle), strict=True):
        found, expected = reference.state[ours], oracle.state[python]
        pairs.append((f"p {tuple(ours.shape)}", ours, python))
        pairs += [(f"{k} {tuple(ours.shape)}", found[k], expected[k]) for k in found]
    for name, ours, python in pairs:
        ours, python = (torch.as_tensor(x, dtype=torch.float64) for x in (ours, python))
        assert ours.shape == python.shape, (name, place)
        error = (ours - python).abs().max()
        assert error <= 1e-11 * python.abs().max(), (name, place, float(error))


def assert_reads_as_python(spec, settings, shapes=SHAPES, steps=4):
    both = [started(cls, spec, settings, shapes) for cls in (Reference, PythonOracle)]
    for count in range(1, steps + 1):
        for optimizer in both:
            step(optimizer, count)
        assert_same(*both, f"step {count} with {settings}")
    for method in reversed(spec.conventions.methods):
        for optimizer in both:
            optimizer.call(method.__name__)
        assert_same(*both, f"{method.__name__}() with {settings}")


def python_takes(spec, settings, *shapes):
    """The spec's asserts may refuse, and Python has no `shape(p)[0]` of a 0-d tensor."""
    try:
        step(started(PythonOracle, spec, settings, shapes), 1)
    except AssertionError:
        return False
    except IndexError:
        assert () in shapes
        return False
    return True


def other_values(name, default):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(default, bool):
        return [not default]
    if default == 0:
        return [0.1]
    return [2] if isinstance(default, int) else []


def settings_of(spec, count):
    """The defaults, and then seeded mixtures of other values that the asserts allow."""
    arguments = inspect.signature(spec.source.function).parameters
    defaults = {n: a.default for n, a in arguments.items() if a.kind is a.KEYWORD_ONLY}
    base = {n: 0.01 for n, x in defaults.items() if x is inspect.Parameter.empty}
    others = {
        n: other_values(n, x) for n, x in (defaults | {"maximize": False}).items()
    }
    found, random = [base], Random(spec.name)
    for _ in range(10 * count):
        settings = base | {
            name: random.choice(values)
            for name, values in others.items()
            if values and random.random() < 0.6
        }
        if settings not in found and python_takes(spec, settings, SHAPES[0]):
            found.append(settings)
        if len(found) == count:
            break
    return found


def uncast(x, dtype):
    return x


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.one_in(2)
def test_a_catalogue_spec_reads_as_python(name, monkeypatch):
    spec = dataclasses.replace(SPECS[name])
    # Muon's rounds run in float64 too, where rounding hides no misreading.
    if helper := spec.source.function.__globals__.get("orthogonalized"):
        for each in (helper, helper.__globals__["bfloat16_norm"]):
            monkeypatch.setitem(each.__globals__, "cast", uncast)
    if name == "MuonAdamW":  # Python would round its step, which the language widens.
        monkeypatch.setitem(newton_schulz.__globals__, "cast", uncast)
    tried = settings_of(spec, 24 if WIDE else 4)
    assert len(tried) > 1
    for settings in tried:
        shapes = SHAPES
        if not python_takes(spec, settings, *shapes):
            shapes = [shape for shape in shapes if python_takes(spec, settings, shape)]
        assert_reads_as_python(spec, settings, shapes)


@pytest.mark.parametrize("base", ["AdamW", "SGD", "Lion"])
@pytest.mark.parametrize("patches", PATCHES, ids=lambda patches: patches[0].name)
def test_a_patched_spec_reads_as_python(base, patches):
    spec = SPECS[base].patched(*patches)
    assert_reads_as_python(spec, {"lr": 0.1, "weight_decay": 0.2})


@pytest.mark.parametrize("settings", [{}, {"mode": "c"}, {"limit": 3.0}], ids=str)
def test_what_the_catalogue_does_not_use_reads_as_python(tmp_path, settings):
    assert_reads_as_python(load(tmp_path, BEYOND_THE_CATALOGUE), settings)


@pytest.mark.parametrize("index", range(max(15, EXAMPLES // 4)))
def test_a_random_spec_reads_as_python(tmp_path, index):
    random = Random(f"oracle {SEED} {index}")
    text = random_spec(random)
    print(text)
    assert_reads_as_python(load(tmp_path, text), random_settings(random), steps=3)


@pytest.mark.parametrize(
    "written, misread",
    [
        ("/ 2 / 3", "/ (2 / 3)"),
        ("(not g > 1 or (p > 0 and g > -1))", "((not g > 1 or p > 0) and g > -1)"),
        ("-0.5 < g <= 0.5", "-0.5 < g"),
        ("spread(g, high=0.5)", "spread(g)"),
        ("update = v = m - v", "v = m - v; update = m - v"),
    ],
)
def test_a_fault_in_the_reader_is_caught(tmp_path, monkeypatch, written, misread):
    read = Source.tree.func

    def misreading(source):
        tree = read(source)
        text = ast.unparse(tree)
        if written not in text:
            return tree
        wrong = ast.parse(text.replace(written, misread)).body[0]
        for node in ast.walk(wrong):
            ast.copy_location(node, tree)
        return wrong

    monkeypatch.setattr(Source, "tree", property(misreading))
    with pytest.raises(AssertionError, match="step 1"):
        assert_reads_as_python(load(tmp_path, BEYOND_THE_CATALOGUE), {})


def test_the_oracle_takes_only_declarations_and_random_numbers_from_optgen():
    imported = {
        ast.unparse(node)
        for path in (ROOT / "tests" / "compiler").glob("python_*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert {x for x in imported if "optgen" in x} == {
        "from optgen import Input, Shared, State",
        "from optgen.checking.reference_draws import drawn",
    }
