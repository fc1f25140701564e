"""`differentiable=True`: gradients flow through a step."""

import pytest
import torch

from tests.dropin.cases import (
    TORCH_NAMES,
    busy_settings,
    is_dense,
    specs_where,
)
from tests.support import make, random_tensors

# These have no derivative to check, or work in bfloat16.
SMOOTH = specs_where(lambda rule: is_dense(rule) and rule.reach != "matrix")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.wide] * (n not in TORCH_NAMES))
        for n in SMOOTH
    ],
)
def test_two_steps_pass_gradcheck(name, float64_scalars):
    def two_steps(start, first, second, rate):
        p = start.clone()
        settings = busy_settings(name) | {"lr": rate, "differentiable": True}
        optimizer = make(name, [p], **settings)
        for p.grad in (first, second):
            optimizer.step()
        assert optimizer.routes()[p].implementation == "single"
        states = [x for key, x in optimizer.state[p].items() if key != "step"]
        return torch.cat([x.reshape(-1).double() for x in (p, *states)])

    inputs = [*random_tensors([(2, 2)] * 3, dtype=torch.float64), torch.tensor(0.1)]
    assert torch.autograd.gradcheck(two_steps, [x.requires_grad_() for x in inputs])


def test_gradients_reach_given_states_and_every_hyperparameter(float64_scalars):
    def step(start, grad, m, v, lr, beta1, beta2, decay):
        p = start.clone()
        p.grad = grad
        settings = dict(lr=lr, betas=(beta1, beta2), weight_decay=decay)
        optimizer = make("AdamW", [p], differentiable=True, **settings)
        state = optimizer.state[p]
        state.update(step=torch.tensor(10.0), exp_avg=m.clone(), exp_avg_sq=v.clone())
        optimizer.step()
        return p, state["exp_avg"], state["exp_avg_sq"]

    inputs = [*torch.rand(4, 3), *torch.tensor([0.1, 0.8, 0.9, 0.2])]
    assert torch.autograd.gradcheck(step, [x.clone().requires_grad_() for x in inputs])


@pytest.mark.parametrize(
    "choice",
    [{"implementation": name} for name in ("foreach", "fused", "native")]
    + [{"foreach": True}, {"fused": True}],
    ids=str,
)
def test_only_single_is_differentiable(choice):
    with pytest.raises(RuntimeError, match="does not support `differentiable`"):
        make("Adam", [torch.zeros(2)], differentiable=True, **choice)
