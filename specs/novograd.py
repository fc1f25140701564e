from sympy import Max, sqrt

from optgen import Peer, State, optimizer, sum


@optimizer(
    paper="Ginsburg et al., Stochastic Gradient Methods with Layer-wise Adaptive Moments, arXiv:1905.11286",
    follows="timm.optim.NvNovoGrad",
    peer=Peer(only={"corrected_weight_decay": False}),
    step="int",
)
def NovoGrad(
    p, g, t,
    m=State("exp_avg"),
    v=State("exp_avg_sq", shape="scalar", dtype="float32"),
    v_max=State("max_exp_avg_sq", shape="scalar", dtype="float32"),
    *, lr=1e-3, betas=(0.95, 0.98), eps=1e-8, weight_decay=0, grad_averaging=False,
    amsgrad=False, decoupled_decay=False,
):
    """Momentum of the gradient, normalised by one second moment for each parameter.

    Args:
        grad_averaging: weight the gradient by 1 - beta1 in the momentum, not by 1
        amsgrad: divide by the largest second moment so far
        decoupled_decay: apply the decay to the weights, not through the momentum
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0

    squares = sum(g**2)
    v = squares if v == 0 else beta2 * v + (1 - beta2) * squares
    if amsgrad:
        v_max = Max(v_max, v)
    normalized = g * (1 / (sqrt(v_max if amsgrad else v) + eps))
    if weight_decay != 0:
        if decoupled_decay:
            p = (1 - lr * weight_decay) * p
        else:
            normalized = normalized + weight_decay * p
    m = beta1 * m + (1 - beta1 if grad_averaging else 1) * normalized
    update = m
    p = p - lr * update
