"""Plain fused code under the real Inductor."""

import pytest
import torch

from optgen.compiler import build_plain_class, plain_source
from optgen.output.loaded import run_source
from tests.compiler.helpers import load
from tests.configurations import configurations
from tests.plain.own_specs import OLD_VALUES
from tests.plain.support import disagreements, plain_class, run, started
from tests.support import SPECS, algorithm, fed_step, params_of

pytestmark = pytest.mark.inductor
FUSED = {"fused": {"implementation": "fused"}}


def compiled_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def trained(cls, **keywords):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 8, 2),
        torch.nn.Flatten(),
        torch.nn.Tanh(),
        torch.nn.Linear(32, 1),
    ).to(memory_format=torch.channels_last)
    data = torch.randn(32, 2, 3, 3)
    optimizer, losses = cls(model.parameters(), **keywords), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=30)
    for _ in range(30):
        optimizer.zero_grad()
        loss = (model(data)[:, 0] - data[:, 0, 0, 0]).square().mean()
        loss.backward()
        fed_step(optimizer)
        scheduler.step()
        losses.append(loss.item())
    return losses


def test_one_graph_trains_a_network_and_serves_every_other_model_and_schedule():
    spec, before = SPECS["AdamW"], compiled_graphs()
    cls = run_source(plain_source([spec], ["fused"]), "AdamW")
    losses = trained(cls)
    assert losses == pytest.approx(trained(torch.optim.AdamW), rel=1e-3)
    assert losses[-1] < losses[0] / 10
    shapes = [(300, 300), (1,), (), (2,), (5, 7, 3), (4097,)]
    for settings in ({"weight_decay": 0}, {"betas": (0, 1e-3), "eps": 1, "lr": 1}):
        for dtype in (torch.float32, torch.bfloat16):
            found = disagreements(
                spec, cls, settings, dtype, FUSED, shapes=shapes, steps=2
            )
            assert found == {}
    assert compiled_graphs() == before + 1


def test_a_state_gets_another_tensors_old_value(tmp_path):
    spec, before = load(tmp_path, OLD_VALUES), compiled_graphs()
    cls = run_source(plain_source([spec]), "Trial")
    ours, single = (
        run(spec, started(spec, cls, {}, implementation=name), range(4))
        for name in ("fused", "single")
    )
    torch.testing.assert_close(params_of(ours), params_of(single))
    assert compiled_graphs() == before + 1


@pytest.mark.wide
@pytest.mark.parametrize("name", SPECS)
def test_the_catalogue_agrees_with_the_reference_and_compiles_once(name):
    spec, cls = SPECS[name], plain_class(name)
    settings = configurations(algorithm(name), spec.build(), 1)[-1]
    assert disagreements(spec, cls, settings, torch.float32, FUSED) == {}
    before = compiled_graphs()
    shapes = [(11, 13), (40,), (2, 9, 9)]
    run(spec, started(spec, cls, settings, shapes=shapes, fused=True), range(12))
    assert compiled_graphs() == before


@pytest.mark.wide
@pytest.mark.parametrize(
    "old", ["p", "p + 0", "p - 0", "p if on else g", "g if not on else 1 * p"]
)
def test_any_spelling_of_an_old_value_is_kept(old, tmp_path):
    text = OLD_VALUES.replace("old = p", f"old = {old}").replace(
        "0.1)", "0.1, on=True)"
    )
    spec = load(tmp_path, text)
    assert disagreements(spec, build_plain_class(spec), {}, variants=FUSED) == {}
