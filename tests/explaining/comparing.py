"""Holds a pruned program, and a printed algorithm, to the reference on the whole spec."""

from contextlib import contextmanager
from unittest import mock

import torch

from optgen.checking import reference
from optgen.checking.admission import Admission
from optgen.checking.casts import without_casts
from optgen.checking.reference_draws import drawn
from optgen.checking.settings import Space
from optgen.explaining.display import listing_of
from optgen.explaining.layout import for_paper
from optgen.explaining.pruning import pruned
from optgen.explaining.reading import sources
from optgen.language.reader import read_spec
from tests.explaining.tex_reader import SEED, PrintedOptimizer
from tests.support import random_tensors

STEPS = 6


def choices(program, combinations):
    """Settings under which each term counts: alone, with each switch, and mixed."""
    space = Space(program, Admission(program).allows, {"maximize": False})
    loud = space.loud()
    alone = filter(None, (space.turned(loud, each) for each in space.switches(loud)))
    zeros = (loud | edit for edit in space.edits(loud))
    for settings in (loud, *space.combinations(loud, combinations, 0), *alone, *zeros):
        settings = {k: x for k, x in settings.items() if k != "maximize"}
        yield settings | ({"seed": SEED} if program.draws else {})


def stays_finite(program, settings, shape):
    """Where it does not, the algebra of real numbers says nothing."""
    return all(p.isfinite().all() for _, p, _ in _run(program, settings, shape))


def _run(program, settings, shape):
    """Each step's gradient and inputs, and the reference after it."""
    (p,) = random_tensors([shape], 0, torch.float64)
    own = {h.name: settings[h.name] for h in program.hyperparameters}
    optimizer = reference.Reference(without_casts(program, torch.float64), [p], **own)
    methods = [method.name for method in program.methods]
    if "train" in methods:
        optimizer.call("train")
    for step in range(STEPS):
        p.grad, tensor = random_tensors([shape] * 2, step + 1, torch.float64)
        inputs = {
            x.key: 1.5 + step if x.is_scalar else tensor.abs() for x in program.inputs
        }
        optimizer.step(
            **{k: [x] if torch.is_tensor(x) else x for k, x in inputs.items()}
        )
        yield optimizer, p, inputs
    if "eval" in methods:
        optimizer.call("eval")
        yield optimizer, p, None


def _assert_close(found, expected, what):
    torch.testing.assert_close(
        found, expected, rtol=1e-7, atol=1e-9, msg=lambda x: f"{what}: {x}"
    )


def assert_pruning_keeps_the_meaning(program, settings, fixed, shape):
    cut = pruned(program, {key: settings[key] for key in fixed})
    firsts = {}
    runs = (_run(each, settings, shape) for each in (program, cut))
    for (whole, p, _), (part, q, _) in zip(*runs, strict=True):
        firsts |= whole.allocated.get(p, {})
        _assert_close(q, p, settings)
        for key, tensor in whole.state[p].items():
            # A state that pruning has dropped must never leave its first value.
            expected = part.state[q].get(key, firsts.get(key))
            _assert_close(expected, tensor, key)


@contextmanager
def _as_defaults(spec, settings):
    functions = [source.function for source in sources(spec)]
    before = [function.__kwdefaults__ for function in functions]
    for function in functions:
        code = function.__code__
        own = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        function.__kwdefaults__ = {key: settings[key] for key in own}
    try:
        yield
    finally:
        for function, defaults in zip(functions, before, strict=True):
            function.__kwdefaults__ = defaults


def printed(spec, settings, fixed):
    """The algorithm with `settings` as its defaults, and those of them that are `fixed` set."""
    with _as_defaults(spec, settings):
        return for_paper(listing_of(spec, {key: settings[key] for key in fixed}))


def _any_call(op, sizes, seed, position, call, key):
    """A paper does not number its draws."""
    return drawn(op, sizes, seed, position, 0, key)


@mock.patch.object(reference, "drawn", _any_call)
def assert_print_keeps_the_meaning(spec, settings, latex, shape):
    program = read_spec(spec)
    paper = PrintedOptimizer(latex, *random_tensors([shape], 0, torch.float64))
    for optimizer, p, inputs in _run(program, settings, shape):
        if inputs is None:
            paper.call("eval")
        else:
            if not paper.has_started:
                paper.start(p.grad)
                if "train" in paper.functions:
                    paper.call("train")
            paper.step(p.grad, **inputs)
        weights, *states = paper.states.values()
        _assert_close(weights, p, settings)
        held = [y for x in states for y in (x if isinstance(x, tuple) else [x])]
        for key, first in optimizer.allocated.get(p, {}).items():
            tensor = optimizer.state[p][key]
            assert tensor.equal(first) or any(_is_like(x, tensor) for x in held), key


def _is_like(value, tensor):
    value = torch.as_tensor(value, dtype=torch.float64)
    fits = value.numel() == tensor.numel()
    return fits and value.flatten().allclose(tensor.flatten(), 1e-7, 1e-9)
