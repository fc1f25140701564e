"""Any class can enter, and gets what it needs."""

import dataclasses
import functools
import shutil

import pytest
import torch
from torch import nn

from optgen import optim
from optgen.errors import OptgenError
from optgen.racing.driving import Driver
from optgen.racing.entrants import Entrant, entrants
from optgen.racing.loading import load_task
from optgen.racing.training import Run, train
from optgen.specs import SGD, ema
from tests.racing.support import Descent, line, network, race
from tests.support import ROOT

TWO_SPECS = """
from optgen import optimizer

@optimizer
def SGD(p, g, t, *, lr=0.1):
    p = p - lr * g

@optimizer
def Half(p, g, t, *, lr=0.1):
    p = p - lr * g / 2
"""


def driver(target, rate=0.5, fallback_rate=None, model=None):
    return Driver(entrants([target])[0], model or network(), rate, fallback_rate)


def one_run(target, task, rate=1e-2):
    make = functools.partial(Driver, entrants([target])[0], rate=rate)
    run = train(task, make, Run(rate, 1), {task.steps})
    assert run.finished, run.error
    return run


def test_every_kind_of_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my (copy).py").write_text(TWO_SPECS, encoding="utf-8-sig")
    (tmp_path / "lion").mkdir()
    field = entrants(
        [
            "my (copy).py",
            "my (copy).py:Half",
            "my (copy).py:Half(lr=2)",
            "sgd",
            "SGD",
            "lion",
            "sophia_h( betas=(0.9,0.5), rounding='kahan')",
            "torch.optim.Adam",
        ]
    )
    assert [each.name for each in field] == [
        "my (copy).py:SGD",
        "Half",
        "Half(lr=2)",
        "SGD",
        "Lion",
        "SophiaH(betas=(0.9, 0.5), rounding='kahan')",
        "torch.optim.Adam",
    ]
    assert (field[3].cls, field[6].cls) == (optim.SGD, torch.optim.Adam)
    assert field[5].settings == {"betas": (0.9, 0.5), "rounding": "kahan"}


@pytest.mark.parametrize(
    "target, message",
    [
        ("AdamWW", "did you mean `AdamW`"),
        ("", "is no file"),
        ("gone.py", "there is no file gone.py"),
        ("gone.py:Mine", "there is no file gone.py"),
        ("mine.py:Other", "has no spec `Other`; it has NesterovAdamW"),
        ("torch.optim.Adamm", "has no `Adamm`"),
        ("AdamW(1e-3)", "cannot read the settings"),
        ("AdamW(eps=tiny)", "cannot read the settings"),
        ("AdamW(eps=1", "cannot read the settings"),
        ("AdamW(lr=0)", "`lr` must be a number above 0"),
    ],
)
def test_a_bad_target_is_explained(target, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "nesterov_adamw.py", "mine.py")
    with pytest.raises(OptgenError, match=message):
        entrants([target])


@pytest.mark.parametrize(
    "target", ["Adahessian", "MoMo", "AdamWScheduleFree", "LBFGS(max_iter=2)"]
)
def test_those_with_needs_of_their_own_learn(target):
    # One batch, as L-BFGS needs.
    task = line(steps=20, batches=[torch.randn(64, 4)])
    first, last = one_run(target, task, rate=0.1).losses
    assert last < first / 2


def test_a_sparse_method_gets_sparse_gradients_and_the_others_dense_ones():
    sparse, dense = (
        one_run(f"torch.optim.{x}", line()) for x in ("SparseAdam", "Adam")
    )
    assert sparse.losses == pytest.approx(dense.losses, rel=1e-4)
    table = line(
        model=lambda: nn.Embedding(5, 2, sparse=True),
        loss=lambda model, x: model(torch.tensor([1, 3])).square().sum(),
    )
    first, last = one_run("torch.optim.Adam", table).losses
    assert last < first


def test_state_in_lists_counts():
    size = 4 * sum(p.numel() for p in network().parameters())
    # A direction, a gradient, and two vectors for each step of its history.
    run = one_run("LBFGS(max_iter=1, history_size=3)", line(steps=30), 0.1)
    assert run.state_bytes // size == 8


def test_only_schedule_free_methods_skip_the_decay():
    averaged = Entrant("Averaged", SGD.patched(ema, name="Averaged").build(), {})
    assert Driver(averaged, network(), 0.1).schedule == "decay"
    assert driver("SGDScheduleFree").schedule == "constant"
    assert driver("SGDScheduleFree(schedule='decay')").schedule == "decay"
    with pytest.raises(ValueError, match="`schedule` must be one of"):
        driver("SGD(schedule='cosine')")


