import re

import pytest
import torch
from torch import nn

from optgen import optim
from tests.models.networks import convolutional, names_where


def undecayed(model, **keywords):
    groups = optim.param_groups(model, weight_decay=0.1, **keywords)
    adamw = torch.optim.AdamW(groups)
    spared = names_where(adamw, weight_decay=0.0)
    everything = {name for name, p in model.named_parameters() if p.requires_grad}
    assert names_where(adamw, weight_decay=0.1) == everything - spared
    return spared


def test_vectors_get_no_decay():
    vectors = {"0.bias", "1.weight", "1.bias", "4.bias", "6.bias", "8.bias"}
    assert undecayed(convolutional()) == vectors
    assert undecayed(convolutional(), no_decay="8.weight") == vectors | {"8.weight"}
    assert undecayed(convolutional(), decay_vectors=True) == set()


def test_nor_do_biases_and_gains_of_more_dimensions():
    model = nn.Sequential(nn.LayerNorm((3, 4)))
    model.experts = nn.Parameter(torch.ones(2, 3, 4))
    model.experts_bias = nn.Parameter(torch.ones(2, 3))
    assert undecayed(model) == {"0.weight", "0.bias", "experts_bias"}


@pytest.mark.parametrize(
    "pattern, layers",
    [
        ("blocks.1", [1]),
        ("1.weight", [1]),
        (["blocks.1", "10"], [1, 10]),
        ("blocks.1?.weight", [10, 11]),
        ("*.1*", [1, 10, 11]),
        (re.compile(r"\.[23]\."), [2, 3]),
    ],
)
def test_patterns(pattern, layers):
    blocks = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(12)))
    model = nn.ModuleDict({"module": nn.ModuleDict({"blocks": blocks})})
    wanted = {f"module.blocks.{layer}.weight" for layer in layers}
    assert undecayed(model, no_decay=pattern) == wanted


def test_a_tied_weight_comes_once_and_answers_to_each_name():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 2), "head": nn.Linear(2, 4)})
    model.head.weight = model.embed.weight
    model.head.bias.requires_grad_(False)
    (group,) = optim.param_groups(model, 0.1, "head")
    assert (group["param_names"], group["weight_decay"]) == (["embed.weight"], 0.0)


def test_overrides_add_keys_and_no_decay_is_imposed():
    overrides = {"weight": {"lr": 0.5}, "8": {"lr": 0.25}}
    sgd = optim.SGD(
        optim.param_groups(convolutional(), overrides=overrides), weight_decay=3
    )
    assert names_where(sgd, lr=0.25) == {"8.weight", "8.bias"}
    assert names_where(sgd, lr=0.5, weight_decay=3) == {
        "0.weight",
        "4.weight",
        "6.weight",
    }


def test_bad_input_is_named():
    with pytest.warns(UserWarning, match="'embd' in `no_decay` matches no"):
        optim.param_groups(convolutional(), 0.1, ["embd"])
    with pytest.raises(TypeError, match="the model itself, not a generator"):
        optim.param_groups(convolutional().parameters())
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        optim.param_groups(convolutional().requires_grad_(False))
    with pytest.raises(ValueError, match="weight has no shape yet"):
        optim.param_groups(nn.LazyLinear(2))
