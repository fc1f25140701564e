"""A built class is pickled as its spec. `tests/released/` has the older pickles."""

import copy
import dataclasses
import json
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import sympy
import torch

from optgen import compiler
from optgen.errors import OptgenError
from optgen.language.expressions import call
from optgen.language.program import Hyperparameter
from optgen.language.reader import read_spec
from optgen.pickling import spec_json
from optgen.pickling.spec_json import FORMAT, from_json, to_json
from optgen.specs import patches
from tests.compiler.helpers import PLAIN, PLAIN_FIRST_STEP, first_step, load
from tests.compiler.random_specs import random_spec
from tests.support import SPECS, WIDE

SAMPLE = (Path(__file__).parent / "pickled_spec_format_1.json").read_text()
"""Users hold pickles like it, so it is never edited. A new format gets a new sample."""
OPERATIONS = """Abs/1 Max/2 Min/2 add/2 argsort/1 cast/2 div/2 eigh/1 eq/2 exp/1 eye/1
false/0 first/1 floor_divide/2 ge/2 gt/2 is_sparse/1 is_tensor/1 item/2 item/3 le/2
leading/2 log/1 logical_and/2 logical_not/1 logical_or/2 lt/2 machine_eps/1 matmul/2
mean/3 mul/2 ndim/1 ne/2 neg/1 none/0 norm/3 numel/1 option/1 pow/2 qr/1 remainder/2
reshape/2 shape/1 sign/1 sqrt/1 sub/2 sum/3 svd/1 take/2 transpose/1 true/0 tuple/2
where/3""".split()


def unpickled(text):
    """The class of a pickle that is spelt out, as a user's is on the disk."""
    data = text.encode()
    argument = pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
    return pickle.loads(b"coptgen.pickling\nload_spec_class\n(" + argument + b"tR.")


def source(program):
    return compiler.module_source([program], "trial")


def assert_survives(spec):
    program = read_spec(spec)
    loaded = from_json(to_json(program))
    assert loaded.body == program.body and loaded.methods == program.methods
    assert to_json(loaded) == to_json(program)
    assert source(loaded) == source(program)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.one_in(5)
def test_the_catalogue_generates_the_same_source_once_loaded(name):
    assert_survives(SPECS[name])


def test_a_patched_spec_does_too():
    assert_survives(
        SPECS["AdamW"].patched(patches.cautious, patches.agc, name="Careful")
    )


@pytest.mark.parametrize("seed", range(200 if WIDE else 6))
def test_a_random_spec_does_too(tmp_path, seed):
    random = Random(seed)
    while True:
        spec = load(tmp_path, random_spec(random))
        try:
            compiler.analyse(spec)
        except OptgenError as error:
            assert "do this operation inside each arm" in str(error)
        else:
            return assert_survives(spec)


def test_numbers_are_exact_and_nothing_is_evaluated(tmp_path):
    text = """
    import sympy
    NAN, LONG, HUGE = float("nan"), sympy.Float("0.1", 40), sympy.Integer(10) ** 30

    @optimizer
    def Odd(p, g, t, *, a=1.0, b=NAN, c=(float("-inf"), 5e-324), d=0.1 + 0.2, e="\\ud800é"):
        u = (p + g) - p + 0 * g + 1 * g + g * 1.0 + (2 + 3) + g / g + g**1 - (-1) * g
        u = Min(u, float("inf")) + Max(u, -1e999) + (NAN if a > 1 else 1.7976931348623157e308)
        u = u + sympy.E * sympy.GoldenRatio + sympy.cbrt(g) + 5e-324 + HUGE + 2**53 + 1
        p = p - a * b * c[0] * d * (u if e == "1" else 0.30000000000000004)
    """
    spec = load(tmp_path, text)
    assert_survives(spec)
    defaults = [h.default for h in from_json(to_json(read_spec(spec))).hyperparameters]
    assert repr(defaults) == repr(
        [1.0, math.nan, (-math.inf, 5e-324), 0.1 + 0.2, "\ud800é"]
    )
    longer = read_spec(load(tmp_path, text.replace("5e-324 + HUGE", "LONG")))
    assert source(from_json(to_json(longer))) == source(longer)


def test_an_expression_of_any_depth_is_stored():
    program, deep = read_spec(SPECS["SGD"]), sympy.Symbol("g")
    for _ in range(2 * sys.getrecursionlimit()):
        deep = call("tanh", deep)
    body = (dataclasses.replace(program.body[-1], value=deep),)
    text = to_json(dataclasses.replace(program, body=body))
    assert to_json(from_json(text)) == text


