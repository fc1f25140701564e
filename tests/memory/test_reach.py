"""Which tensors a memory setting reaches, and how a user learns of it."""

import warnings

import pytest
import torch

from optgen.optim import Combined
from tests.support import IMPLEMENTATIONS, make, random_tensors, take_steps

SETTINGS = [
    *({"rounding": name} for name in ("kahan", "stochastic", "master")),
    {"state_dtype": torch.int8},
]


class Tagged(torch.nn.Parameter):
    pass


class Watched(torch.Tensor):
    """It has torch's default `__torch_function__`, so it goes the way for subclasses."""


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("keywords", SETTINGS, ids=str)
@pytest.mark.parametrize("kind", [Tagged, Watched])
def test_a_subclass_keeps_its_format(kind, keywords, implementation):
    ours = [
        x.as_subclass(kind) for x in random_tensors([(64, 64)], dtype=torch.bfloat16)
    ]
    plain = random_tensors([(64, 64)], dtype=torch.bfloat16)
    way = implementation if kind is Tagged else "single"
    a = make("AdamW", ours, implementation=implementation, **keywords)
    b = make("AdamW", plain, implementation=way, **keywords)
    for each in (a, b):
        take_steps(each, range(3))
    assert a.routes()[ours[0]].implementation == way
    assert torch.equal(a.full_precision(ours[0]), b.full_precision(plain[0]))
    assert torch.equal(a.state[ours[0]]["exp_avg"], b.state[plain[0]]["exp_avg"])


@pytest.mark.parametrize("keywords", SETTINGS, ids=str)
def test_a_setting_that_reaches_no_tensor_is_warned_of(keywords):
    small, large = torch.zeros(8, 64), torch.zeros(64, 64, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match=f"{next(iter(keywords))}=.* has no effect"):
        make("AdamW", [small], **keywords)
    with warnings.catch_warnings(action="error"):
        make("AdamW", [{"params": [small]}, {"params": [large]}], **keywords)


@pytest.mark.parametrize("keywords", SETTINGS, ids=str)
def test_frozen_weights_and_later_groups_do_not_hide_it(keywords):
    adapter = torch.zeros(8, 64, requires_grad=True)
    frozen = torch.zeros(64, 64, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="has no effect"):
        make("AdamW", [frozen, adapter], **keywords)
    adamw = make("AdamW", [frozen])
    with pytest.warns(UserWarning, match="has no effect"):
        adamw.add_param_group({"params": [adapter], **keywords})
    with warnings.catch_warnings(action="error"):
        adamw.add_param_group({"params": [torch.zeros(2)]})


def test_the_summary_passes_over_a_parameter_with_no_shape_yet():
    adamw = make("AdamW", [*torch.nn.LazyLinear(2).parameters(), torch.zeros(3)])
    assert adamw.summary().groups[0].weight_bytes == 12


def test_the_summary():
    model = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    adamw = make(
        "AdamW", model.named_parameters(), rounding="kahan", state_dtype=torch.int8
    )
    assert "route: not stepped yet for weight, bias" in str(adamw.summary())
    take_steps(adamw, range(1))
    states = 2 * 4160 + 2 * (4096 + 16 * 4 + 64 * 2) + 2 * 4
    assert str(adamw.summary()).splitlines() == [
        f"group 0: AdamW, 8,320 bytes of weights and {states:,} of states",
        "  route: native for weight, bias",
        "  weights: bfloat16, kahan for weight, bias",
        "  exp_avg: int8 for weight",
        "  exp_avg: bfloat16 for bias",
        "  exp_avg_sq: int8 for weight",
        "  exp_avg_sq: bfloat16 for bias",
    ]


def test_a_combineds_summary_names_each_algorithm():
    both = Combined(make("Muon", [torch.ones(2, 2)]), make("AdamW", [torch.ones(2)]))
    both.add_param_group({"params": [torch.ones(2, 2)], "algorithm": "Muon"})
    found = [group.algorithm for group in both.summary().groups]
    assert found == ["Muon", "AdamW", "Muon"]
