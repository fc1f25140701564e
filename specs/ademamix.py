from sympy import Min, exp, log, sqrt

from optgen import Peer, State, optimizer


@optimizer(
    paper="Pagliardini et al., The AdEMAMix Optimizer, arXiv:2409.03137",
    follows="pytorch_optimizer.AdEMAMix",
    peer=Peer(in_group={"step": "step"}, only={"cautious": False, "stable_adamw": False}),
    keywords="maximize foreach",
)
def AdEMAMix(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"), slow=State("exp_avg_slow"),
    *, lr=1e-3, betas=(0.9, 0.999, 0.9999), weight_decay=0.0, weight_decouple=False,
    fixed_decay=False, alpha=5.0, t_alpha_beta3=None, eps=1e-8,
):
    """Adam with a second, much slower momentum.

    Args:
        betas: the decay rates of the fast momentum, second moment and slow momentum
        weight_decouple: apply the decay to the weights, not through the gradient
        fixed_decay: do not scale a decoupled decay by lr
        alpha: the weight of the slow momentum
        t_alpha_beta3: the steps over which alpha and beta3 warm up, or None
    """
    beta1, beta2, beta3 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1
    assert weight_decay >= 0
    assert alpha >= 0
    assert t_alpha_beta3 is None or t_alpha_beta3 > 0
    assert eps >= 0

    if weight_decay != 0:
        if weight_decouple:
            p = (1 - (1 if fixed_decay else lr) * weight_decay) * p
        else:
            g = g + weight_decay * p
    if t_alpha_beta3 is not None and t < t_alpha_beta3:
        progress = t / t_alpha_beta3
        slow_share = progress * alpha
        # The half-life grows linearly, from that of beta1 to that of beta3.
        slow_beta = Min(beta3, exp(1 / ((1 - progress) / log(beta1) + progress / log(beta3))))
    else:
        slow_share = alpha
        slow_beta = beta3
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    slow = slow_beta * slow + (1 - slow_beta) * g
    update = (m / (1 - beta1**t) + slow_share * slow) / (sqrt(v / (1 - beta2**t)) + eps)
    p = p - lr * update
