"""The functional forms, called as torch's are."""

import copy
import importlib
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import optgen.optim
import optgen.optim.sgd
from tests.dropin.cases import (
    TORCH_NAMES,
    Pair,
    assert_alike,
    busy_settings,
    parameters,
    sweep,
)
from tests.support import params_of, set_gradients


def forms(name):
    """Our function and torch's module."""
    ours = importlib.import_module(optgen.optim.get(name).__module__)
    theirs = importlib.import_module(getattr(torch.optim, name).__init__.__module__)
    return getattr(ours, name.lower()), theirs


@sweep([name for name in TORCH_NAMES if name not in ("SparseAdam", "AdamW")])
def test_torchs_own_classes_can_call_ours(
    name, implementation, monkeypatch, float64_scalars
):
    function, module = forms(name)
    pair, calls = Pair(name, None, **busy_settings(name)), []
    pair.ours = copy.deepcopy(pair.theirs)

    def ours(*lists, **keywords):
        calls.append(function(*lists, **keywords, implementation=implementation))

    for step in range(7):
        for optimizer in pair:
            set_gradients(optimizer, step)
        pair.theirs.step()
        with monkeypatch.context() as patched:
            patched.setattr(module, name.lower(), ours)
            pair.ours.step()
    assert calls == [None] * 7
    pair.check()


@pytest.mark.parametrize("name", [n for n in TORCH_NAMES if n != "SparseAdam"])
def test_the_lists_have_torchs_names_and_order(name):
    function, module = forms(name)
    ours = inspect.signature(function).parameters.values()
    lists = [a.name for a in ours if a.kind is a.POSITIONAL_OR_KEYWORD]
    theirs = list(inspect.signature(getattr(module, name.lower())).parameters)
    # There, one name is also the class's hyperparameter.
    assert lists[2:] == theirs[2 : len(lists)] or name == "Rprop"


def test_empty_lists_are_filled_and_carry_the_run():
    pair, params = Pair("AdamW", None, amsgrad=True), parameters("AdamW")
    function, lists = forms("AdamW")[0], ([], [], [], [])
    for _ in range(3):
        pair.step()
        function(params, [p.grad for p in params_of(pair.ours)], *lists, amsgrad=True)
    assert_close(params, params_of(pair.theirs))
    assert_close(lists[2], [e["max_exp_avg_sq"] for e in pair.theirs.state.values()])
    assert [step.item() for step in lists[3]] == [3] * len(params)
    assert_alike(*pair)


def test_a_scalers_tensors_are_taken():
    sgd, p = forms("SGD")[0], torch.ones(3)
    for overflow in (1.0, 0.0):
        scaler = dict(grad_scale=torch.tensor(4.0), found_inf=torch.tensor(overflow))
        sgd([p], [torch.full((3,), 2.0)], [None], lr=1.0, fused=True, **scaler)
    assert p.eq(0.5).all()


@pytest.mark.parametrize(
    "grads, keywords, error, message",
    [
        ([], {}, ValueError, "1 parameters, but 0 of 'grads'"),
        ([None], {}, TypeError, r"grads\[0\] must be a tensor"),
        ([torch.ones(3)], {"momentun": 0.9}, TypeError, "momentun"),
        ([torch.ones(3)], {"lr": "0.1"}, TypeError, "lr must be a number"),
        ([torch.ones(4)], {}, RuntimeError, "does not fit"),
    ],
)
def test_a_bad_call_changes_nothing(grads, keywords, error, message):
    p = torch.ones(3)
    with pytest.raises(error, match=message):
        forms("SGD")[0]([p], grads, [None], **keywords)
    assert p.eq(1).all()


def test_threads_step_with_their_own_gradients():
    def descend(slope):
        p, grad = torch.zeros(3), torch.full((3,), slope)
        for _ in range(3000):
            optgen.optim.sgd.sgd([p], [grad], [], lr=1.0)
        return p[0].item()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(descend, (0.0, 1.0))) == [0, -3000]
    finally:
        sys.setswitchinterval(interval)
