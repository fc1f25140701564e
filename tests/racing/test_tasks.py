"""The built-in tasks, and the user's own."""

import dataclasses
import sys

import pytest
import torch

from optgen.errors import OptgenError
from optgen.racing import text
from optgen.racing.loading import load_task
from tests.racing.support import line, race
from tests.racing.test_entrants import one_run


def test_the_default_task_learns_and_takes_a_hessian():
    task = dataclasses.replace(load_task("text"), steps=10)
    first, last = one_run("torch.optim.AdamW", task).losses
    assert last < first - 1
    one_run("Adahessian", dataclasses.replace(task, steps=1))


def test_the_transformer_cannot_see_ahead():
    model, tokens = text.Transformer(), torch.randint(90, (1, text.CONTEXT))
    changed = tokens.clone()
    changed[0, 5] += 1
    differs = (model(tokens) != model(changed)).any(-1)[0]
    assert differs.tolist() == [False] * 5 + [True] * (text.CONTEXT - 5)


def test_no_paragraph_can_be_on_both_sides():
    parts = text.paragraphs()
    assert len(set(parts)) == len(parts) > 1000


@pytest.mark.wide
def test_the_digits_are_learnt():
    first, last = one_run("AdamW", load_task("digits")).losses
    assert last < first / 3


@pytest.mark.parametrize(
    "name, module, message",
    [
        ("text", "pydoc_data.topics", "pydoc_data"),
        ("digits", "sklearn.datasets", "pip install scikit-learn"),
    ],
)
def test_missing_data_is_explained(name, module, message, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(OptgenError, match=message):
        load_task(name)


def test_a_shuffling_loader_gives_every_run_of_a_seed_the_same_batches():
    loader = torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4, shuffle=True)
    task = line(batches=loader)
    assert (
        one_run("torch.optim.SGD", task).losses
        == one_run("torch.optim.SGD", task).losses
    )


def test_a_tasks_threads_hold_only_during_the_race():
    def loss(model, x):
        seen.add(torch.get_num_threads())
        raise RuntimeError

    seen, before = set(), torch.get_num_threads()
    race("torch.optim.SGD", task=line(loss=loss, threads=before + 1))
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


@pytest.mark.parametrize(
    "body, message",
    [
        ("1 / 0", r"mine.py:3: ZeroDivisionError"),
        ("line(", "SyntaxError.*line 3"),
        ("network()", "must return an optgen.racing.Task, not a Sequential"),
        ("line(model=network())", "mine.py:3: .*makes a new model"),
        ("line(model=lambda same=network(): same)", "new parameters each time"),
        ("line(model=list)", "must make a torch.nn.Module"),
        ("line(batches=iter([]))", "one run would use up"),
        ("line(batches=3)", "must be a list"),
        ("line(batches=[])", "`batches` is empty"),
        ("line(held_out=[])", "`held_out` is empty"),
        ("line(steps=0)", "`steps` must be a whole number"),
        ("line(loss=lambda model, x: model(x))", "a tensor of one number"),
        ("line(loss=lambda model, x: model(x).sum() / 0)", "not finite"),
    ],
)
def test_a_mistake_in_a_task_is_explained(body, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    source = f"from tests.racing.support import *\ndef task():\n\treturn {body}\n"
    (tmp_path / "mine.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(OptgenError, match=message):
        load_task(f"{tmp_path / 'mine.py'}:task")


@pytest.mark.parametrize(
    "target, message",
    [
        ("digit", "did you mean `digits`"),
        ("mine.py", "FILE.py:FUNCTION"),
        ("gone.py:task", "there is no file gone.py"),
        (f"{text.__file__}:texts", "did you mean `text`"),
    ],
    ids=["name", "no function", "file", "function"],
)
def test_a_task_that_is_not_there(target, message, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    with pytest.raises(OptgenError, match=message):
        load_task(target)
