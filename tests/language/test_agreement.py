"""Each part of the language in each back end, against the reference."""

import copy
import pickle

import pytest
import torch

from optgen.checking.admission import accepted_shapes
from optgen.checking.cases import SHAPES
from optgen.checking.feeding import made_up_inputs
from optgen.compiler import IMPLEMENTATIONS, build_plain_class
from tests.agreement import disagreement
from tests.compiler.helpers import assert_agrees, optgen
from tests.gpu import test_device_branches
from tests.integration.support import (
    LAYOUTS,
    assert_same,
    set_gradients,
    twin_parameters,
)
from tests.language import specs
from tests.language.support import OWN, assert_identical, contents, started, take_steps
from tests.plain.support import assert_bit_equal, disagreements
from tests.support import WIDE, params_of

each_spec = pytest.mark.parametrize("name", OWN)
DTYPES = (torch.float32, torch.float64, torch.bfloat16)[: 3 if WIDE else 1]
FEW = {} if WIDE else {"shapes": [(6, 6), (7,), (3, 4, 5), (), (6, 6)], "steps": 4}


@each_spec
def test_every_implementation_agrees(name):
    for dtype in DTYPES:
        assert_agrees(OWN[name], None if WIDE else [{}], dtype, **FEW)


@each_spec
def test_plain_code_agrees(name):
    spec, cls = OWN[name], build_plain_class(OWN[name])
    assert disagreements(spec, cls, {}, **FEW) == {}
    if not spec.build().rule.inputs:
        assert_bit_equal(spec, cls, {}, torch.float32)


@each_spec
@pytest.mark.one_in(5)
@pytest.mark.usefixtures("triton_on_cpu")
def test_triton_agrees(name):
    variants = {"": {"implementation": "native"}}
    variants |= {"capturable": variants[""] | {"capturable": True}} if WIDE else {}
    shapes = [(65, 40), *SHAPES[1:3]]
    found = disagreement(
        OWN[name], OWN[name].build(), {}, variants, torch.float32, "cpu", shapes, 3
    )
    assert [x.fault for x in found.values() if x.fault] == []


@each_spec
@pytest.mark.wide
@pytest.mark.inductor
def test_inductor_agrees(name):
    variants = {"": {"implementation": "fused"}}
    found = disagreement(
        OWN[name], OWN[name].build(), {}, variants, torch.float32, steps=3
    )
    assert not found[""].fault


@each_spec
@pytest.mark.one_in(3)
def test_the_way_that_devices_take_agrees(name):
    test_device_branches.assert_agrees(OWN[name], {}, ["single", "foreach"])


def shards_agree(name):
    cls = OWN[name].build()
    layouts = [x for x in LAYOUTS if accepted_shapes(cls, {}, [x[0]])]
    for implementation in IMPLEMENTATIONS if WIDE else ("foreach", "native"):
        sharded, plain = twin_parameters(layouts)
        for params in (sharded, plain):
            groups = [{"params": params[::2]}, {"params": params[1::2]}]
            optimizer = cls(groups, implementation=implementation)
            for seed in range(3):
                set_gradients(optimizer, seed)
                optimizer.step(**made_up_inputs(optimizer))
        assert_same(sharded, plain, context=implementation)


@pytest.mark.parametrize(
    "name", OWN if WIDE else ["NormalizedNoise", "Langevin", "Polyak", "SkipsSpikes"]
)
def test_shards_give_the_result_of_whole_tensors(pair, name):
    pair(shards_agree, name)


@each_spec
@pytest.mark.one_in(4)
@pytest.mark.parametrize("rounding", ["master", "kahan", "stochastic"])
def test_the_memory_settings_follow_float32(name, rounding):
    shapes = [(72, 64), (9,)]
    for implementation in IMPLEMENTATIONS:
        keywords = {"implementation": implementation, "lr": 0.01}
        codes = (
            {"state_dtype": "int8"}
            if rounding == "stochastic" and OWN[name].build().rule.like_param
            else {}
        )
        ours = started(
            name, shapes, torch.bfloat16, rounding=rounding, **codes, **keywords
        )
        start = [p.float() for p in params_of(ours)]
        theirs = OWN[name].build()([x.clone() for x in start], **keywords)
        for seed in range(2):
            take_steps(ours, [seed])
            for p, q in zip(params_of(ours), params_of(theirs), strict=True):
                q.grad = p.grad.float()
            theirs.step(**made_up_inputs(theirs))
        for p, q, x in zip(params_of(ours), params_of(theirs), start, strict=True):
            error = (ours.full_precision(p) - q).norm()
            # Two roundings to bfloat16 move a weight by up to 2**-6 of itself.
            allowed = (
                2**-6 * x.norm() * (rounding == "stochastic") + 0.05 * (q - x).norm()
            )
            assert error <= (0 if rounding == "master" else allowed), implementation


@each_spec
@pytest.mark.one_in(2)
def test_a_checkpoint_and_a_pickle_go_on_as_the_run_does(name):
    first = take_steps(started(name), range(2))
    torch.manual_seed(99)
    resumed = type(first)(
        [p.clone() for p in params_of(first)], implementation="single"
    )
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    unpickled = pickle.loads(pickle.dumps(first))
    for optimizer in (first, resumed, unpickled):
        take_steps(optimizer, range(2, 4))
    assert_identical(contents(unpickled), contents(first))
    torch.testing.assert_close(contents(resumed), contents(first))


@pytest.mark.wide
def test_verify_reaches_every_equation_and_passes_them(capsys):
    assert (
        optgen("verify", specs.__file__, "--only", "single,foreach,native", "--strict")
        == 0
    )
