"""Every spec, implementation, dtype and device against the reference interpreter."""

import pytest
import torch

from optgen.checking.agreement import DTYPES
from optgen.compiler import module_source
from optgen.output.loaded import run_source
from tests.agreement import disagreement
from tests.configurations import configurations
from tests.support import (
    DEVICES,
    IMPLEMENTATIONS,
    SPECS,
    THINNED,
    WIDE,
    algorithm,
    optimizer_class,
    required,
)

EVERY = {name: {"implementation": name} for name in IMPLEMENTATIONS}
FUSED = {"fused": EVERY["fused"]}
COMPILED_IN_CI = ("SGD", "AdamW", "Rprop", "CautiousAdamW", "Muon")


def assert_agreement(name, settings, variants, dtype, device, **more):
    program, cls = algorithm(name).program, optimizer_class(name)
    found = disagreement(program, cls, settings, variants, dtype, device, **more)
    assert {
        key: finding for key, finding in found.items() if not finding.agrees
    } == {}, settings


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name, dtype",
    [
        # `make test` gives each spec one of the two 16-bit dtypes, in turn.
        pytest.param(
            name, dtype, marks=[pytest.mark.wide] * (dtype is DTYPES[2 + i % 2])
        )
        for i, name in enumerate(SPECS)
        for dtype in DTYPES
    ],
    ids=str,
)
def test_implementations_agree_with_the_reference(name, dtype, device):
    settings = configurations(algorithm(name), optimizer_class(name), 4 if WIDE else 2)
    if dtype is not torch.float64 and not WIDE:
        settings = settings[-1:]
    elif not WIDE:
        # The last two are combinations, which between them turn most switches.
        alone = [] if name in THINNED else settings[1:-2:4]
        settings = [settings[0], *alone, *settings[-2:]]
    for each in settings:
        assert_agreement(name, each, EVERY, dtype, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.one_in(3)
def test_capturable_agrees_with_the_reference_or_is_refused(name, device):
    if algorithm(name).decomposes:
        with pytest.raises(ValueError, match="cannot be capturable"):
            optimizer_class(name)(
                [torch.zeros(3, 3)], **required(name), capturable=True
            )
        return
    variants = {key: keywords | {"capturable": True} for key, keywords in EVERY.items()}
    settings = configurations(algorithm(name), optimizer_class(name), 1)[-1]
    assert_agreement(name, settings, variants, torch.float64, device)


@pytest.mark.inductor
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.one_in(5)
def test_fused_traces_whole(name):
    """The kernels are compiled with `fullgraph=True`, so a graph break would raise."""
    graphs = []

    def record(graph, inputs, **options):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=record):
        assert_agreement(
            name,
            required(name),
            FUSED,
            torch.float64,
            "cpu",
            shapes=[(6, 6), (9, 9)],
            steps=2,
        )
    assert 1 <= len(graphs) <= 2 * len(optimizer_class(name).rule.stages.each)


@pytest.mark.inductor
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if n in COMPILED_IN_CI else [pytest.mark.wide])
        for n in SPECS
    ],
)
def test_fused_agrees_when_inductor_compiles_it(name, device):
    settings = configurations(algorithm(name), optimizer_class(name), 1)[-1]
    assert_agreement(name, settings, FUSED, torch.float32, device)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "implementation, right, wrong",
    [
        ("single", "v.addcmul_(g, g, value=s.", "v.addcmul_(g, g, value=-s."),
        (
            "foreach",
            "addcdiv_(p, m, v_hat, value=s.",
            "addcdiv_(p, m, v_hat, value=-s.",
        ),
        ("fused", "(m_1 / (torch.sqrt(", "(-m_1 / (torch.sqrt("),
        ("native", "real p_2 = p_1 - ", "real p_2 = p_1 + "),
    ],
)
def test_a_planted_wrong_sign_is_caught(implementation, right, wrong, dtype):
    source = module_source([SPECS["AdamW"]], "adamw")
    assert right in source
    planted = run_source(source.replace(right, wrong, 1), "AdamW")
    found = disagreement(SPECS["AdamW"], planted, {}, EVERY, dtype)
    assert [name for name, finding in found.items() if not finding.agrees] == [
        implementation
    ]
