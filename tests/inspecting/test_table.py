"""The names, remarks, text and HTML of `inspect()`'s table."""

import pickle
from xml.etree import ElementTree

import pytest
import torch

from optgen import optim


@pytest.fixture
def model():
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    layers(torch.ones(3)).sum().backward()
    return layers


def column(table, field):
    return [getattr(row, field) for row in table.rows]


def test_names_come_from_the_model_the_groups_or_the_positions(model):
    names = [name for name, _ in model.named_parameters()]
    assert column(optim.SGD(model.named_parameters()).inspect(), "name") == names
    created = optim.create(model, "muon", lr=0.02)
    assert sorted(column(created.inspect(), "name")) == sorted(names)
    assert column(created.inspect(model), "name") == names
    optimizer = optim.SGD([{"params": layer.parameters()} for layer in model[::-1]])
    assert column(optimizer.inspect(), "name")[1:3] == ["group 0 #1", "group 1 #0"]
    assert column(optimizer.inspect(model), "name") == names
    with pytest.raises(TypeError, match="the model or nothing, not a str"):
        optimizer.inspect("0.weight")


def test_a_trained_parameter_that_the_optimizer_lacks_is_shown(model):
    model[0].bias.requires_grad = False
    table = optim.SGD(model[1].parameters()).inspect(model)
    assert column(table, "name") == ["0.weight", "1.weight", "1.bias"]
    assert column(table, "status") == ["not in the optimizer", "", ""]


def test_a_parameter_without_a_gradient_shows_what_it_holds():
    p = torch.full((4096,), 2.0)
    p.grad = torch.ones_like(p)
    optimizer = optim.SGD([p], 1.0, 0.5, state_dtype="int8", implementation="single")
    optimizer.step()
    optimizer.zero_grad()
    table = optimizer.inspect()
    states = {"momentum_buffer": 1}
    assert table.rows[0][1:8] == ((4096,), 1, None, None, states, None, "no gradient")
    assert "between backward() and step()" in str(table)


def test_lazy_empty_freed_and_repeated_parameters():
    empty, freed, twice = torch.ones(0, 3), torch.ones(3), torch.ones(())
    for p in (empty, freed, twice):
        p.grad = torch.ones_like(p)
    params = [torch.nn.LazyLinear(2).weight, empty, freed, twice, twice]
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.SGD(params, lr=0.5)
    freed.untyped_storage().resize_(0)
    table = optimizer.inspect()
    assert column(table, "status") == ["not initialised", "", "its memory is freed", ""]
    assert column(table, "update") == [None, 0, None, 0.5]


def test_a_refusal_is_told_with_its_parameters(model):
    optimizer = optim.AdamWScheduleFree(model.named_parameters())
    with pytest.raises(ValueError) as error:
        optimizer.step()
    assert column(optimizer.inspect(), "refusal") == [str(error.value)] * 4
    optimizer.train()
    model[1].bias.grad = model[1].bias.grad.to_sparse()
    table = optimizer.inspect()
    assert column(table, "status") == ["", "", "", "refused"]
    assert (
        "step() would refuse 1.bias: AdamWScheduleFree does not support sparse"
        in str(table)
    )
    assert "reads `hessian`" in str(optim.SophiaH(model[0].parameters()).inspect())
    groups = [{"params": x.parameters(), "d_coef": 1 + i} for i, x in enumerate(model)]
    assert "must agree" in str(optim.Prodigy(groups).inspect())


def test_combined_shows_torchs_members_as_they_are_and_hands_out_inputs(model):
    theirs = torch.optim.Adam(model[1].parameters())
    optimizer = optim.Combined(optim.SophiaH(model[0].parameters()), theirs)
    hessian = {p: torch.ones_like(p) for p in model[0].parameters()}
    optimizer.step(hessian=hessian)
    model[1].bias.grad[0] = torch.inf
    table = optimizer.inspect(model, hessian=hessian)
    assert [x is None for x in column(table, "update")] == [False, False, True, True]
    assert table.rows[3].states == pytest.approx({"exp_avg": 0.1, "exp_avg_sq": 1e-3})
    assert table.sources == table.rows[3:]


def test_the_text_the_html_and_the_rows_tell_the_same():
    good, bad = torch.full((2, 3), 2.0), torch.ones(())
    good.grad, bad.grad = torch.full((2, 3), 4.0), torch.tensor(torch.nan)
    table = optim.SGD([("<b>&", good), ("β", bad)], lr=0.5, momentum=0.9).inspect()
    assert str(table).splitlines()[1:] == [
        "parameter  shape   weights  gradient    update  momentum_buffer",
        "<b>&         2x3  2.00e+00  4.00e+00  2.00e+00         4.00e+00",
        "β             ()  1.00e+00       NaN       NaN              NaN  NaN in the gradient",
        "First not finite: β: NaN in the gradient",
    ]
    page = ElementTree.fromstring(f"<div>{table._repr_html_()}</div>")
    cells = [" ".join(x.text or "" for x in row).split() for row in page.iter("tr")]
    assert cells == [line.split() for line in str(table).splitlines()[1:-1]]
    assert page.find("p").text == str(table).splitlines()[-1]
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
