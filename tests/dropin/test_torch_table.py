"""torch's classes: its own configurations and errors, its signatures and its keys."""

import copy
import inspect
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from tests.dropin.cases import (
    TORCH_NAMES,
    Pair,
    each_implementation,
    without_parameters,
)
from tests.support import optimizer_class

each_name = pytest.mark.parametrize("name", TORCH_NAMES)
NEWER_REFUSALS = {
    ("ASGD", "lambd"): lambda x: not x >= 0,
    ("ASGD", "alpha"): lambda x: not x >= 0,
    ("RMSprop", "alpha"): lambda x: x > 1,
    ("Rprop", "step_sizes"): lambda x: not 0 <= x[0] <= x[1],
    ("SGD", "dampening"): lambda x: not 0 <= x <= 1,
}
"""What torch 2.13 takes and a later one refuses. The docs list these as differences."""


def is_refused_only_later(name, settings):
    return torch.__version__ >= "2.14" and any(
        owner == name and key in settings and refused(settings[key])
        for (owner, key), refused in NEWER_REFUSALS.items()
    )


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("optim_db") / "table.pt"
    script = Path(__file__).with_name("export_table.py")
    subprocess.run([sys.executable, "-P", script, path], check=True)
    return torch.load(path, weights_only=False)


def test_every_class_of_the_table_is_here_but_lbfgs(table):
    assert set(table) - set(TORCH_NAMES) == {"LBFGS"}
    assert len(TORCH_NAMES) == 14


@each_implementation
@each_name
def test_configurations_agree_with_torch(table, name, implementation, float64_scalars):
    assert table[name]["settings"]
    for settings in table[name]["settings"]:
        # torch's scalar arithmetic on a float32 tensor is float32; ours never is.
        settings = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.double, settings
        )
        pair = Pair(name, implementation, **settings)
        pair.step(7)
        pair.check()


@each_name
def test_errors_are_torchs(table, name):
    cls = optimizer_class(name)
    assert table[name]["errors"]
    for params, settings, at_step, error, pattern in table[name]["errors"]:
        params = [torch.zeros(2, 2)] if params is None else params
        if is_refused_only_later(name, settings):
            assert settings.items() <= cls(params, **settings).defaults.items()
        elif at_step:
            for p in params:
                p.grad = torch.ones_like(p)
            optimizer = cls(params, **settings)
            with pytest.raises(error, match=pattern):
                optimizer.step()
        else:
            with warnings.catch_warnings(), pytest.raises(error, match=pattern):
                warnings.simplefilter("error")
                cls(params, **settings)


@each_name
def test_arguments_have_torchs_order_kinds_and_defaults(name):
    ours, theirs = (
        [
            (a.name, a.kind, a.default)
            for a in inspect.signature(cls).parameters.values()
        ]
        for cls in (optimizer_class(name), getattr(torch.optim, name))
    )
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {
        inspect.Parameter.KEYWORD_ONLY
    }


@each_name
def test_out_of_range_numbers_are_refused_where_torch_refuses_them(name):
    def complaint(cls, settings):
        try:
            cls([torch.zeros(2, 2)], **copy.copy(settings))
        except ValueError as error:
            return str(error)
        return None

    ours = optimizer_class(name)
    for key, default in ours.rule.defaults.items():
        if isinstance(default, bool) or default is None or key == "ns_steps":
            continue
        for bad in (-1.0, 0.0, 1.0, 2.0):
            values = [bad]
            if isinstance(default, tuple):
                values = [
                    (*default[:i], bad, *default[i + 1 :]) for i in range(len(default))
                ]
            for value in values:
                expected = complaint(getattr(torch.optim, name), {key: value})
                found = complaint(ours, {key: value})
                if is_refused_only_later(name, {key: value}):
                    expected = None
                assert (found is None) == (expected is None), (key, value)
                assert (found or "").startswith(expected or "")


@each_name
def test_defaults_groups_and_states_are_torchs_before_and_after_a_step(name):
    pair = Pair(name, None)
    assert pair.ours.defaults == pair.theirs.defaults
    pair.tolerance = 1e-6  # Scalar states are float32 here.
    for _ in range(2):
        assert without_parameters(pair.ours) == without_parameters(pair.theirs)
        pair.check()
        pair.step()
