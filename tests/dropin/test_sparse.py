"""Sparse gradients where torch takes them, and errors that come before any change."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.dropin.cases import (
    Pair,
    assert_unchanged,
    each_implementation,
    fresh,
    parameters,
    rule_of,
    snapshot,
    sweep,
)
from tests.support import SPECS, fed_step, make, params_of, set_gradients, take_steps

SPARSE = [
    ("SGD", {}),
    ("SGD", {"maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "maximize": True}),
    ("Adagrad", {"eps": 0.0}),
    ("SparseAdam", {}),
    ("SparseAdam", {"maximize": True}),
]
WITH_MOMENTUM = [
    ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
]


def sparse_gradient(p, indices, seed):
    """Not coalesced, as an embedding gives it."""
    indices = torch.tensor(indices, dtype=torch.int64)
    random = torch.Generator().manual_seed(seed)
    shape = (indices.shape[1], *p.shape[len(indices) :])
    values = torch.randn(shape, generator=random, dtype=p.dtype)
    return torch.sparse_coo_tensor(indices, values, p.shape, check_invariants=True)


@each_implementation
@pytest.mark.parametrize("name, settings", SPARSE + WITH_MOMENTUM, ids=str)
@pytest.mark.parametrize(
    "touched",
    [[[[1, 4, 1]], [[]], [[0, 4]], [[5]]], [[[1, 4, 1], [0, 2, 0]], [[4, 3], [2, 1]]]],
    ids=["rows", "elements"],
)
def test_sparse_gradients_are_as_in_torch(name, settings, implementation, touched):
    pair = Pair(name, implementation, [(6, 3), (7, 3)], lr=0.1, **settings)
    for step, indices in enumerate(touched * 2):
        if step == len(touched):  # torch's momentum is a sparse tensor.
            pair.ours.load_state_dict(pair.theirs.state_dict())
        for optimizer in pair:
            for p in params_of(optimizer):
                p.grad = sparse_gradient(p, indices, step)
            optimizer.step()
        pair.check()


class LargestResult(TorchDispatchMode):
    """The size of the largest dense tensor that an operator computes."""

    numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and "index_put" not in str(operator):
            for x in torch.utils._pytree.tree_leaves(
                [result] if result is not None else args
            ):
                if torch.is_tensor(x) and not x.is_sparse:
                    self.numel = max(self.numel, x.numel())
        return result


@each_implementation
@pytest.mark.parametrize("name, settings", SPARSE, ids=str)
def test_the_cost_follows_the_rows_touched(name, settings, implementation):
    optimizer = fresh(name, implementation, [(5000, 8)], **settings)
    (p,) = params_of(optimizer)
    p.grad = sparse_gradient(p, [[3, 4000, 3]], 0)
    optimizer.step()
    with LargestResult() as largest:
        optimizer.step()
    assert 0 < largest.numel <= 100


def test_adagrad_refuses_decay_with_a_sparse_gradient():
    optimizer = fresh("Adagrad", None, [(6, 3)], weight_decay=0.1)
    (p,) = params_of(optimizer)
    p.grad = sparse_gradient(p, [[1]], 0)
    with pytest.raises(RuntimeError, match="not compatible with sparse gradients"):
        optimizer.step()


@sweep([name for name in SPECS if rule_of(name).sparse != "also"])
def test_the_wrong_kind_of_gradient_is_refused_before_any_change(name, implementation):
    *body, last = parameters(name, [(4, 6), (7,), (5, 5)])
    groups = [{"params": body}, {"params": [last]}]
    optimizer = make(name, groups, implementation=implementation)
    for _ in range(2):
        set_gradients(optimizer, 0)
        last.grad = (
            last.grad.to_dense() if last.grad.is_sparse else last.grad.to_sparse()
        )
        before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
        with pytest.raises(RuntimeError, match="does not support (sparse|dense) grad"):
            fed_step(optimizer)
        assert_unchanged(optimizer, before)
        assert optimizer.state_dict()["param_groups"] == saved["param_groups"]
        take_steps(optimizer, range(2))
