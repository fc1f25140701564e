"""Specs from text, and the ways to run one."""

import importlib
import textwrap

import torch

from optgen.cli import main
from optgen.compiler import IMPLEMENTATIONS, analyse
from optgen.targets import resolve
from tests.agreement import disagreement
from tests.configurations import configurations

IMPORTS = (
    "from sympy import Abs, Max, Min, atan2, cos, exp, log, sign, sqrt, tanh\n"
    "from optgen import *\n"
)
PLAIN = """\
from sympy import sqrt

from optgen import State, optimizer


@optimizer
def Plain(p, g, t, v=State("square"), *, lr=0.1, beta=0.75, eps=1e-8):
    "Divides by a running root mean square."
    v = beta * v + (1 - beta) * g**2
    update = g / (sqrt(v) + eps)
    p = p - lr * update
"""
PLAIN_FIRST_STEP = -0.2
"""Where `Plain` takes a weight of 0 with any positive gradient."""


def spec_file(folder, text, name="trial.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def load(folder, text):
    """The last spec of `text`, which needs no imports."""
    return resolve([str(spec_file(folder, IMPORTS + textwrap.dedent(text)))])[0].specs[
        -1
    ]


def variants(spec):
    plain = {name: {"implementation": name} for name in IMPLEMENTATIONS}
    if analyse(spec).decomposes:
        return plain
    return plain | {
        f"{k}, capturable": v | {"capturable": True} for k, v in plain.items()
    }


def assert_agrees(spec, settings=None, dtype=torch.float64, refusal=None, **more):
    """Without `settings`, at the defaults and with each switch alone.

    Returns whether every variant ran. Only one that raises with `refusal` need not.
    """
    ran = True
    cls = spec.build()
    for each in settings or configurations(analyse(spec), cls, 0):
        found = disagreement(spec, cls, each, variants(spec), dtype, **more)
        faults = {name: x.fault for name, x in found.items() if x.fault}
        refused = {name: x for name, x in faults.items() if refusal and refusal in x}
        assert faults == refused, (each, faults)
        ran &= not refused
    return ran


def first_step(cls):
    p = torch.zeros(3)
    p.grad = torch.full((3,), 2.0)
    cls([p], implementation="single").step()
    return p[0].item()


def optgen(*words):
    return main([str(word) for word in words])


def imported(out):
    importlib.invalidate_caches()
    return importlib.import_module(out.name)
