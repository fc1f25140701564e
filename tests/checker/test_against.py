"""`optgen verify --against`: any class is held to a spec's equations."""

import itertools
import re
import sys

import pytest

from tests.compiler.helpers import optgen, spec_file

ADAMW = """
import torch

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                g, state = p.grad, self.state[p]
                t = state["count"] = state.get("count", 0) + 1
                # Under torch's key, but with the bias taken out already.
                m = state.setdefault("exp_avg", torch.zeros_like(p))
                v = state.setdefault("second", torch.zeros_like(p))
                m += (1 - beta1) / (1 - beta1**t) * (g - m)
                v += (1 - beta2) * (g * g - v)
                update = m / ((v / (1 - beta2**t)).sqrt() + group["eps"])
                p -= lr * (update + group["weight_decay"] * p)
"""
MUON = """
import torch

class Mine(torch.optim.Muon):
    def step(self):
        params = [p for group in self.param_groups for p in group["params"]]
        before = [p.detach().clone() for p in params]
        super().step()
        for p, old in zip(params, before):
            p.data.lerp_(old, 1 - FACTOR)
"""
FEW = ("--samples", "0", "--shape", "5x4")
_modules = itertools.count()


@pytest.fixture
def against(tmp_path, monkeypatch, capsys):
    """Audits the class `Mine` of some text, which lies in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(spec, text, *flags):
        module = f"mine_{next(_modules)}"
        spec_file(tmp_path, text, f"{module}.py")
        status = optgen("verify", spec, "--against", f"{module}.Mine", *flags)
        return status, "".join(capsys.readouterr())

    return run


def test_a_class_with_its_own_states_and_fewer_arguments_passes(against):
    status, output = against("adamw", ADAMW)
    assert status == 0 and re.search(r"Mine +\S+ +\S+ +ok", output)
    assert "takes no `amsgrad`" in output
    assert "not checked: `v_max = Max(v_max, v)` was never reached" in output


@pytest.mark.parametrize(
    "right, wrong, step",
    [
        ('group["weight_decay"] * p', "0", 1),
        ('.sqrt() + group["eps"])', '+ group["eps"]).sqrt()', 1),
        ('group["lr"], group', 'self.defaults["lr"], group', 2),
        ('group["betas"]', "(0.9, 0.999)", 2),
        ('group["lr"], group', 'self.param_groups[0]["lr"], group', 1),
        ('group["weight_decay"]', 'self.defaults["weight_decay"]', 1),
        ("beta2**t", "beta2 ** min(t, 18)", 19),
        ("p -= lr *", "p -= (1.02 if p.dtype is torch.float32 else 1) * lr *", 1),
    ],
    ids=[
        "no decay",
        "eps in the root",
        "a stale lr",
        "fixed betas",
        "the first group's lr",
        "one decay for all groups",
        "late",
        "float32 only",
    ],
)
@pytest.mark.one_in(2)
def test_a_wrong_class_fails_at_its_first_wrong_step(right, wrong, step, against):
    assert right in ADAMW
    status, output = against("adamw", ADAMW.replace(right, wrong), *FEW)
    assert status == 1 and "DISAGREES" in output
    assert re.search(
        rf"the parameter of shape \(5, 4\) at step {step}, with lr=", output
    )


@pytest.mark.parametrize("factor, status", [(1, 0), (1.05, 1), (1.001, 1)])
@pytest.mark.one_in(2)
def test_a_long_step_fails_through_a_bfloat16_cast(factor, status, against):
    text = MUON.replace("FACTOR", str(factor))
    assert (
        against("muon", text, *FEW, "--set", "adjust_lr_fn=None", "--steps", "3")[0]
        == status
    )


@pytest.mark.parametrize("factor, status", [(1, 0), (1.05, 1)])
def test_a_cast_that_the_spec_lacks_hides_nothing_and_gets_a_warning(
    factor, status, against
):
    text = ADAMW.replace("(update +", f"({factor} * update.bfloat16().to(p.dtype) +")
    result, output = against("adamw", text, *FEW, "--steps", "3")
    assert result == status
    assert "warning: the class rounds to bfloat16, and the spec does not" in output


def test_a_late_arm_is_reached_by_taking_every_step(against, tmp_path):
    spec = spec_file(
        tmp_path,
        "from optgen import optimizer\n@optimizer\n"
        "def Late(p, g, t, *, lr=0.1):\n    p = p - lr * (2 * g if t > 100 else g)\n",
    )
    text = """
        class Mine:
            def __init__(self, params, lr):
                self.params, self.lr, self.t = params, lr, 0
            def step(self):
                self.t += 1
                for p in self.params:
                    if p.grad is not None:
                        p.data -= self.lr * (2 if self.t > LIMIT else 1) * p.grad
    """
    status, output = against(spec, text.replace("LIMIT", "100"), "--shape", "3")
    assert status == 0 and "not checked" not in output
    status, output = against(spec, text.replace("LIMIT", "101"), "--shape", "3")
    assert status == 1 and "at step 101" in output


def test_a_state_that_is_a_result_of_its_own_is_compared(against):
    text = """
        import torch
        class Mine(torch.optim.ASGD):
            def step(self):
                super().step()
                for state in self.state.values():
                    state["ax"] *= 1.02
    """
    status, output = against("asgd", text, *FEW)
    assert status == 1 and "the state 'ax'" in output


def test_an_overwritten_gradient_is_a_warning_and_other_defaults_a_note(against):
    text = ADAMW.replace("eps=1e-8", "eps=1e-6") + "                g.mul_(3)\n"
    status, output = against("adamw", text, *FEW, "--steps", "2")
    assert status == 0 and "warning: the class overwrites `p.grad`" in output
    assert "other defaults: eps=1e-06" in output


def test_keywords_count_as_taken_only_if_the_class_keeps_them(against):
    text = ADAMW.replace("weight_decay=1e-2)", "weight_decay=1e-2, **ignored)")
    status, output = against("adamw", text, *FEW, "--steps", "2")
    assert status == 0 and "takes no `amsgrad`" in output
    text = """
        import torch
        class Mine(torch.optim.SGD):
            def __init__(self, params, **keywords):
                super().__init__(params, **keywords | {"maximize": False})
    """
    status, output = against("sgd", text, *FEW, "--steps", "2")
    assert status == 1 and "maximize=True" in output


def test_a_default_that_is_written_as_an_int_is_a_number_like_another(
    against, tmp_path
):
    text = "from optgen import optimizer\n@optimizer\ndef Whole(p, g, t, *, lr=1):\n    p = p - lr * g"
    wrong = """
        import torch
        class Mine(torch.optim.SGD):
            def __init__(self, params, lr):
                super().__init__(params, int(lr))
    """
    assert against(spec_file(tmp_path, text), wrong, *FEW, "--steps", "1")[0] == 1


def test_a_count_for_the_whole_group_is_a_warning(against):
    text = ADAMW.replace('state["count"] = state.get("count", 0) + 1', 'group["count"]').replace(
        "            for p in group", '            group["count"] = group.get("count", 0) + 1\n            for p in group'
    )  # fmt: skip
    status, output = against("adamw", text, *FEW, "--steps", "3")
    assert status == 0 and "differs once a gradient has been missing" in output


@pytest.mark.parametrize(
    "spec, dotted",
    [
        ("sgd", "torch.optim.SGD"),
        ("lion", "lion_pytorch.Lion"),
        ("SGDScheduleFree", "schedulefree.SGDScheduleFree"),
        ("lion", "optgen.optim.Lion"),
    ],
)
@pytest.mark.one_in(2)
def test_a_peer_passes(spec, dotted, capsys):
    assert optgen("verify", spec, "--against", dotted, *FEW) == 0
    assert " ok" in capsys.readouterr().out


@pytest.mark.parametrize(
    "dotted, words",
    [
        ("AdamW", "a dotted name"),
        ("no_such_module.AdamW", "No module named 'no_such_module'"),
        ("torch.optim.Adamw", "did you mean `AdamW`?"),
        ("optgen.specs.AdamW", "not an optimizer class"),
        ("torch.nn.Linear", "cannot be made with"),
    ],
)
def test_a_bad_name_is_refused(dotted, words, capsys):
    assert optgen("verify", "adamw", "--against", dotted) == 1
    assert words in capsys.readouterr().err
