"""The race's rules: equal terms, the sweep, divergence and ties."""

import itertools
import math

import pytest
import torch
from torch import nn

from optgen.measuring import timing
from optgen.racing.race import Result
from optgen.racing.standings import standings
from optgen.racing.sweep import best_rate
from optgen.racing.training import Run, rate_factor
from tests.racing.support import Descent, Exploding, line, network, race, squared_error


def swept(loss_at):
    tried = []
    return best_rate(1e-3, lambda rate: tried.append(rate) or loss_at(rate)), tried


@pytest.mark.parametrize(
    "best, count",
    [(1e-3, 7), (1.78e-3, 7), (1e-2, 8), (5.62e-5, 8), (1.78e-1, 9), (1.78, 10)],
)
def test_the_sweep_widens_to_the_best_rate_and_closes_in(best, count):
    found, tried = swept(lambda rate: abs(math.log(rate / best)))
    assert (found, len(tried), len(set(tried))) == (best, count, count)


def test_it_widens_three_times_at_most():
    assert swept(lambda rate: -rate) == (
        10,
        [1e-3, 1e-4, 1e-2, 0.1, 1, 10, 3.16, 5.62],
    )


def test_it_looks_lower_while_all_diverge_and_stays_where_the_rate_is_idle():
    assert swept(lambda rate: math.inf) == (None, [1e-3, 1e-4, 1e-2, 1e-5, 1e-6, 1e-7])
    found, tried = swept(lambda rate: 1.0)
    assert (found, len(tried)) == (1e-3, 7)


def test_the_schedule_warms_up_and_decays_without_reaching_zero():
    decay = [rate_factor("decay", step, 20) for step in range(1, 21)]
    assert decay == pytest.approx([0.5, *(n / 19 for n in range(19, 0, -1))])
    assert [rate_factor("constant", step, 20) for step in (1, 2, 20)] == [0.5, 1, 1]
    assert rate_factor("decay", 1, 1) == 1


def test_all_get_the_same_weights_batches_and_dropout_even_if_one_draws_numbers():
    class Drawing(Descent):
        def change(self, p, group):
            torch.rand(7)
            return super().change(p, group)

    task = line(model=lambda: nn.Sequential(nn.Dropout(0.2), network()))
    plain, drawing = (row.result for row in race(Descent, Drawing, task=task).values())
    for ours, theirs in zip(
        plain.sweep + plain.finals, drawing.sweep + drawing.finals, strict=True
    ):
        assert (ours.rate, ours.losses) == (theirs.rate, theirs.losses)
    assert {run.seed for run in plain.sweep} == {0}
    assert [run.seed for run in plain.finals] == [1, 2]
    assert plain.finals[0].losses[0] != plain.finals[1].losses[0]
    assert plain.finals[0].rate == min(plain.sweep, key=lambda run: run.loss).rate


def test_a_build_and_the_held_out_loss_are_off_the_clock(monkeypatch):
    class Clock:
        now = 0.0
        perf_counter = staticmethod(lambda: Clock.now)

    costs = itertools.chain([1000], itertools.repeat(1))

    class Building(Descent):
        def step(self):
            Clock.now += next(costs)
            super().step()

    def loss(model, x):
        Clock.now += 0 if model.training else 50
        return squared_error(model, x)

    monkeypatch.setattr(timing, "time", Clock)
    row = race(Building, task=line(loss=loss))["Building"]
    assert [run.seconds for run in row.result.finals] == [list(range(7))] * 2


def test_divergence_is_a_result_even_where_the_loss_raises_on_it():
    def strict(model, x):
        assert model(x).isfinite().all()
        return squared_error(model, x)

    for task in (line(), line(loss=strict)):
        row = race(Exploding, task=task)["Exploding"]
        assert (row.verdict, row.result.error) == ("diverged", "")
        assert row.notes == ["it diverged at every rate from 1e-05 to 1"]


def test_a_loss_that_blows_up_but_stays_finite_has_diverged():
    class Growing(Descent):
        def change(self, p, group):
            return -p

    assert race(Growing)["Growing"].verdict == "diverged"


def test_an_error_at_some_rates_is_noted_and_the_others_count():
    class Fussy(Descent):
        def __init__(self, params, lr=0.1):
            if lr >= 1:
                raise ValueError("too high")
            super().__init__(params, lr)

    row = race(Fussy)["Fussy"]
    assert row.verdict == "baseline"
    assert row.notes == ["at lr 1 it raised ValueError: too high"]


def result(name, *ends, from_file=False):
    """Runs whose loss goes from 9 through 5 to each of the `ends`."""
    finals = [
        Run(0.1, seed, [0, 10, 20], [9, 5, end], [0, 1, 3], diverged=end is None)
        for seed, end in enumerate(ends)
    ]
    return Result(
        name, from_file, sweep=[Run(x, 0) for x in (0.01, 0.1, 1)], finals=finals
    )


def test_verdicts_and_the_time_to_the_baselines_loss():
    rows = standings(
        [
            result("mine", 0.9, 1.0, 1.1, from_file=True),
            result("shaky", 0.1, None, 0.1),
            result("first", 2.9, 3.0, 3.1),
            result("near", 3.09, 3.19, 3.29),
            result("far", 3.11, 3.21, 3.31),
        ]
    )
    assert [
        (x.name, x.verdict, x.steps_to_baseline, x.seconds_to_baseline) for x in rows
    ] == [
        ("mine", "better", 15, 2),
        ("first", "baseline", 20, 3),
        ("near", "tie", None, None),
        ("far", "worse", None, None),
        ("shaky", "diverged", None, None),
    ]
    assert rows[0].spread == pytest.approx(0.1)
    assert rows[-1].notes == ["it diverged on 1 of 3 seeds"]


def test_a_best_rate_at_the_edge_is_noted():
    (row,) = race("tests.racing.support.Descent(lr=1e-7)").values()
    assert row.rate == 1e-3
    assert "still at the edge" in row.notes[0]
