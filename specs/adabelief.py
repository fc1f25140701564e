from sympy import Max, sqrt

from optgen import State, optimizer


@optimizer(
    paper="Zhuang et al., AdaBelief Optimizer, arXiv:2010.07468",
    follows="timm.optim.AdaBelief",
    step="int",
)
def AdaBelief(
    p, g, t,
    m=State("exp_avg", dtype="float32"),
    s=State("exp_avg_var", dtype="float32"),
    s_max=State("max_exp_avg_var", dtype="float32"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, weight_decay=0, amsgrad=False,
    decoupled_decay=True, fixed_decay=False, rectify=True, degenerated_to_sgd=True,
):
    """Adam, dividing by how far the gradient strays from its momentum.

    Args:
        eps: added to the variance at each step, and to the denominator
        amsgrad: divide by the largest variance so far; only without rectify
        decoupled_decay: apply the decay to the weights, not through the gradient
        fixed_decay: do not scale a decoupled decay by lr
        rectify: correct for the noisy variance of early steps, as RAdam does
        degenerated_to_sgd: step by momentum alone until rectifying can start
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0

    if weight_decay != 0:
        if decoupled_decay:
            p = (1 - (1 if fixed_decay else lr) * weight_decay) * p
        else:
            g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    s = beta2 * s + (1 - beta2) * (g - m) ** 2 + eps
    if amsgrad:
        s_max = Max(s_max, s)
    m_hat = m / (1 - beta1**t)
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * t * beta2**t / (1 - beta2**t)
    if not rectify:
        s_hat = (s_max if amsgrad else s) / (1 - beta2**t)
        update = m_hat / (sqrt(s_hat) + eps)
    elif rho >= 5:
        rectifier = (rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)
        update = sqrt((1 - beta2**t) * rectifier) * m_hat / (sqrt(s) + eps)
    else:
        update = (1 if degenerated_to_sgd else 0) * m_hat
    p = p - lr * update