def test_group_constants_and_declarations_keep_their_values(tmp_path):
    text = """
    import collections, numpy, sympy
    Pair = collections.namedtuple("Pair", "a b")
    CONSTANTS = {
        "list": [1, [2.0, "x"], (None, True)], "dict": -0.0, "function": float("inf"),
        "big": 2**70 + 1, "pair": Pair(1, float("nan")), "third": sympy.Rational(1, 3),
        "symbolic": [sympy.Integer(2), sympy.Float(1 / 3), sympy.Float(1 / 3, 3)],
    }

    @optimizer(group_constants=CONSTANTS, unpatchable={"m": ValueError("no")})
    def Constants(p, g, t, m=State("m", numpy.float64(0.5), keepdim=numpy.True_)):
        m = m + g
        p = p - m
    """
    spec = load(tmp_path, text)
    cls, loaded = spec.build(), compiler.build_class(
        from_json(to_json(read_spec(spec)))
    )
    ours, theirs = (each([torch.ones(1)]).defaults for each in (loaded, cls))
    assert repr(ours) == repr(theirs) and ours["big"] == 2**70 + 1
    assert first_step(loaded) == first_step(cls) == -2.5


def test_the_sample_opens_and_steps():
    p = torch.tensor([1.0, -2.0], dtype=torch.float64)
    p.grad = torch.tensor([2.0, 4.0], dtype=torch.float64)
    optimizer = unpickled(SAMPLE)([p], lr=0.1, implementation="single")
    expected, m, level = p.clone(), p / 2, 0.0
    for t in (1, 2):
        optimizer.step()
        m, level = 0.25 * m + 0.75 * p.grad, level + 0.25 * 10
        expected -= 0.1 * (m / level ** (1 / 3) - math.pi / t).clamp(min=-2)
    optimizer.freeze()
    optimizer.step()
    torch.testing.assert_close(p, expected, rtol=1e-14, atol=0)
    assert optimizer.param_groups[0]["sizes"] == [1, (2.5, None)]
    with pytest.raises(ValueError, match="2 is too large"):
        type(optimizer)([p], lr=2, limit=1)


def assert_holds(new, old):
    """`new` is `old`, but for keys that it has gained."""
    assert type(new) is type(old)
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_todays_format_is_the_samples():
    assert_holds(json.loads(to_json(from_json(SAMPLE))), json.loads(SAMPLE))


def test_operations_keep_the_names_and_operands_that_pickles_give_them():
    text = "".join(to_json(read_spec(spec)) for spec in SPECS.values())
    found = {"/".join(each) for each in re.findall(r'\["(\w+)", (\d+)\]', text)}
    assert set(OPERATIONS) <= found


def test_a_later_field_takes_its_default_and_is_then_stored(monkeypatch):
    later = dataclasses.make_dataclass(
        "Hyperparameter", [("unit", str, "metre")], bases=(Hyperparameter,), frozen=True
    )
    monkeypatch.setitem(spec_json._RECORDS, "Hyperparameter", later)
    program = from_json(SAMPLE)
    assert {h.unit for h in program.hyperparameters} == {"metre"}
    text = to_json(program).replace("metre", "mile")
    assert {h.unit for h in from_json(text).hyperparameters} == {"mile"}


@pytest.mark.parametrize(
    "old, new, named",
    [
        ('"format": 1', f'"format": {FORMAT + 1}', f"format {FORMAT + 1}"),
        ('"parts":', '"unit": 1, "parts":', "`Hyperparameter.unit`"),
        ('"Repeat":', '"While":', "a `While`"),
    ],
)
def test_a_newer_optgens_pickle_is_refused(old, new, named):
    with pytest.raises(OptgenError, match=f"newer optgen, with {named}; upgrade"):
        unpickled(SAMPLE.replace(old, new))


def test_a_class_keeps_its_identity_and_is_not_compiled_again(tmp_path):
    cls, opened = load(tmp_path, PLAIN).build(), unpickled(SAMPLE)
    optimizer = cls([torch.ones(1)])
    with mock.patch.object(compiler, "module_source", side_effect=AssertionError):
        assert unpickled(SAMPLE) is opened
        for duplicate in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
            assert duplicate(cls) is cls and duplicate(opened) is opened
            assert type(duplicate(optimizer)) is cls


class Subclass(SPECS["SGD"].build()):
    pass


def test_a_subclass_is_pickled_by_name():
    data = pickle.dumps(Subclass([torch.ones(1)]))
    assert type(pickle.loads(data)) is Subclass and b"load_spec_class" not in data


OPEN = """
import pickle, sys, torch
data = sys.stdin.buffer.read()
optimizer = pickle.loads(data)
assert type(pickle.loads(data)) is type(optimizer)
(p,) = optimizer.param_groups[0]["params"]
p.grad = torch.ones(1)
optimizer.step()
print(p.item())
"""


def test_another_process_needs_no_file_helper_or_closure(tmp_path):
    text = """
    def make(beta):
        def blend(old, new):
            return beta * old + (1 - beta) * new

        @optimizer
        def Closed(p, g, t, v=State("square", init=lambda p: p / 2), *, lr=0.1):
            v = blend(v, g**2)
            p = p - lr * g / sqrt(v)

        return Closed

    Closed = make(0.75)
    """
    cls = load(tmp_path, text).build()
    data = pickle.dumps(cls([torch.zeros(1)], implementation="single"))
    assert b"_runtime" not in data and b"sympy" not in data
    (tmp_path / "trial.py").unlink()
    output = subprocess.check_output([sys.executable, "-c", OPEN], input=data)
    assert float(output) == pytest.approx(PLAIN_FIRST_STEP)
