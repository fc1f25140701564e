"""A spec of one's own. Try `optgen verify examples/nesterov_adamw.py`."""

from sympy import sqrt

from optgen import State, optimizer


@optimizer
def NesterovAdamW(
    p,
    g,
    t,
    m=State("exp_avg"),
    v=State("exp_avg_sq"),
    *,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=1e-2,
    nesterov=True,
):
    """AdamW that looks one step ahead.

    Args:
        nesterov: blend the gradient into the momentum once more; False gives AdamW
    """
    beta1, beta2 = betas
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    ahead = beta1 * m + (1 - beta1) * g if nesterov else m
    update = ahead / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    p = p - lr * (update + weight_decay * p)
