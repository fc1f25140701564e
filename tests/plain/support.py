"""Plain classes, and runs of them beside the reference and the full class."""

import functools

import torch

from optgen.checking.admission import accepted_shapes
from optgen.compiler import PLAIN_IMPLEMENTATIONS, build_plain_class
from tests.agreement import disagreement
from tests.support import SPECS, fed_step, params_of, random_tensors

VARIANTS = {name: {"implementation": name} for name in PLAIN_IMPLEMENTATIONS}
SHAPES = [(3, 4), (5,), (3, 4), (), (6, 2), (2, 3, 2), (3, 4)]


@functools.cache
def plain_class(name):
    return build_plain_class(SPECS[name])


def disagreements(spec, cls, settings, dtype=torch.float64, variants=VARIANTS, **more):
    found = disagreement(spec, cls, settings, variants, dtype, **more)
    assert found.keys() == variants.keys()
    return {name: finding for name, finding in found.items() if not finding.agrees}


def started(spec, cls, settings, dtype=torch.float32, shapes=SHAPES, **more):
    """An optimizer with two groups of seeded parameters, ready to step."""
    full = spec.build()
    shapes = accepted_shapes(full, settings, shapes) or accepted_shapes(full, settings)
    if spec.conventions.sparse == "only":
        shapes = [shape for shape in shapes if shape]
    params = random_tensors(shapes, dtype=dtype)
    if dtype.is_complex:
        params = [p + 1j * p.cos() for p in params]
    groups = [{"params": part} for part in (params[:-1], params[-1:]) if part]
    optimizer = cls(groups, **settings, **more)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def run(spec, optimizer, steps):
    """Seeded steps under a schedule. The second parameter misses the second step."""
    params = params_of(optimizer)
    for step in steps:
        grads = random_tensors([p.shape for p in params], 100 + step, torch.float64)
        for index, (p, grad) in enumerate(zip(params, grads, strict=True)):
            grad = (grad + 2j * grad.cos() if p.is_complex() else grad).to(p.dtype)
            if spec.conventions.sparse == "only":
                grad[step % len(grad)] = 0
                grad = grad.to_sparse(1)
            p.grad = None if (step, index) == (1, 1) else grad
        fed_step(optimizer)
        for group in optimizer.param_groups:
            if "lr" in group:
                group["lr"] *= 0.9
    return optimizer


def contents(optimizer):
    """All that a checkpoint holds, with the keywords that loading would add."""
    unset = {"capturable": False, "differentiable": False}
    groups = [
        unset | {k: v for k, v in group.items() if k not in ("foreach", "fused")}
        for group in optimizer.state_dict()["param_groups"]
    ]
    return groups, [dict(optimizer.state.get(p, {})) for p in params_of(optimizer)]


def assert_same_bits(ours, theirs):
    (our_groups, our_states), (their_groups, their_states) = map(
        contents, (ours, theirs)
    )
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(params_of(ours), params_of(theirs), **exactly)
    torch.testing.assert_close(our_states, their_states, **exactly)
    for a, b in zip(our_groups, their_groups, strict=True):
        assert a | {"params": None} == b | {"params": None}


def assert_bit_equal(spec, cls, settings, dtype, steps=4, **more):
    for name in ("single", "foreach"):
        ours, theirs = (
            run(
                spec,
                started(spec, each, settings, dtype, implementation=name, **more),
                range(steps),
            )
            for each in (cls, spec.build())
        )
        assert_same_bits(ours, theirs)