def test_the_held_out_loss_is_taken_in_eval_mode():
    class Moded(Descent):
        training = False

        def train(self):
            Moded.training = True

        def eval(self):
            Moded.training = False

    def loss(model, x):
        seen.add((model.training, Moded.training))
        return model(x).square().mean()

    seen = set()
    race(Moded, task=line(loss=loss))
    assert seen == {(True, True), (False, False)}


@pytest.mark.parametrize(
    "target, needs, rates",
    [
        ("Muon", True, {0.5, 0.03}),
        ("Muon(fallback_options={'eps': 0.1})", True, {0.5, 0.03}),
        ("Muon(fallback_options={'lr': 0.2})", False, {0.5, 0.2}),
        ("Muon(fallback='Lion')", False, {0.5}),
        ("Lion", False, {0.5}),
    ],
)
def test_the_sweep_leaves_the_fallbacks_rate_alone(target, needs, rates):
    assert driver(target).needs_fallback_rate() == needs
    groups = driver(target, 0.5, 0.03 if needs else None).optimizer.param_groups
    assert {group["lr"] for group in groups} == rates


def test_a_class_with_its_own_fallback_gets_that_rate_too():
    assert driver("NorMuon").needs_fallback_rate()
    assert not driver("NorMuon(adamw_lr=None)").needs_fallback_rate()
    assert driver("NorMuon", 0.5, 0.03).optimizer.defaults["adamw_lr"] == 0.03


def test_the_fallback_has_adamws_best_rate_whether_or_not_that_races():
    both, alone = race("Shampoo", "AdamW"), race("Shampoo")
    assert both["Shampoo"].result.fallback_rate == both["AdamW"].rate
    assert alone["Shampoo"].loss == both["Shampoo"].loss


def test_adamw_never_races_under_a_matrix_methods_name():
    with pytest.raises(ValueError, match="no hidden matrix"):
        driver("Muon", model=nn.Linear(4, 1))


def test_a_rate_that_is_required_absent_or_refused():
    class Required(Descent):
        def __init__(self, params, lr):
            super().__init__(params, lr)

    class Absent(Descent):
        def __init__(self, params):
            super().__init__(params)

    class Refusing(Descent):
        def __init__(self, params, lr=None):
            if lr is not None:
                raise ValueError("it finds its own")
            super().__init__(params)

    rows = race(Required, Absent, Refusing)
    assert min(run.rate for run in rows["Required"].result.sweep) == 1e-4
    for name in ("Absent", "Refusing"):
        assert rows[name].notes == ["it ran with no `lr`, so it had no sweep"]
        assert rows[name].loss < rows[name].curve.losses[0]


@pytest.mark.parametrize("key", ["η", "learning_rate"])
def test_a_rate_by_another_name_is_swept_and_scheduled_alike(key, tmp_path):
    def sweep(name, settings=""):
        file = tmp_path / f"{name}.py"
        file.write_text(TWO_SPECS.replace("lr", name), encoding="utf-8")
        (row,) = race(f"{file}:Half(implementation='single', {settings})").values()
        return {run.rate: run.loss for run in row.result.sweep}

    assert sweep(key) == sweep("lr")
    assert 0.07 in sweep(key, f"{key}=0.07")


@pytest.mark.wide
@pytest.mark.parametrize(
    "target",
    [
        *optim.OPTIMIZERS,
        "momo.Momo",
        "schedulefree.AdamWScheduleFree",
        "pytorch_optimizer.SophiaH",
    ],
)
def test_the_whole_catalogue_steps_the_default_task(target):
    first, last = one_run(
        target, dataclasses.replace(load_task("text"), steps=8)
    ).losses
    assert last != first


@pytest.mark.wide
def test_a_class_that_differentiates_the_gradients_gets_their_graph():
    from tests.catalogue.peers import load

    entrant = Entrant("timm's", load("timm.optim.Adahessian"), {})
    task = dataclasses.replace(load_task("text"), steps=8)
    with pytest.warns(UserWarning, match="create_graph"):
        run = train(
            task, functools.partial(Driver, entrant, rate=0.1), Run(0.1, 1), {8}
        )
    assert run.loss < run.losses[0]
