from sympy import sqrt

from optgen import Peer, State, first, optimizer


@optimizer(
    paper="Xie et al., Adan: Adaptive Nesterov Momentum Algorithm, arXiv:2208.06677",
    follows="timm.optim.Adan",
    peer=Peer(in_group={"step": "step"}, only={"caution": False}),
)
def Adan(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"), d=State("exp_avg_diff"),
    minus_last=State("neg_pre_grad"),
    *, lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0, no_prox=False,
):
    """Adam with Nesterov momentum, estimated from the change in the gradient.

    Args:
        betas: the decay rates for the gradient, its change, and the second moment
        no_prox: decay as AdamW does, not by a division after the step
    """
    beta1, beta2, beta3 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1
    assert eps >= 0
    assert weight_decay >= 0

    change = 0 if first(minus_last) else g + minus_last
    minus_last = -g
    m = beta1 * m + (1 - beta1) * g
    d = beta2 * d + (1 - beta2) * change
    v = beta3 * v + (1 - beta3) * (g + beta2 * change) ** 2
    ahead = m / (1 - beta1**t) + beta2 * d / (1 - beta2**t)
    update = ahead / (sqrt(v / (1 - beta3**t)) + eps)
    if weight_decay != 0 and no_prox:
        p = (1 - lr * weight_decay) * p
    p = p - lr * update
    if weight_decay != 0 and not no_prox:
        p = p / (1 + lr * weight_decay)
