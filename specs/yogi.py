from sympy import sign, sqrt

from optgen import Peer, State, optimizer


@optimizer(
    paper="Zaheer et al., Adaptive Methods for Nonconvex Optimization, NeurIPS 2018",
    follows="pytorch_optimizer.Yogi",
    peer=Peer(in_group={"step": "step"}, only={"adam_debias": False}),
    keywords="maximize foreach",
)
def Yogi(
    p, g, t,
    m=State("exp_avg", init=lambda initial_accumulator: initial_accumulator),
    v=State("exp_avg_sq", init=lambda initial_accumulator: initial_accumulator),
    *, lr=1e-2, betas=(0.9, 0.999), initial_accumulator=1e-6, weight_decay=0.0,
    weight_decouple=True, fixed_decay=False, eps=1e-3,
):
    """Adam, with a second moment that moves by a share of the squared gradient alone.

    Args:
        betas: the momentum's decay rate, and how slowly the second moment moves
        initial_accumulator: where both moments start
        weight_decouple: apply the decay to the weights, not through the gradient
        fixed_decay: do not scale a decoupled decay by lr
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert initial_accumulator >= 0
    assert weight_decay >= 0
    assert eps >= 0

    if weight_decay != 0:
        if weight_decouple:
            p = (1 - (1 if fixed_decay else lr) * weight_decay) * p
        else:
            g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = v - (1 - beta2) * sign(v - g**2) * g**2
    update = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    p = p - lr * update
