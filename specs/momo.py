from sympy import Max, Min

from optgen import Input, Shared, State, first, optimizer, sum


@optimizer(
    paper="Schaipp et al., MoMo: Momentum Models for Adaptive Learning Rates, arXiv:2305.07583",
    follows="momo.Momo",
    unpatchable={"weight_decay": "its weight decay is part of the model that sets the step size"},
    complex=False,
)
def MoMo(
    p, g, t,
    loss=Input("loss", shape="scalar"),
    # The step size comes from the small difference between <p, d> and gamma.
    d=State("grad_avg", dtype="float32", exact=True),
    gamma=State("grad_dot_w", shape="scalar", dtype="float64"),
    k=Shared("number_steps"), f=Shared("loss_avg"),
    bound=Shared("fstar", lambda lb: lb, over="group"),
    *, lr=1.0, weight_decay=0, beta=0.9, lb=0, bias_correction=False, use_fstar=False,
):
    """Momentum that steps no further than to where a model of the loss meets its lower bound.

    Pass every `step` the `loss`, or a closure that returns it.

    Args:
        lr: the largest step size
        weight_decay: each step divides the weights by 1 plus lr times this
        beta: the decay rate of the averages that make up the model
        lb: a lower bound of the loss
        bias_correction: start the averages at zero and correct for that, not at their first values
        use_fstar: estimate the lower bound, never below lb
    """
    assert lr >= 0
    assert weight_decay >= 0
    assert 0 <= beta < 1

    k = k + 1
    rho = 1 - beta**k if bias_correction else 1
    f = loss if k == 1 and not bias_correction else beta * f + (1 - beta) * loss
    memory = 0 if first(d) and not bias_correction else beta
    d = memory * d + (1 - memory) * g
    gamma = memory * gamma + (1 - memory) * sum(p * g)

    offset = f - sum(gamma, over="model")
    dot, square = sum(p * d, over="model"), sum(d**2, over="model")
    shrink = 1 + lr * weight_decay
    cap = (offset + dot / shrink) / rho
    floor = (Max(cap / 2, lb) if cap < bound else bound) if use_fstar else lb
    step_size = Min(lr / rho, shrink * rho * Max(cap - floor, 0) / square) if square > 0 else 0
    if use_fstar:
        bound = Max((offset + dot - step_size * square / 2) / rho, lb)
    update = d
    p = (p - step_size * update) / shrink
