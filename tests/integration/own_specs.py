"""A user's specs, with the reductions that the catalogue has least of."""

from sympy import Abs, sqrt

from optgen import State, amax, amin, mean, ndim, norm, optimizer, sum
from optgen.specs.adamw import AdamW
from optgen.specs.patches import agc, centralize, clip_update, orthograd, trust_ratio


@optimizer
def Extremes(
    p, g, t, m=State("momentum"), peak=State("peak", shape="scalar"), *, lr=0.1
):
    m = 0.9 * m + g
    peak = 0.5 * peak + amax(Abs(m)) - amin(m)
    p = p - lr * m / (1 + peak + amax(Abs(g), over="group"))


@optimizer
def Axes(p, g, t, *, lr=0.1):
    if ndim(p) > 1:
        g = (g - mean(g, dim=0)) / (1 + amax(Abs(g), dim=-1) + norm(g, dim="unit"))
    p = p - lr * g / sqrt(1 + sum(g**2, over="optimizer") + mean(p**2, over="group"))


@optimizer
def Gram(p, g, t, m=State("momentum"), size=State("size", shape="scalar"), *, lr=0.1):
    assert ndim(p) == 2
    m = 0.9 * m + g
    size = size + norm(m)
    p = p - lr * (m @ m.T @ m) / size**3


@optimizer
def ClippedGram(p, g, t, *, lr=0.1):
    assert ndim(p) == 2
    cubed = g @ g.T @ g
    p = p - lr * cubed / norm(cubed, over="group")


Patched = AdamW.patched(agc, centralize, orthograd, trust_ratio, clip_update)
OWN = {spec.name: spec for spec in (Extremes, Axes, Gram, ClippedGram, Patched)}
